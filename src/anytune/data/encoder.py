"""Turns conversations and texts into tokens and labels, for training, evaluation and chat alike.

A conversation is rendered whole with the model's template, and that whole text is tokenised. The trained tokens are
then found by their spans of characters, so no model needs marker strings of its own.
"""

import hashlib
import itertools
import os
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Protocol, cast

import numpy as np
import xxhash

from anytune.data.chat.choice import FOR_BASE_MODELS, INLINE, OWN, adds_bos
from anytune.data.chat.control import LabelledText, control_tokens
from anytune.data.chat.generation import ReplyParser, with_trained_prompt
from anytune.data.chat.images import expanded, expansions_of, with_spans
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.named import by_name
from anytune.data.chat.spans import OTHER_PROMPT, without_masks
from anytune.data.chat.template import ANSWER, QUESTION
from anytune.data.conversations import Content, Conversation, PlainText, RowError, Tokenised
from anytune.data.examples import IGNORED, Example, Task, Uncut
from anytune.data.readers.rows import BadRow, Origin
from anytune.data.tokenising import WINDOW, BatchTokenizer, LiteralTokenizer, Tokens, in_pieces
from anytune.errors import InputError
from anytune.images.families import why_no_images
from anytune.images.processor import Expansion, Processor
from anytune.model_types import ModelConfig, Tokenizer

# A batch is large enough to keep the tokenizer's threads busy. Its encodings take about 50 bytes a character.
_BATCH_CHARACTERS = 1 << 17
_BATCH_ROWS = 1024
# An image counts as so many characters, and one more for so many bytes of its data URL.
_IMAGE_CHARACTERS, _BYTES_AS_A_CHARACTER = 2048, 256
_MOST_THREADS = 8


@dataclass(slots=True)
class Entry:
    """One row on its way through the encoder, which fills in `renderings` and then `examples`."""

    origin: Origin
    item: Content
    remarks: set[str] = field(default_factory=set)
    renderings: list[LabelledText] = field(default_factory=list)
    # Empty for a chat with nothing to train on. A chat whose earlier reasoning is trained may have several examples.
    # Examples are uncut, except those of a chat that was tokenised in pieces.
    examples: list[Example] = field(default_factory=list)
    # Whether feedback calls this answer good; None where there is no feedback. A pair's entry is its chosen side.
    is_preferred: bool | None = None
    rejected: "Entry | None" = None
    # With a task, the chat is a prompt, and its one example has no trained token.
    task: Task | None = None
    # The answer that SFT would train on a task's row. The task's own may be only its final line.
    taught: str = ""
    # The index of its entry in `data`.
    part: int = 0
    expansions: list[Expansion] = field(default_factory=list)


class ImageModel(Protocol):
    """What images need of a model. `ModelSource` provides it."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def processor(self) -> Processor: ...

    def processor_settings(self) -> list[Any]: ...

    def processor_template(self) -> str | None: ...


class Encoder:
    """A tokenizer with its chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_name: str = OWN,
        now: datetime | None = None,
        model: ImageModel | None = None,
    ) -> None:
        """`now` is the time that templates see, for those that write the date. Images need the `model`."""
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                f"{type(tokenizer).__name__} does not say where each token lies in the text, which labels need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        self.tokenizer, self.template_name, self._batches = tokenizer, template_name, BatchTokenizer(tokenizer)
        self._sources = by_name(tokenizer.chat_template)
        self._control = control_tokens(tokenizer, self._sources.values())
        self._control_ids = frozenset(self._control.values()) - {tokenizer.unk_token_id}
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.adds_bos = adds_bos(tokenizer)
        self._now, self.model = now, model
        self.why_no_images = why_no_images(model.config) if model else "this function takes text alone"
        self._labellers: dict[tuple[str, bool], Labeller] = {}

    def identity(self) -> str:
        """A hash of everything about the tokenizer that could change a token, such as the date in a template."""
        tokenizer = self.tokenizer
        sample = self._labeller().template.probe(Conversation((QUESTION, ANSWER))).text if self.has_template else ""
        settings = type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens
        described = repr((settings, self.template_name, self._sources, sample)) + tokenizer.backend_tokenizer.to_str()
        return hashlib.sha256(described.encode("utf-8", "surrogatepass")).hexdigest()

    @property
    def has_template(self) -> bool:
        return "default" in self._sources

    @property
    def has_own_template(self) -> bool:
        """False if the model has no template, or only the default that anytune gives to base models."""
        return self.has_template and self.template_name != FOR_BASE_MODELS

    @property
    def own_template(self) -> str | dict[str, str] | None:
        return self.tokenizer.chat_template if self.has_own_template else None

    @property
    def image_template(self) -> str:
        """The template that writes chats with images. Raises InputError if none has a place for one."""
        return self._labeller(for_images=True).template.source

    @property
    def _processor(self) -> Processor:
        if self.model is None or self.why_no_images:
            raise RowError(f"it has an image, and {self.why_no_images}")
        return self.model.processor

    def _labeller_of(self, chat: Conversation) -> Labeller:
        return self._labeller(bool(chat.tools), bool(chat.images))

    def _labeller(self, for_tools: bool = False, for_images: bool = False) -> Labeller:
        key = "tool_use" if for_tools and "tool_use" in self._sources else "default"
        if (key, for_images) not in self._labellers:
            if key not in self._sources:
                raise InputError("The model has no chat template that it uses by default. Pass --chat-template chatml.")
            names = {OWN: "the model's chat template", INLINE: "the recipe's chat template"}
            name = names.get(self.template_name, f"chat template '{self.template_name}'")
            make = partial(Labeller, self.tokenizer, name=name, tokens=list(self._control), now=self._now)
            self._labellers[key, for_images] = (
                self._image_labeller(make, key) if for_images else make(self._sources[key])
            )
        return self._labellers[key, for_images]

    def _image_labeller(self, make: Callable[..., Labeller], key: str) -> Labeller:
        """Some tokenizers have a template for text alone, and leave the one for images to their processor."""
        tokens = self._processor.image_token, self._processor.placeholder
        own = self.model.processor_template() if self.model and self.template_name == OWN else None
        for source in filter(None, (self._sources[key], own)):
            if (labeller := make(source, image_tokens=tokens)).template.writes_images(tokens[0]):
                return labeller
        raise InputError(
            f"{labeller.template.title} has no place for an image. Use the model's instruction-tuned version, or give "
            "that version's template with --chat-template FILE."
        )

    def match_generation_prompt(self, share_with: Callable[[str], float]) -> None:
        """Changes the tokenizer's generation prompt if most of the trained answers start differently from it.

        `share_with` takes a remark, and returns the share of the training chats that got it.
        """
        shares = {has_reasoning: share_with(remark) for has_reasoning, remark in OTHER_PROMPT.items()}
        if max(shares.values()) <= 1 - sum(shares.values()):
            return
        for key in self._sources.keys() & {"default", "tool_use"}:
            self._sources[key] = with_trained_prompt(self._labeller(key == "tool_use"), shares[True] > shares[False])
        is_single = isinstance(self.tokenizer.chat_template, str)
        self.tokenizer.chat_template = self._sources["default"] if is_single else self._sources
        self._labellers.clear()
        vars(self).pop("replies", None)

    @cached_property
    def _literal_tokenizer(self) -> LiteralTokenizer:
        return LiteralTokenizer(self.tokenizer, self._control)

    @cached_property
    def replies(self) -> ReplyParser:
        return ReplyParser(self.tokenizer, self._labeller(), self._control)

    @cached_property
    def replies_with_tools(self) -> ReplyParser:
        """Some models have another template for chats with tools."""
        return ReplyParser(self.tokenizer, self._labeller(for_tools=True), self._control)

    def stops(self) -> list[str]:
        """The tokens, or texts, that end a completion."""
        return list(self._labeller().endings.stops if self.has_template else filter(None, [self.tokenizer.eos_token]))

    def stop_ids(self) -> list[int]:
        return [self._control[stop] for stop in self.stops() if stop in self._control]

    def prompt(self, chat: Conversation, remarks: set[str], origin: str = "") -> Example:
        """The chat and the generation prompt, after which the model generates its answer."""
        rendering = self._labeller_of(chat).prompt(chat, remarks)
        if expansions := expansions_of(chat, self._processor) if chat.images else []:
            rendering = expanded(rendering, self._processor.image_token, expansions)
        ids = [token for piece in self._pieces(rendering) for token in piece.ids]
        return self._with_spans(Example.of_prompt(origin, ids[self._repeated_bos(ids) :]), expansions)

    def prompt_ids(self, chat: Conversation, remarks: set[str]) -> list[int]:
        """The tokens of `prompt`, for a chat without images."""
        if chat.images:
            raise RowError("it has an image, and this function takes text alone")
        return self.prompt(chat, remarks).input_ids

    def _with_spans(self, example: Example, expansions: Sequence[Expansion]) -> Example:
        return with_spans(example, self._processor.placeholder_id, expansions) if expansions else example

    def text_ids(self, text: str) -> list[int]:
        """The tokens of a plain text that the model is to continue: as in training, but with no end token added."""
        ids = list(self._long_text_ids(text))
        return ids[self._repeated_bos(ids) : len(ids) - len(self._batches.added_around()[1])]

    def last_answer(self, chat: Conversation) -> str:
        """The text that the model would generate for the chat's last answer, masked parts included."""
        unmasked = replace(chat, turns=tuple(map(without_masks, chat.turns)))
        rendering = self._labeller_of(chat).label(unmasked, "last", set(), trains_blank=True)[-1]
        return "".join(rendering.text[start:end] for start, end in rendering.spans)

    def encode_all(
        self, rows: Iterable[Entry | BadRow], train_on: str, max_length: int, trains_blank: bool = False
    ) -> Generator[Entry | BadRow]:
        """Yields the rows in order, with their examples. One batch is rendered while the one before it is tokenised."""
        with ThreadPoolExecutor(1, thread_name_prefix="anytune-tokeniser") as tokeniser:
            running = None
            for batch in self._rendered_batches(rows, train_on, max_length, trains_blank):
                previous, running = running, tokeniser.submit(self._tokenised, batch, max_length)
                yield from previous.result() if previous else ()
            yield from running.result() if running else ()

    def _rendered_batches(
        self, rows: Iterable[Entry | BadRow], train_on: str, max_length: int, trains_blank: bool
    ) -> Iterator[list[Entry | BadRow]]:
        def cut_of(text: str) -> int:
            """The character at which `max_length` cuts the text."""
            tokens_left = max_length
            for piece in in_pieces(text, self._batches.one) if len(text) > max_length else ():
                if len(piece.ids) > tokens_left:
                    return int(piece.offsets()[tokens_left, 1])
                tokens_left -= len(piece.ids)
            return len(text)

        batch: list[Entry | BadRow] = []
        characters = 0
        for row in rows:
            if isinstance(row, Entry) and isinstance(chat := row.item, Conversation):
                try:
                    labeller = self._labeller_of(chat)
                    if row.task is None:
                        row.renderings = labeller.label(chat, train_on, row.remarks, cut_of, trains_blank)
                    else:
                        row.renderings = [labeller.prompt(chat, row.remarks)]
                    characters += sum(len(rendering.text) for rendering in row.renderings)
                    characters += sum(_IMAGE_CHARACTERS + len(name) // _BYTES_AS_A_CHARACTER for name in chat.images)
                except RowError as error:
                    row = BadRow(row.origin, str(error))
            elif isinstance(row, Entry) and isinstance(row.item, PlainText):
                characters += len(row.item.text)
            elif isinstance(row, Entry) and isinstance(row.item, Tokenised):
                row.examples = [Example(str(row.origin), row.item.input_ids, row.item.labels)]
                characters += len(row.item.input_ids)
            batch.append(row)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _tokenised(self, batch: list[Entry | BadRow], max_length: int) -> list[Entry | BadRow]:
        if any(map(_has_images, batch)):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "anytune-images") as threads:
                batch = list(threads.map(self._with_images, batch))
        short = [row for row in batch if isinstance(row, Entry) and not _is_long(row)]
        chats = iter(self._batches.sharing_head([x.text for row in short for x in row.renderings if not x.typed]))
        plain = [row.item.text for row in short if isinstance(row.item, PlainText)]
        texts = iter(self._batches.whole(plain, add_special_tokens=True))

        def with_examples(row: Entry) -> Entry | BadRow:
            is_long = _is_long(row)
            tokens = [None if is_long or rendering.typed else [next(chats)] for rendering in row.renderings]
            try:
                if isinstance(row.item, PlainText):
                    ids = self._long_text_ids(row.item.text) if is_long else next(texts).ids
                    row.examples = self._text_examples(row, row.item, ids)
                for rendering, found in zip(row.renderings, tokens, strict=True):
                    parts = self._labelled(rendering, found or self._pieces(rendering))
                    origin = str(row.origin)
                    example = _cut_example(origin, parts, max_length) if is_long else Example(origin, *next(parts))
                    row.examples.append(self._with_spans(example, row.expansions))
            except RowError as error:
                return BadRow(row.origin, str(error))
            return row

        return [with_examples(row) if isinstance(row, Entry) else row for row in batch]

    def _with_images(self, row: Entry | BadRow) -> Entry | BadRow:
        """The row with its images read and checked, and with their tokens in its renderings."""
        if isinstance(row, Entry) and isinstance(row.item, Conversation) and row.item.images:
            try:
                row.expansions = expansions_of(row.item, self._processor)
            except RowError as error:
                return BadRow(row.origin, str(error))
            row.renderings = [expanded(x, self._processor.image_token, row.expansions) for x in row.renderings]
        return row

    def _pieces(self, rendering: LabelledText) -> Iterator[Tokens]:
        if rendering.typed:
            return self._literal_tokenizer.pieces(rendering.text, rendering.typed)
        return in_pieces(rendering.text, self._batches.one)

    def _labelled(self, rendering: LabelledText, pieces: Iterable[Tokens]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the ids and the labels of each piece of a rendering."""
        for number, piece in enumerate(pieces):
            labels = [IGNORED] * len(piece.ids)
            for index in piece.overlapping(rendering.spans):
                labels[index] = piece.ids[index]
            for index in piece.overlapping(rendering.masked):
                labels[index] = IGNORED
            first = 0 if number else self._repeated_bos(piece.ids)
            yield piece.ids[first:], labels[first:]

    def _long_text_ids(self, text: str) -> list[int]:
        ids, (before, after) = _compact(), self._batches.added_around()
        for piece in itertools.chain([before], (x.ids for x in in_pieces(text, self._batches.one)), [after]):
            ids.extend(piece)
        return ids

    def _text_examples(self, row: Entry, item: PlainText, ids: list[int]) -> list[Example]:
        if not item.text.strip():
            return []
        # The text may already spell out what the tokenizer adds.
        del ids[: self._repeated_bos(ids)]
        while ids and ids[-1] == self._eos:
            ids.pop()
        after_bos = itertools.islice(ids, 1 if self._bos in ids[:1] else 0, None)
        if not self._control_ids.isdisjoint(after_bos):
            row.remarks.add("a plain text has control tokens, which keep their meaning there")
        if item.ends and self._eos is not None:
            ids.append(self._eos)
        return [Example(str(row.origin), ids, ids)]

    def _repeated_bos(self, ids: list[int]) -> int:
        """How many BOS tokens to drop from the start of `ids` so that only one is left."""
        count = 0
        while count + 1 < len(ids) and ids[count] == ids[count + 1] == self._bos:
            count += 1
        return count


def _has_images(row: Entry | BadRow) -> bool:
    return isinstance(row, Entry) and isinstance(row.item, Conversation) and bool(row.item.images)


def _is_long(row: Entry) -> bool:
    """Whether a row is so long that it is tokenised in pieces, apart from its batch."""
    text = row.item.text if isinstance(row.item, PlainText) else ""
    return len(text) + sum(len(rendering.text) for rendering in row.renderings) > WINDOW


def _cut_example(origin: str, parts: Iterable[tuple[list[int], list[int]]], max_length: int) -> Example:
    """Keeps a long chat's first `max_length` tokens, and only counts and hashes the rest."""
    kept_ids, kept_labels, length, digest, has_labels = _compact(), _compact(), 0, xxhash.xxh3_64(), False
    for ids, labels in parts:
        kept_ids.extend(ids[: max_length - len(kept_ids)])
        kept_labels.extend(labels[: max_length - len(kept_labels)])
        # Nothing predicts the first token.
        has_labels = has_labels or max(labels[0 if length else 1 :], default=IGNORED) != IGNORED
        length += len(ids)
        digest.update(np.array(ids, "<u4").data)
    uncut = Uncut(length, digest.intdigest(), has_labels) if length > max_length else None
    return Example(origin, kept_ids, kept_labels, uncut)


def _compact() -> list[int]:
    """An empty array that stands in for a long row's list of tokens, in a tenth of the memory."""
    return cast("list[int]", array("i"))
