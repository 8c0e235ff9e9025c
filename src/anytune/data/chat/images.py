"""Puts an image's tokens into a rendered chat, as the model's processor would, and finds them again once tokenised."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from anytune.data.chat.control import LabelledText
from anytune.data.conversations import Conversation, RowError
from anytune.data.examples import IGNORED, Example
from anytune.data.readers.images import embedded_image, shown
from anytune.images.files import EncodedImage, ImageError
from anytune.images.processor import Expansion, Processor

# The limit on a row's images. Each is decoded before the row's length is known.
MAX_IMAGES = 1000


def expansions_of(chat: Conversation, processor: Processor) -> list[Expansion]:
    """Reads and decodes the chat's images, and raises RowError for one that is of no use."""
    if len(names := chat.images) > MAX_IMAGES:
        raise RowError(f"it has {len(names):,} images, and the limit is {MAX_IMAGES:,}")
    if "" in names:
        raise RowError("an image part has no image")

    def expansion(name: str) -> Expansion:
        text, span = processor.expansion(image := (chat.find_image or embedded_image)(name), shown(name))
        # A file's bytes need not stay in memory.
        return Expansion(text, replace(span, image=EncodedImage.at(image.path, image.digest)) if image.path else span)

    try:
        return list(map(expansion, names))
    except ImageError as error:
        raise RowError(str(error)) from error


def expanded(rendering: LabelledText, token: str, expansions: Sequence[Expansion]) -> LabelledText:
    """The rendering with each image's text in place of its `token`. It may have only the chat's first images."""
    typed = {start for start, _ in rendering.typed}
    places = [x.start() for x in re.finditer(re.escape(token), rendering.text) if x.start() not in typed]
    texts = [x.text for x in expansions[: len(places)]]
    shifts = list(itertools.accumulate((len(text) - len(token) for text in texts), initial=0))

    def moved(position: int) -> int:
        return position + shifts[bisect.bisect_left(places, position)]

    between = (
        rendering.text[a:b] for a, b in zip([0, *(x + len(token) for x in places)], [*places, None], strict=True)
    )
    text = "".join(itertools.chain(*zip(between, [*texts, ""], strict=True)))
    spans = ([(moved(a), moved(b)) for a, b in x] for x in (rendering.spans, rendering.masked, rendering.typed))
    return LabelledText(text, *spans)


def with_spans(example: Example, placeholder: int, expansions: Sequence[Expansion]) -> Example:
    """The example with a span for each image that starts in it. Its labels inside those are taken off, in place."""
    ids, spans, end = example.input_ids, [], 0
    for _, span in expansions:
        try:
            first = ids.index(placeholder, end)
        except ValueError:
            break
        spans.append(span := replace(span, start=first - span.runs[0][0]))
        for index in range(span.start, end := min(span.end, len(ids))):
            example.labels[index] = IGNORED
    return replace(example, images=tuple(spans))
