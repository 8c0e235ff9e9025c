"""Streams rows that need have no answer, each with the prompt that training would have made of it."""

import itertools
from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from anytune.data.conversations import Conversation, PlainText, RowError
from anytune.data.encoder import Encoder
from anytune.data.entries import interpreters_for, sample_from
from anytune.data.local_images import check_image_columns
from anytune.data.mixing import read_parts
from anytune.data.readers.images import ImageFinder
from anytune.data.readers.rows import BadRow, Item, Passage, ReadOptions, Row
from anytune.data.shapes.advice import flag_for, may_be_answer
from anytune.data.shapes.asking import UNCLEAR_PROMPT, Prompt, PromptReader
from anytune.data.shapes.names import is_label
from anytune.data.splits import DataInput
from anytune.errors import InputError


def read_prompts(
    given: DataInput, encoder: Encoder, learned: Set[str], remark: Callable[[str], None]
) -> Iterator[tuple[Row | BadRow, Prompt]]:
    """Each row, with its prompt. `learned` has the shapes of the rows that trained the model, if those are known."""
    # Otherwise a column of plain text is asked as a question.
    continues_text = learned == {"text"}

    def options(part: int) -> ReadOptions:
        return ReadOptions(remark, interpreters[part].known_columns, given.settings.encoding, keeps_all=True)

    def rows() -> Iterator[tuple[Row | BadRow, Prompt]]:
        for (part, number), pairs in itertools.groupby(
            read_parts(given.sources, given.settings.parts, options), lambda x: x[0]
        ):
            interpreter, items = interpreters[part], (item for _, item in pairs)
            sample = [item for first in itertools.islice(items, 1) for item in sample_from(first, items)]
            read = [item for item in sample if isinstance(item, Row)]
            finder = ImageFinder(given.sources[number], given.settings.fetch_images)
            check_image_columns(interpreter, finder, read, given.settings.skip_bad_rows)
            reader = PromptReader.of(interpreter, [row.fields for row in read], remark, continues_text)
            for shape in reader.shapes - learned:
                _refuse_unclear_answer(shape, read[0])
            for item in map(_as_row, itertools.chain(sample, items)):
                prompt = reader.prompt(item.fields) if isinstance(item, Row) else RowError(item.reason)
                if isinstance(prompt, Conversation) and prompt.images:
                    prompt = replace(prompt, find_image=finder)
                is_unclear = isinstance(prompt, PlainText) and not (continues_text or "text" in interpreter.named.parts)
                yield item, RowError(UNCLEAR_PROMPT) if is_unclear else prompt

    interpreters = interpreters_for(given.settings, encoder)
    return itertools.islice(rows(), given.settings.max_rows)


def _refuse_unclear_answer(shape: str, row: Row) -> None:
    """Training takes the one column beside an image for its answer. Here that column is as likely the question."""
    prompt, _, column = shape.partition("/")
    if prompt == "image" and not (may_be_answer(column) or is_label(column) or column == "caption"):
        raise InputError(
            f"{row.origin}: '{column}' may be the question about the image, or its answer. "
            f"Pass {flag_for({'prompt': column})} or {flag_for({'response': column})}."
        )


def _as_row(item: Item) -> Row | BadRow:
    if isinstance(item, Passage):
        raise InputError(f"{item.origin}: this is plain text, and has no rows. Give a table, or JSON Lines.")
    return item
