"""Turns each row into a conversation, a plain text or tokens, and says how it read it."""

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
from anytune.data.readers.rows import plain_name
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
    word_set,
)
from anytune.data.shapes.turns import TurnReader, is_chat, refuse_media
from anytune.data.shapes.values import as_json_text, as_text, by_plain_name, is_blank, parsed
from anytune.errors import did_you_mean
from anytune.recipe.values import COLUMN_IN_TEMPLATE, NOT_PARTS

_ABSENT = object()
# Between the alternatives of a template.
_OR = re.compile(r"(?<!\{)\{\|\}")

MAPPED = "the named columns"
TOKENS = "token ids"

# Each has a 1 for every token that may train.
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
LABEL_COLUMNS = ("labels", *_MASKS)
# What a tokenizer returns beside the ids.
_DERIVED = ("token_type_ids", "special_tokens_mask", "offset_mapping", "tokens", "seq_lengths")
_PACKED = "it holds several packed rows. Give them one to a row: anytune packs rows itself, and keeps them apart"

# Excel's, Sheets' and LibreOffice's, and the commonest as Excel saves them in other languages.
_ERRORS = word_set(
    "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #FIELD! #BLOCKED! #BUSY! #CONNECT! "
    "#UNKNOWN! #GETTING_DATA Err:502 Err:504 Err:508 Err:522 #NV #WERT! #BEZUG! #ZAHL! #VALEUR! #NOM? #NOMBRE! #N/D "
    "#N/B #¡VALOR! #¡REF! #¡DIV/0! #¿NOMBRE? #VALOR! #VALORE! #RIF! #NOME? #WAARDE! #VERW! #NAAM? "
    "#Н/Д #ЗНАЧ! #ССЫЛКА! #ИМЯ? #ДЕЛ/0!"  # noqa: RUF001
)
_LONGEST_ERROR = 40
_TO_KEEP = "--blank-answers train would keep it"


class Columns:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.parts = {use: text for use, text in given.items() if use not in NOT_PARTS}
        self.ignored = (
            {plain_name(name): name.strip() for name in given["ignore"].split(",")} if "ignore" in given else {}
        )
        self._templates = {use: _OR.split(text) for use, text in self.parts.items() if _names_in(text)}
        listed = {use: self._templates.get(use, [f"{{{text}}}"]) for use, text in self.parts.items()}
        self.names = list(dict.fromkeys(x for texts in listed.values() for text in texts for x in _names_in(text)))
        self._needed = [name for texts in listed.values() for name in _names_in(texts[-1])]

    def without_ignored(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` are by plain name, here and below."""
        return {name: x for name, x in fields.items() if name not in self.ignored} if self.ignored else fields

    def missing(self, fields: Mapping[str, Any]) -> list[str]:
        return [name for name in self._needed if _look_up(fields, name) is _ABSENT]

    def used(self, fields: Mapping[str, Any]) -> set[str]:
        return {plain_name(x if plain_name(x) in fields else x.partition(".")[0]) for x in self.names}

    def fill(self, fields: Mapping[str, Any]) -> dict[str, Any]:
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
    """A column, or a path into one such as `answers.text.0` or `messages.-1.content`."""
    if (whole := plain_name(name)) in fields:
        return fields[whole]
    value: Any = fields
    for step in name.split("."):
        if isinstance(value, Mapping):
            value = by_plain_name(value).get(plain_name(step), _ABSENT)
        elif (
            isinstance(value, (list, tuple))
            and re.fullmatch(r"-?[0-9]{1,9}", step)
            and -len(value) <= int(step) < len(value)
        ):
            value = value[int(step)]
        else:
            return _ABSENT
    return value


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


def take_tokens(free: dict[str, Any], vocabulary: int) -> Tokenised:
    """The ids and labels as given, less any padding. The columns that are read leave `free`."""
    if "label" in free and not isinstance(free["label"], bool):
        raise ShapeError("token ids stand beside a 'label', which they would not teach. Give the texts instead")
    ids = _numbers("input_ids", free.pop("input_ids"))
    if strangers := [token for token in ids if not 0 <= token < vocabulary]:
        raise RowError(
            f"'input_ids' has {strangers[0]}, but the model's vocabulary has the ids 0 to {vocabulary - 1:,}. "
            "Tokenise the rows with this model's tokenizer, or give their text"
        )

    def column(name: str, default: list[int]) -> list[int]:
        if len(numbers := _numbers(name, free.pop(name, default))) != len(ids):
            raise RowError(f"'{name}' has {len(numbers):,} entries, and 'input_ids' {len(ids):,}. Give one for each")
        return numbers

    labels, is_real = column("labels", ids), column("attention_mask", [1] * len(ids))
    for name in (name for name in _MASKS if name in free):
        if not set(mask := column(name, ids)) <= {0, 1}:
            raise RowError(f"'{name}' should hold only 0 and 1, since every trained token has the same weight")
        labels = [label if trains else IGNORED for label, trains in zip(labels, mask, strict=True)]
    kept = [index for index, flag in enumerate(is_real) if flag]
    positions = column("position_ids", list(range(len(ids))))
    restarts = any(positions[index] == 0 for index in kept[1:])
    for name, value in free.items():
        if name not in _DERIVED and (
            name.startswith("prompt_len") or (isinstance(value, list) and len(value) == len(ids))
        ):
            raise ShapeError(
                f"'{name}' may say which tokens train. Write that as 'labels', with {IGNORED} for the rest"
            )
    if restarts or max(is_real) > 1 or len(_numbers("seq_lengths", free.pop("seq_lengths", [1]))) > 1:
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


def why_blank(item: Content, cells: Iterable[Any]) -> str:
    """Why a row that was read from these cells is dropped; "" if it is not."""
    turns = item.turns if isinstance(item, Conversation) else ()
    # An answer that the next one continues may be reasoning alone.
    roles_after = [*(turn.role for turn in turns[1:]), None]
    answers = [turn for turn, after in zip(turns, roles_after, strict=False) if turn.is_answer and after != "assistant"]
    for text in (*cells, *(turn.content for turn in answers)):
        if isinstance(text, str) and len(text) <= _LONGEST_ERROR and text.strip() in _ERRORS:
            return f"it has the spreadsheet error {text.strip()}; {_TO_KEEP}"
    is_silent = any(is_blank(turn.content) and not turn.calls for turn in answers)
    if is_silent:
        return f"an answer is blank; {_TO_KEEP}"
    questions = [turn for turn in turns if turn.role == "user"]
    is_unasked = len(questions) == 1 and questions[0].use == "context" and is_blank(questions[0].content)
    return f"its prompt is blank; {_TO_KEEP}" if is_unasked else ""
