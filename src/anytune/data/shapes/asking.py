"""Reads a row that need have no answer as the prompt that training would have made of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from anytune.data.conversations import Content, Conversation, PlainText, RowError, ShapeError
from anytune.data.readers.rows import normalised
from anytune.data.shapes.advice import Adviser, flag_for
from anytune.data.shapes.assembly import Conventions, Meaning
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.images import without_column
from anytune.data.shapes.interpreter import Interpreter
from anytune.data.shapes.leftovers import copies_among, passages_among, suspects
from anytune.data.shapes.names import MisfitError, columns_of
from anytune.data.shapes.values import is_blank, normalise_keys
from anytune.recipe.values import JUDGEMENTS

UNCLEAR_PROMPT = "it is not clear what it asks. Name the prompt's column with --columns prompt=COLUMN"
# A row without an answer is read with this one, in a column of its own. It would name the first of any choices.
_COLUMN, _STAND_IN = "anytune answer", "A"
# What a row asks: a chat, a text to continue, nothing because its prompt is blank, or why it cannot be read.
Prompt = Conversation | PlainText | None | RowError


class PromptReader:
    """Finds the prompt in each row of one file."""

    def __init__(self, interpreter: Interpreter, sample: Sequence[Mapping[str, Any]]) -> None:
        known = replace(interpreter, conventions=Conventions(numbering=None)).with_images_of(sample)
        self._questions: list[str] = []
        self._use(interpreter, known)
        self._use(interpreter, replace(known, passages=passages_among(self._meanings(sample))))
        meanings = self._meanings(sample)
        self.asks = any(isinstance(meaning.item, Conversation) for meaning in meanings)
        self.shapes = {meaning.shape for meaning in meanings}
        # The unused columns that may be what a row asks, where it would otherwise ask by its image alone.
        self._questions = [column.name for column in suspects(list(filter(_asks_by_image, meanings)))]

    @classmethod
    def of(
        cls,
        interpreter: Interpreter,
        sample: Sequence[Mapping[str, Any]],
        remark: Callable[[str], None],
        continues_text: bool = False,
        answers: Collection[str] = (),
    ) -> Self:
        """A column of plain text is asked, unless the model `continues_text` or the column is one of `answers`."""
        reader = cls(interpreter, sample)
        if reader.asks or continues_text or interpreter.named.names:
            return reader
        columns = {**(interpreter.columns or {}), "response": _COLUMN}
        # A text that a template made from the row's question has the answer too.
        if "text" in copies_among((asking := cls(replace(interpreter, columns=columns), sample))._meanings(sample)):
            return asking
        if not (prompt := Adviser(interpreter, sample).as_prompt()) or normalised(prompt) in answers:
            return reader
        remark(f"the rows are read as {flag_for({'prompt': prompt})} does.")
        return cls(replace(interpreter, columns=columns | {"prompt": prompt}), sample)

    def _use(self, interpreter: Interpreter, conventions: Conventions) -> None:
        plain = replace(interpreter, keeps_blanks=True, conventions=conventions)
        asking = {use: x for use, x in (plain.columns or {}).items() if use not in ("response", *JUDGEMENTS)}
        self._answered = replace(plain, columns=asking | {"response": _COLUMN})
        self._plain, self._others = plain, Columns(asking)

    def _meanings(self, rows: Sequence[Mapping[str, Any]]) -> list[Meaning]:
        meanings = []
        for row in rows:
            with suppress(RowError):
                meanings.append(self.meaning(row))
        return meanings

    def _with_stand_in(self, row: Mapping[str, Any]) -> Meaning:
        # Beside the stand-in, the answer's own column might pass for a part of the prompt.
        fields = normalise_keys(row)
        answers = self._plain.named.used(fields) - self._others.used(fields)
        return self._answered.interpret({k: x for k, x in fields.items() if k not in answers} | {_COLUMN: _STAND_IN})

    def _as_it_is(self, row: Mapping[str, Any]) -> Meaning:
        meaning = self._plain.interpret(row)
        # Columns such as A and B count as choices only if the answer names one of them.
        if not (meaning.choice or any(map(str.isalnum, meaning.answer))):
            with suppress(RowError):
                answered = self._with_stand_in({k: x for k, x in row.items() if x != meaning.answer})
                return answered if answered.choice else meaning
        return meaning

    def meaning(self, row: Mapping[str, Any]) -> Meaning:
        meaning = self._first_reading({key: "" if x is None else x for key, x in row.items()})
        if _asks_by_image(meaning) and (column := next((x for x in self._questions if x in meaning.others), "")):
            raise ShapeError(
                f"'{column}' may be the question about its image, and would be left out. "
                f"Pass {flag_for({'prompt': column})} to ask it. {without_column(column)}"
            )
        return meaning

    def _first_reading(self, row: Mapping[str, Any]) -> Meaning:
        errors, readings = [], [self._as_it_is, self._with_stand_in]
        # Named columns decide, even where the row would make a shape without them.
        for read in reversed(readings) if "response" in self._plain.named.parts else readings:
            try:
                return read(row)
            except RowError as error:
                errors.append(error)
        # The other errors would show the stand-in, or ask for an answer.
        cause = next((x for x in errors if not isinstance(x, MisfitError) and _COLUMN not in str(x)), None)
        raise cause or RowError(f"its columns are {columns_of(row)}. Name the prompt's with --columns prompt=COLUMN")

    def prompt(self, row: Mapping[str, Any]) -> Prompt:
        try:
            return None if all(map(is_blank, row.values())) else without_answer(self.meaning(row).item)
        except RowError as error:
            return error


def _asks_by_image(meaning: Meaning) -> bool:
    """Whether images are all that the row's questions have."""
    chat = meaning.item
    return (
        isinstance(chat, Conversation)
        and bool(chat.images)
        and all(is_blank(x.text) for x in chat.turns if x.role == "user")
    )


def without_answer(item: Content) -> Prompt:
    if isinstance(item, PlainText):
        return None if is_blank(item.text) else item
    if not isinstance(item, Conversation):
        raise RowError("it holds token ids. Give the text of its prompt")
    turns = list(item.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    is_asked = any(turn.role != "system" and not is_blank(turn.content) for turn in turns)
    return replace(item, turns=tuple(turns)) if is_asked else None
