"""Turns each row into a conversation, a plain text or tokens, and says how it read it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from anytune.data.conversations import PlainText, RowError, ShapeError
from anytune.data.media import TEXT_ALONE, media_field, placeholder_in
from anytune.data.readers.rows import plain_name
from anytune.data.shapes.alpaca import task_of, with_preamble
from anytune.data.shapes.assembly import Assembly
from anytune.data.shapes.blanks import why_blank
from anytune.data.shapes.choices import ANY_NUMBERING, numbering_of
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.detection import KNOWN_COLUMNS, Shape, detect
from anytune.data.shapes.leftovers import passages_among
from anytune.data.shapes.masks import NUMBERS, VERDICTS, classes_among, may_be_mark, why_not_trained
from anytune.data.shapes.meaning import Conventions, Meaning
from anytune.data.shapes.misfits import MisfitError, columns_of, refuse_pairs, why_no_shape
from anytune.data.shapes.names import CHATS, is_label
from anytune.data.shapes.tokens import LABEL_COLUMNS, take_tokens
from anytune.data.shapes.turns import TurnReader, is_chat, refuse_media
from anytune.data.shapes.values import as_text, by_plain_name, is_blank
from anytune.errors import did_you_mean

MAPPED = "the named columns"
TOKENS = "token ids"


@dataclass(frozen=True)
class Interpreter:
    columns: Mapping[str, str] | None
    system: str | None
    alpaca_preamble: bool = False
    # Whether the chat template gives Alpaca rows their wording.
    template_is_alpaca: bool = False
    keeps_blanks: bool = False
    trains_all_turns: bool = False
    vocabulary: int = 0
    conventions: Conventions = field(default_factory=Conventions)

    @cached_property
    def named(self) -> Columns:
        return Columns(self.columns or {})

    @cached_property
    def _turns(self) -> TurnReader:
        given = self.columns or {}
        return TurnReader(given.get("role"), given.get("content"), self.trains_all_turns)

    @property
    def known_columns(self) -> frozenset[str]:
        return KNOWN_COLUMNS | set(map(plain_name, self.named.names))

    def fitted_to(self, rows: Sequence[Mapping[str, Any]]) -> "Interpreter":
        """For the file of which these rows are a sample. What earlier samples have shown still holds."""
        known = self.conventions
        meanings = replace(self, conventions=replace(known, numbering=None)).meanings(rows)
        classes = classes_among((x.marks, x.prompt, x.answer) for x in meanings if x.marks)
        first = (self.columns or {}).get("first_choice")
        numbering = frozenset({int(first)}) if first else known.numbering or ANY_NUMBERING
        numbering = numbering_of((meaning.choice for meaning in meanings if meaning.choice), numbering)
        passages = known.passages | passages_among(meanings)
        return replace(self, conventions=Conventions(passages, known.classes | classes, numbering))

    def meanings(self, rows: Sequence[Mapping[str, Any]]) -> list[Meaning]:
        """Of the rows that can be read."""
        meanings = []
        for row in rows:
            with suppress(RowError):
                meanings.append(self.interpret(row))
        return meanings

    def interpret(self, row: Mapping[str, Any]) -> Meaning:
        fields = self.named.without_ignored(by_plain_name(row))
        missing = self.named.missing(fields)
        mapped = {} if missing else self.named.fill(fields)
        used = self.named.used(fields) if mapped else set()
        # Each reader below takes the columns that it uses out of these.
        free = {name: value for name, value in fields.items() if name not in used and not is_blank(value)}
        blank = frozenset(fields.keys() - free.keys() - used)
        shape = detect(frozenset(x for x in free if x not in CHATS or is_chat(free[x])), blank, frozenset(mapped))
        # Another file may have a shape of its own, but half of the named columns is a mistake.
        if missing and (shape is None or self._is_half_named(shape, fields)):
            raise ShapeError(self.lack_of_column(row))
        # To name the column that trains is to choose what is left out.
        if mapped.keys().isdisjoint({"messages", "response", "text"}):
            refuse_media(fields, ". If the answers do not depend on it, name the text columns with --columns")
            refuse_pairs(free)
        if not mapped and "input_ids" in free and (shape is None or not free.keys().isdisjoint(LABEL_COLUMNS)):
            return self._marked(Meaning(take_tokens(free, self.vocabulary), TOKENS), row, free)
        if shape is None:
            raise MisfitError(why_no_shape(row, free, mapped))
        parts = {part: (name, fields[name]) for part, name in shape.columns.items()}
        parts |= {part: (self.named.parts[part], value) for part, value in mapped.items()}
        free = {name: value for name, value in free.items() if name not in shape.columns.values()}
        if "text" in parts:
            meaning = Meaning(PlainText("" if parts["text"][1] is None else as_text(*parts["text"])), shape.name)
        else:
            meaning = self._of_chat(
                row, shape, Assembly(self._turns, parts, frozenset(mapped), free, blank, self.conventions)
            )
        meaning.shape, meaning.named = MAPPED if mapped else meaning.shape, frozenset(mapped)
        if not self.keeps_blanks:
            meaning.dropped = why_blank(meaning.item, (value for x, value in fields.items() if x not in free))
        # A verdict is on an answer. Beside a plain text or another label, it is a class.
        is_judged = "text" not in parts and not is_label(parts.get("response", ("",))[0])
        return self._marked(meaning, row, free, is_judged)

    def _is_half_named(self, shape: Shape, fields: Mapping[str, Any]) -> bool:
        is_labelled_text = shape.name == "text" and any(map(is_label, fields))
        return is_labelled_text or not self.named.used(fields).isdisjoint(shape.columns.values())

    def _of_chat(self, row: Mapping[str, Any], shape: Shape, assembly: Assembly) -> Meaning:
        chat, free = assembly.conversation(self.system, self._alpaca), assembly.free
        if shape.name == "multiple choice" and assembly.choice is None:
            raise MisfitError(why_no_shape(row, free, assembly.named))
        if "chat_template_kwargs" in free:
            raise ShapeError(
                "it has chat_template_kwargs, but a run has one template. Give them for all rows with --template-args, "
                'and pass --columns "ignore=chat_template_kwargs"'
            )
        if assembly.is_whole_chat and chat.turns[-1].role != "assistant":
            refuse_pairs(free)
        prompts = (turn.content for turn in chat.turns if turn.role == "user")
        if tag := placeholder_in(prompts, has_media=bool(assembly.named and media_field(by_plain_name(row)))):
            raise RowError(f"a prompt has the placeholder {tag}, and {TEXT_ALONE}")
        meaning = Meaning(
            chat, shape.name, unused_keys=assembly.unused, question=assembly.question, choice=assembly.choice
        )
        meaning.is_chat, meaning.is_whole_chat = "messages" in assembly.parts, assembly.is_whole_chat
        return meaning

    def _marked(
        self, meaning: Meaning, row: Mapping[str, Any], free: dict[str, Any], is_judged: bool = True
    ) -> Meaning:
        """With the columns that are left, and what they say about training the row."""
        for name in filter(may_be_mark, free):
            # Beside choices, a number may be a choice's place.
            is_place = meaning.choice and str(free[name]).strip() in NUMBERS
            if name not in VERDICTS or (is_judged and not is_place):
                meaning.marks[name] = free[name]
        meaning.dropped = why_not_trained(meaning.marks, self.conventions.classes) or meaning.dropped
        meaning.row, names = row, map(str, row) if free else ()
        meaning.others = {name: free[plain] for name in names if (plain := plain_name(name)) in free}
        return meaning

    def lack_of_column(self, row: Mapping[str, Any]) -> str:
        name = self.named.missing(self.named.without_ignored(by_plain_name(row)))[0]
        hint = did_you_mean(name, map(str, row))
        return f"columns names '{name}', but the row has {columns_of(row)}.{hint}".removesuffix(".")

    def _alpaca(self, instruction: str, given: str) -> str:
        if self.template_is_alpaca:
            return task_of(instruction, given)
        if self.alpaca_preamble:
            return with_preamble(instruction, given)
        return "\n\n".join(text for text in (instruction, given) if text.strip())
