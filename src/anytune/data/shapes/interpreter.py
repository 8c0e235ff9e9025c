"""Interprets each row as a conversation, a plain text or token ids, and records how it did so.

`Interpreter.interpret` fills the parts that the recipe's `columns` names, detects the rest from the columns' names, and
has `Assembly` build the conversation.
"""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from anytune.data.chat.named import task_of, with_preamble
from anytune.data.conversations import (
    TEXT_ALONE,
    Content,
    Conversation,
    PlainText,
    RowError,
    ShapeError,
    Tokenised,
    media_field,
    placeholder_in,
)
from anytune.data.examples import IGNORED
from anytune.data.readers.rows import normalised, word_set
from anytune.data.shapes.assembly import Assembly, Conventions, Meaning
from anytune.data.shapes.choices import ANY_NUMBERING, numbering_of
from anytune.data.shapes.leftovers import passages_among
from anytune.data.shapes.masks import NUMBERS, VERDICTS, classes_among, may_be_mark, why_not_trained
from anytune.data.shapes.names import (
    CHATS,
    KNOWN_COLUMNS,
    MisfitError,
    Shape,
    columns_of,
    detect,
    is_label,
    refuse_pairs,
    why_no_shape,
)
from anytune.data.shapes.turns import TurnReader, is_chat, refuse_media
from anytune.data.shapes.values import as_json_text, as_text, is_blank, normalise_keys, parsed
from anytune.errors import did_you_mean
from anytune.recipe.values import COLUMN_IN_TEMPLATE, NOT_PARTS

_ABSENT = object()
# `{|}` separates the alternatives of a template in `columns`.
_OR = re.compile(r"(?<!\{)\{\|\}")
_INDEX = re.compile(r"-?[0-9]{1,9}")

# Names of shapes, which run.json records.
MAPPED = "the named columns"
_TOKEN_IDS = "token ids"
_NO_CONTENT = PlainText("")

# Columns that have a 1 for every token that may train.
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_LABEL_COLUMNS = ("labels", *_MASKS)
# What a tokenizer returns beside the ids.
_DERIVED = ("token_type_ids", "special_tokens_mask", "offset_mapping", "tokens", "seq_lengths")
_PACKED = "it holds several packed rows. Give them one to a row: anytune packs rows itself, and keeps them apart"

# The errors that Excel, Sheets and LibreOffice show in a cell, with the commonest in Excel's other languages.
_ERRORS = word_set(
    "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #FIELD! #BLOCKED! #BUSY! #CONNECT! "
    "#UNKNOWN! #GETTING_DATA Err:502 Err:504 Err:508 Err:522 #NV #WERT! #BEZUG! #ZAHL! #VALEUR! #NOM? #NOMBRE! #N/D "
    "#N/B #¡VALOR! #¡REF! #¡DIV/0! #¿NOMBRE? #VALOR! #VALORE! #RIF! #NOME? #WAARDE! #VERW! #NAAM? "
    "#Н/Д #ЗНАЧ! #ССЫЛКА! #ИМЯ? #ДЕЛ/0!"  # noqa: RUF001
)
_LONGEST_ERROR = 40
_TO_KEEP = "--blank-answers train would keep it"


class Columns:
    """The recipe's `columns`: for each part, a column's name or a template such as "{title}: {body}".

    The methods take a row's fields under their normalised names.
    """

    def __init__(self, given: Mapping[str, str]) -> None:
        self.parts = {use: text for use, text in given.items() if use not in NOT_PARTS}
        ignored = given["ignore"].split(",") if "ignore" in given else []
        self.ignored = {normalised(name): name.strip() for name in ignored}
        self._templates = {use: _OR.split(text) for use, text in self.parts.items() if _names_in(text)}
        by_part = {use: self._templates.get(use, [f"{{{text}}}"]) for use, text in self.parts.items()}
        self.names = list(dict.fromkeys(x for texts in by_part.values() for text in texts for x in _names_in(text)))
        self._needed = [name for texts in by_part.values() for name in _names_in(texts[-1])]

    def without_ignored(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in fields.items() if name not in self.ignored} if self.ignored else fields

    def missing(self, fields: Mapping[str, Any]) -> list[str]:
        """The named columns that the row lacks."""
        return [name for name in self._needed if _look_up(fields, name) is _ABSENT]

    def used(self, fields: Mapping[str, Any]) -> set[str]:
        """The row's columns that the named parts read."""
        return {normalised(x if normalised(x) in fields else x.partition(".")[0]) for x in self.names}

    def fill(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each named part."""

        def written(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = _look_up(fields, match[1])
            return "" if value is None else as_json_text(match[1], value)

        def are_filled(template: str) -> list[bool]:
            return [(x := _look_up(fields, name)) is not _ABSENT and not is_blank(x) for name in _names_in(template)]

        def filled(use: str, templates: list[str]) -> str:
            template = next((x for x in templates[:-1] if all(are_filled(x))), templates[-1])
            # The words around a blank answer do not make it an answer.
            is_blank_answer = use == "response" and not any(are_filled(template) or [True])
            return "" if is_blank_answer else COLUMN_IN_TEMPLATE.sub(written, template)

        return {
            use: filled(use, self._templates[use]) if use in self._templates else _look_up(fields, text)
            for use, text in self.parts.items()
        }


def _names_in(template: str) -> list[str]:
    return [name for name in COLUMN_IN_TEMPLATE.findall(template) if name]


def _look_up(fields: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or of a path into one such as `answers.text.0`. `_ABSENT` if there is none."""
    if (whole := normalised(name)) in fields:
        return fields[whole]
    value: Any = fields
    for step in name.split("."):
        if isinstance(value, Mapping):
            value = normalise_keys(value).get(normalised(step), _ABSENT)
        elif isinstance(value, (list, tuple)) and _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value


@dataclass(frozen=True)
class Interpreter:
    """The recipe's settings for reading rows, and the conventions of one file."""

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
        return KNOWN_COLUMNS | set(map(normalised, self.named.names))

    def fit(self, rows: Sequence[Mapping[str, Any]]) -> tuple["Interpreter", list[Meaning]]:
        """Learns a file's conventions from a sample, on top of what earlier samples have shown.

        Returns an interpreter for the file, and its meanings of the sample.
        """
        known = self.conventions
        meanings = replace(self, conventions=replace(known, numbering=None)).meanings(rows)
        passages = known.passages | passages_among(meanings)
        classes = known.classes | classes_among((x.marks, x.prompt, x.answer) for x in meanings if x.marks)
        answers = [meaning.choice for meaning in meanings if meaning.choice]
        first = (self.columns or {}).get("first_choice")
        numbering = numbering_of(answers, frozenset({int(first)}) if first else known.numbering or ANY_NUMBERING)
        fitted = replace(self, conventions=Conventions(passages, classes, numbering))
        is_unchanged = not answers and passages == known.passages and classes == known.classes
        return fitted, meanings if is_unchanged else fitted.meanings(rows)

    def meanings(self, rows: Sequence[Mapping[str, Any]]) -> list[Meaning]:
        """Interprets the rows, and leaves out those that cannot be read."""
        meanings = []
        for row in rows:
            with suppress(RowError):
                meanings.append(self.interpret(row))
        return meanings

    def interpret(self, row: Mapping[str, Any]) -> Meaning:
        """Interprets one row, or raises RowError."""
        fields = self.named.without_ignored(normalise_keys(row))
        missing = self.named.missing(fields) if self.columns else []
        mapped = self.named.fill(fields) if self.columns and not missing else {}
        used = self.named.used(fields) if mapped else set()
        # Each step below removes the columns that it uses from `unread`.
        unread = {name: value for name, value in fields.items() if name not in used and not is_blank(value)}
        blank = frozenset(fields.keys() - unread.keys() - used)
        shape = detect(frozenset(x for x in unread if x not in CHATS or is_chat(unread[x])), blank, frozenset(mapped))
        # Another file may have a shape of its own, but half of the named columns is a mistake.
        if missing and (shape is None or self._is_half_named(shape, fields)):
            raise ShapeError(self.lack_of_column(row))
        # A user who names the column that trains has chosen to leave out media and rejected answers.
        if mapped.keys().isdisjoint({"messages", "response", "text"}):
            refuse_media(fields, ". If the answers do not depend on it, name the text columns with --columns")
            refuse_pairs(unread)
        if not mapped and "input_ids" in unread and (shape is None or not unread.keys().isdisjoint(_LABEL_COLUMNS)):
            return self._marked(Meaning(_take_tokens(unread, self.vocabulary), _TOKEN_IDS, row), unread)
        if shape is None:
            raise MisfitError(why_no_shape(row, unread, mapped))
        parts = {part: (name, fields[name]) for part, name in shape.columns.items()}
        parts |= {part: (self.named.parts[part], value) for part, value in mapped.items()}
        unread = {name: value for name, value in unread.items() if name not in shape.columns.values()}
        meaning = Meaning(_NO_CONTENT, MAPPED if mapped else shape.name, row, frozenset(mapped))
        if "text" in parts:
            meaning.item = PlainText("" if parts["text"][1] is None else as_text(*parts["text"]))
        else:
            meaning.item = self._chat(shape, Assembly(self._turns, parts, unread, blank, self.conventions, meaning))
        if not self.keeps_blanks:
            meaning.dropped = _why_blank(meaning.item, (value for x, value in fields.items() if x not in unread))
        # A column such as `label` judges an answer. Beside a plain text or another label, it is a class.
        is_judged = "text" not in parts and not is_label(parts.get("response", ("",))[0])
        return self._marked(meaning, unread, is_judged)

    def _is_half_named(self, shape: Shape, fields: Mapping[str, Any]) -> bool:
        """Whether a row that lacks a named column has another one, or a label that plain text would lose."""
        is_labelled_text = shape.name == "text" and any(map(is_label, fields))
        return is_labelled_text or not self.named.used(fields).isdisjoint(shape.columns.values())

    def _chat(self, shape: Shape, assembly: Assembly) -> Conversation:
        """Builds the row's conversation, and refuses one that would teach something other than the row means."""
        chat, unread, meaning = assembly.conversation(self.system, self._alpaca), assembly.unread, assembly.meaning
        if shape.name == "multiple choice" and meaning.choice is None:
            raise MisfitError(why_no_shape(meaning.row, unread, meaning.named))
        if "chat_template_kwargs" in unread:
            raise ShapeError(
                "it has chat_template_kwargs, but a run has one template. Give them for all rows with --template-args, "
                'and pass --columns "ignore=chat_template_kwargs"'
            )
        if meaning.is_whole_chat and chat.turns[-1].role != "assistant":
            refuse_pairs(unread)
        prompts = (turn.content for turn in chat.turns if turn.role == "user")
        if tag := placeholder_in(prompts, has_media=bool(meaning.named and media_field(normalise_keys(meaning.row)))):
            raise RowError(f"a prompt has the placeholder {tag}, and {TEXT_ALONE}")
        return chat

    def _marked(self, meaning: Meaning, unread: dict[str, Any], is_judged: bool = True) -> Meaning:
        """Completes a meaning with the columns that are left, and with what they say about training the row."""
        if not unread:
            return meaning
        for name in filter(may_be_mark, unread):
            # Beside choices, a number may be a choice's index.
            is_place = meaning.choice and str(unread[name]).strip() in NUMBERS
            if name not in VERDICTS or (is_judged and not is_place):
                meaning.marks[name] = unread[name]
        meaning.dropped = why_not_trained(meaning.marks, self.conventions.classes) or meaning.dropped
        meaning.others = {name: unread[key] for name in map(str, meaning.row) if (key := normalised(name)) in unread}
        return meaning

    def lack_of_column(self, row: Mapping[str, Any]) -> str:
        """The reason for refusing a row that lacks a named column."""
        name = self.named.missing(self.named.without_ignored(normalise_keys(row)))[0]
        hint = did_you_mean(name, map(str, row))
        return f"columns names '{name}', but the row has {columns_of(row)}.{hint}".removesuffix(".")

    def _alpaca(self, instruction: str, given: str) -> str:
        if self.template_is_alpaca:
            return task_of(instruction, given)
        if self.alpaca_preamble:
            return with_preamble(instruction, given)
        return "\n\n".join(text for text in (instruction, given) if text.strip())


def _take_tokens(unread: dict[str, Any], vocabulary: int) -> Tokenised:
    """Reads a row that is already tokenised, as TRL, Axolotl and Trainer take it, and drops its padding.

    The columns that are read are removed from `unread`.
    """
    if "label" in unread and not isinstance(unread["label"], bool):
        raise ShapeError("token ids stand beside a 'label', which they would not teach. Give the texts instead")
    ids = _numbers("input_ids", unread.pop("input_ids"))
    if unknown := [token for token in ids if not 0 <= token < vocabulary]:
        raise RowError(
            f"'input_ids' has {unknown[0]}, but the model's vocabulary has the ids 0 to {vocabulary - 1:,}. "
            "Tokenise the rows with this model's tokenizer, or give their text"
        )

    def column(name: str, default: list[int]) -> list[int]:
        if len(numbers := _numbers(name, unread.pop(name, default))) != len(ids):
            raise RowError(f"'{name}' has {len(numbers):,} entries, and 'input_ids' {len(ids):,}. Give one for each")
        return numbers

    labels, is_real = column("labels", ids), column("attention_mask", [1] * len(ids))
    for name in (name for name in _MASKS if name in unread):
        if not set(mask := column(name, ids)) <= {0, 1}:
            raise RowError(f"'{name}' should hold only 0 and 1, since every trained token has the same weight")
        labels = [label if trains else IGNORED for label, trains in zip(labels, mask, strict=True)]
    kept = [index for index, flag in enumerate(is_real) if flag]
    positions = column("position_ids", list(range(len(ids))))
    restarts = any(positions[index] == 0 for index in kept[1:])
    for name, value in unread.items():
        is_per_token = isinstance(value, list) and len(value) == len(ids)
        if name not in _DERIVED and (is_per_token or name.startswith("prompt_len")):
            raise ShapeError(
                f"'{name}' may say which tokens train. Write that as 'labels', with {IGNORED} for the rest"
            )
    if restarts or max(is_real) > 1 or len(_numbers("seq_lengths", unread.pop("seq_lengths", [1]))) > 1:
        raise RowError(_PACKED)
    if (other := next((index for index in kept if labels[index] not in (IGNORED, ids[index])), None)) is not None:
        raise RowError(
            f"label {other} is {labels[other]}, but should be that token's id, {ids[other]}, or {IGNORED}. "
            "Give labels unshifted, as transformers takes them"
        )
    return Tokenised([ids[index] for index in kept], [labels[index] for index in kept])


def _numbers(name: str, value: Any) -> list[int]:
    numbers = parsed(name, value)
    is_list = isinstance(numbers, (list, tuple)) and numbers
    if not (is_list and all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in numbers)):
        raise RowError(f"'{name}' should be a list of whole numbers, but is {reprlib.repr(value)}")
    return list(map(int, numbers))


def _why_blank(item: Content, cells: Iterable[Any]) -> str:
    """Why a row with a blank or a spreadsheet's error for its answer or prompt is dropped, or "" if it has none."""
    turns = item.turns if isinstance(item, Conversation) else ()
    # An answer that the next one continues may be reasoning alone.
    roles_after = [*(turn.role for turn in turns[1:]), None]
    answers = [turn for turn, after in zip(turns, roles_after, strict=False) if turn.is_answer and after != "assistant"]
    for text in (*cells, *(turn.content for turn in answers)):
        if isinstance(text, str) and len(text) <= _LONGEST_ERROR and text.strip() in _ERRORS:
            return f"it has the spreadsheet error {text.strip()}; {_TO_KEEP}"
    if any(is_blank(turn.content) and not turn.calls for turn in answers):
        return f"an answer is blank; {_TO_KEEP}"
    questions = [turn for turn in turns if turn.role == "user"]
    is_unasked = len(questions) == 1 and questions[0].use == "context" and is_blank(questions[0].content)
    return f"its prompt is blank; {_TO_KEEP}" if is_unasked else ""
