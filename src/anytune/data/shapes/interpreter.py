"""Interprets each row as a conversation, a plain text or token ids, and records how it did so.

`Interpreter.interpret` fills the parts that the recipe's `columns` names, detects the rest from the columns' names, and
has `Assembly` build the conversation.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from anytune.data.chat.named import task_of, with_preamble
from anytune.data.conversations import (
    Content,
    Conversation,
    PlainText,
    RowError,
    ShapeError,
    Tokenised,
    Turn,
)
from anytune.data.media import NO_AUDIO_OR_VIDEO, is_image_name, media_field
from anytune.data.readers.rows import normalised, word_set
from anytune.data.shapes.assembly import Assembly, Conventions, Meaning, ReadTurns
from anytune.data.shapes.choices import ANY_NUMBERING, numbering_of
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.images import TAG, image_columns, placed, stray_tag
from anytune.data.shapes.leftovers import passages_among
from anytune.data.shapes.masks import (
    FEEDBACK,
    NUMBERS,
    VERDICTS,
    as_label,
    classes_among,
    may_be_mark,
    verdict_among,
    why_not_trained,
)
from anytune.data.shapes.names import (
    ASKING,
    CHATS,
    KNOWN_COLUMNS,
    REASONINGS,
    MisfitError,
    Shape,
    columns_of,
    detect,
    image_as_prompt,
    is_label,
    refuse_rivals,
    why_no_shape,
)
from anytune.data.shapes.pairs import (
    Pair,
    Part,
    answer_columns,
    check_copies,
    find_pair,
    judged_turns,
    last_answer_alone,
    turns_of,
)
from anytune.data.shapes.token_ids import LABEL_COLUMNS, check_same_prompt, is_tokens, take_tokens
from anytune.data.shapes.turns import TurnReader, is_chat
from anytune.data.shapes.values import as_text, is_blank, normalise_keys
from anytune.errors import did_you_mean
from anytune.recipe.objectives import Feedback
from anytune.recipe.values import JUDGEMENTS

# Names of shapes, which run.json records.
MAPPED = "the named columns"
_TOKEN_IDS, _PAIRS = "token ids", "preference pairs"
# The parts that `columns` may name beside a pair's whole chats. The others are copies of the prompt.
_BESIDE_A_CHAT = ("system", "tools", "context", "choices")
_NO_CONTENT = PlainText("")

# The errors that Excel, Sheets and LibreOffice show in a cell, with the commonest in Excel's other languages.
_ERRORS = word_set(
    "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #FIELD! #BLOCKED! #BUSY! #CONNECT! "
    "#UNKNOWN! #GETTING_DATA Err:502 Err:504 Err:508 Err:522 #NV #WERT! #BEZUG! #ZAHL! #VALEUR! #NOM? #NOMBRE! #N/D "
    "#N/B #¡VALOR! #¡REF! #¡DIV/0! #¿NOMBRE? #VALOR! #VALORE! #RIF! #NOME? #WAARDE! #VERW! #NAAM? "
    "#Н/Д #ЗНАЧ! #ССЫЛКА! #ИМЯ? #ДЕЛ/0!"  # noqa: RUF001
)
_LONGEST_ERROR = 40
WITHOUT_MEDIA = "If the answers do not depend on it, name the text columns with --columns"
_TO_KEEP = "--blank-answers train would keep it"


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
    feedback: Feedback = "none"
    conventions: Conventions = field(default_factory=Conventions)
    # Why the model cannot be given images; "" if it can.
    why_no_images: str = "the model reads text alone"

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
        known = replace(self.with_images_of(rows), answers=self.conventions.answers | answer_columns(rows))
        meanings = replace(self, conventions=replace(known, numbering=None)).meanings(rows)
        passages = known.passages | passages_among(meanings)
        classes = known.classes | classes_among((x.marks, x.prompt, x.answer) for x in meanings if x.marks)
        answers = [meaning.choice for meaning in meanings if meaning.choice]
        first = (self.columns or {}).get("first_choice")
        numbering = numbering_of(answers, frozenset({int(first)}) if first else known.numbering or ANY_NUMBERING)
        fitted = replace(self, conventions=replace(known, passages=passages, classes=classes, numbering=numbering))
        is_unchanged = not answers and passages == known.passages and classes == known.classes
        return fitted, meanings if is_unchanged else fitted.meanings(rows)

    def with_images_of(self, rows: Sequence[Mapping[str, Any]]) -> Conventions:
        """The conventions, with what these rows show about the file's images."""
        known = self.conventions
        for row in () if self.why_no_images else rows:
            if columns := self.images_of(row):
                asks = known.asks_by_image or ASKING.isdisjoint(normalise_keys(row))
                known = replace(known, images=known.images.union(columns), asks_by_image=asks)
        return known

    def meanings(self, rows: Sequence[Mapping[str, Any]]) -> list[Meaning]:
        """Interprets the rows, and leaves out those that cannot be read."""
        meanings = []
        for row in rows:
            with suppress(RowError):
                meanings.append(self.interpret(row))
        return meanings

    def images_of(self, row: Mapping[str, Any]) -> dict[str, list[str]]:
        """A row's columns with images, whether or not the model could be given those. A bad row has none."""
        with suppress(RowError):
            columns = image_columns(
                self.named.without_ignored(normalise_keys(row)), self.named, self.conventions.images
            )
            return {key: names for key, names in columns.items() if names}
        return {}

    def interpret(self, row: Mapping[str, Any]) -> Meaning:
        """Interprets one row, or raises RowError."""
        fields = self.named.without_ignored(normalise_keys(row))
        is_searched = self.named.images or not self.why_no_images
        columns = image_columns(fields, self.named, self.conventions.images) if is_searched else {}
        # Where the prompt's template names an image's column, the image goes.
        tags, used = {key: TAG * len(found) for key, found in columns.items()}, self.named.used(fields)
        in_prompt = [key for key in self.named.in_prompt({**fields, **tags}) if key in columns]
        names = [name for key in (*in_prompt, *(x for x in columns if x not in in_prompt)) for name in columns[key]]
        fields = {key: x for key, x in fields.items() if key not in columns or key in used}
        meaning = self._meaning(row, fields, tags, asks_by_image=bool(names) or self.conventions.asks_by_image)
        # A user who names the column that trains has chosen to leave out other media.
        has_media = bool(self.conventions.images or (meaning.named and media_field(fields)))
        meaning.item = self._with_images(meaning.item, names, has_media)
        if meaning.rejected is not None:
            meaning.rejected = self._with_images(meaning.rejected, names, has_media=False)
        meaning.dropped = meaning.dropped or ("" if self.keeps_blanks else _why_unasked(meaning.item))
        return meaning

    def _with_images(self, item: Content, names: Sequence[str], has_media: bool) -> Content:
        if not isinstance(item, Conversation):
            if names:
                raise ShapeError(
                    "it has an image, and only a chat or an answer can be about one. "
                    "Name its answer's column with --columns response=COLUMN"
                )
            return item
        if names or item.images:
            if self.why_no_images:
                raise ShapeError(f"it has an image, and {self.why_no_images}")
            return placed(item, names)
        if tag := stray_tag((turn.content for turn in item.turns if turn.role == "user"), has_media):
            cause = (self.why_no_images or "the row has no image") if tag.startswith("<im") else NO_AUDIO_OR_VIDEO
            raise RowError(f"a prompt has the placeholder {tag}, and {cause}")
        return item

    def _meaning(
        self, row: Mapping[str, Any], fields: dict[str, Any], tags: Mapping[str, str], asks_by_image: bool
    ) -> Meaning:
        """The meaning of a row's `fields`. In a named prompt, `tags` stand for the columns of images."""
        values = self.named.fill(fields, tags) if self.columns and not self.named.missing(fields) else {}
        given = {use: (self.named.parts[use], value) for use, value in values.items()}
        used = self.named.used(fields) if given else set()
        # A user who names the column that trains has chosen to leave out media and rival answers.
        if not (names_answer := not given.keys().isdisjoint({"messages", "response", "chosen", "text"})):
            self._refuse_media(fields)
        answer = ""
        if asks_by_image and not self.named.missing(fields):
            fields, answer = image_as_prompt(fields, given.keys(), used)
        parts = {use: part for use, part in given.items() if use not in JUDGEMENTS}
        if pair := find_pair(fields, given, used, self.conventions.answers, self.feedback == "pairs"):
            if "messages" in given and "chosen" not in given and self._ends_with_answer(*given["messages"]):
                pair = replace(pair, chosen=None)
            meaning = self._pair(row, pair, parts, used)
            meaning.is_pair = pair.chosen is not None or "rejected" in given or not names_answer
        else:
            if "chosen" in given:
                parts["response"] = given["chosen"]
            meaning = self._one_answer(row, fields, parts, frozenset(parts), used, given.get("label"))
        meaning.shape = MAPPED if given else f"image/{answer}" if answer else meaning.shape
        return meaning

    def _refuse_media(self, fields: Mapping[str, Any]) -> None:
        """Refuses media that the model would not be shown. An image column that is left repeats one that it is."""
        if key := media_field({key: x for key, x in fields.items() if self.why_no_images or not is_image_name(key)}):
            raise RowError(
                f"it has '{key}', and {self.why_no_images if is_image_name(key) else NO_AUDIO_OR_VIDEO}. "
                + WITHOUT_MEDIA
            )

    def _ends_with_answer(self, name: str, messages: Any) -> bool:
        return self._turns.read(name, messages, set())[-1].role == "assistant"

    def _one_answer(
        self,
        row: Mapping[str, Any],
        fields: Mapping[str, Any],
        given: Mapping[str, Part],
        named: frozenset[str],
        used: Set[str],
        label: Part | None = None,
    ) -> Meaning:
        """The meaning of fields with one answer. Of the `given` parts, the recipe has `named` some, from `used`."""
        # Each step below removes the columns that it uses from `unread`.
        unread = {name: value for name, value in fields.items() if name not in used and not is_blank(value)}
        blank = frozenset(fields.keys() - unread.keys() - used)
        shape = detect(frozenset(x for x in unread if x not in CHATS or is_chat(unread[x])), blank, frozenset(given))
        # Another file may have a shape of its own, but half of the named columns is a mistake.
        if self.named.names and not used and (shape is None or self._is_half_named(shape, fields)):
            raise ShapeError(self.lack_of_column(row))
        if given.keys().isdisjoint({"messages", "response", "text"}):
            refuse_rivals(unread)
        if not given and "input_ids" in unread and (shape is None or not unread.keys().isdisjoint(LABEL_COLUMNS)):
            return self._marked(Meaning(take_tokens(unread, self.vocabulary), _TOKEN_IDS, row), unread, blank, label)
        if shape is None:
            raise MisfitError(why_no_shape(row, unread, given))
        parts = {part: (name, fields[name]) for part, name in shape.columns.items()} | dict(given)
        unread = {name: value for name, value in unread.items() if name not in shape.columns.values()}
        meaning = Meaning(_NO_CONTENT, shape.name, row, named)
        if "text" in parts:
            meaning.item = PlainText("" if parts["text"][1] is None else as_text(*parts["text"]))
        else:
            meaning.item = self._chat(shape, Assembly(self._turns, parts, unread, blank, self.conventions, meaning))
        cells = [value for name, value in fields.items() if name not in unread]
        # A column such as `label` judges an answer. Beside a plain text or another label, it is a class.
        is_judged = "text" not in parts and not is_label(parts.get("response", ("",))[0])
        self._marked(meaning, unread, blank, label, is_judged)
        if self.feedback == "labels" and meaning.label is not None and isinstance(meaning.item, Conversation):
            meaning.item = last_answer_alone(meaning.item)
        meaning.dropped = meaning.dropped or ("" if self.keeps_blanks else _why_blank(meaning.item, cells))
        return meaning

    def _pair(self, row: Mapping[str, Any], pair: Pair, given: Mapping[str, Part], used: Set[str]) -> Meaning:
        """The meaning of a pair's chosen side. If pairs are the feedback, it has the rejected side too."""
        meaning, prompt = self._for_pairs._side(row, pair, pair.chosen, given, used)
        if meaning.shape != "Alpaca":
            # A run tells by that name whether its prompts had Alpaca's wording.
            meaning.shape = _PAIRS
        if self.feedback != "pairs":
            meaning.unused_keys.add(pair.rejected[0])
            return meaning
        if isinstance(meaning.item, Conversation):
            turns = turns_of(self._turns, *pair.rejected, meaning.unused_keys)
            rejected: Content = replace(meaning.item, turns=(*prompt, *turns))
            if turns[0].role != "assistant":
                rejected = self._for_pairs._side(row, pair, pair.rejected, given, used)[0].item
            assert isinstance(rejected, Conversation)
            meaning.item, meaning.rejected = judged_turns(meaning.item, rejected)
        elif isinstance(meaning.item, Tokenised) and is_tokens(pair.rejected[1]):
            meaning.rejected = take_tokens(dict(pair.rejected[1]), self.vocabulary)
            check_same_prompt(meaning.item, meaning.rejected)
        else:
            raise ShapeError(f"'{pair.rejected[0]}' has no prompt and chosen answer of its own kind beside it")
        meaning.dropped = meaning.dropped or ("" if self.keeps_blanks else _why_blank(meaning.rejected, ()))
        return meaning

    def _side(
        self, row: Mapping[str, Any], pair: Pair, side: Part | None, given: Mapping[str, Part], used: Set[str]
    ) -> tuple[Meaning, Sequence[Turn]]:
        """The meaning of a row with just this side of its pair, and the turns before that side's answer."""
        named, parts, unused, turns = frozenset(given), dict(given), set[str](), list[Turn]()
        if side and is_tokens(side[1]):
            return Meaning(take_tokens(dict(side[1]), self.vocabulary), _TOKEN_IDS, row), ()
        if side and (turns := turns_of(self._turns, *side, unused))[0].role == "assistant":
            parts["response"] = side[0], ReadTurns(turns)
        elif side:
            parts = {use: x for use, x in given.items() if use in _BESIDE_A_CHAT}
            parts["messages"] = side[0], ReadTurns(turns)
        try:
            meaning = self._one_answer(row, pair.rest, parts, named, used)
        except MisfitError:
            cause = f"the rows are preference pairs, and it is not clear which of {columns_of(row)} is the prompt"
            raise MisfitError(cause, has_pairs=True) from None
        meaning.unused_keys |= unused
        if not isinstance(chat := meaning.item, Conversation):
            return meaning, ()
        if side and meaning.is_whole_chat:
            check_copies(self._turns, pair, given, chat)
        return meaning, chat.turns[: -len(turns) if side and not meaning.is_whole_chat else -1]

    @cached_property
    def _for_pairs(self) -> "Interpreter":
        """A column of reasoning beside a pair is a judge's, and belongs to neither answer."""
        passages = self.conventions.passages - set(REASONINGS)
        return replace(self, conventions=replace(self.conventions, passages=passages))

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
            refuse_rivals(unread)
        return chat

    def _marked(
        self, meaning: Meaning, unread: dict[str, Any], blank: Set[str], label: Part | None, is_judged: bool = True
    ) -> Meaning:
        """Completes a meaning with the columns that are left, and with what they say about training the row.

        `label` is the one that the recipe names, if any.
        """
        for name in filter(may_be_mark, unread):
            # Beside choices, a number may be a choice's index.
            is_place = meaning.choice and str(unread[name]).strip() in NUMBERS
            if name not in VERDICTS or (is_judged and not is_place):
                meaning.marks[name] = unread[name]
        classes, is_expected = self.conventions.classes, self.feedback == "labels"
        if label:
            verdict = None if is_blank(label[1]) else (label[0], as_label(*label))
        else:
            verdict = verdict_among(meaning.marks, classes, is_expected)
        if verdict and (label or is_expected or verdict[0] in FEEDBACK):
            meaning.label = verdict[1]
        # Only where labels are the feedback does an answer that is labelled false train.
        marks = {name: x for name, x in meaning.marks.items() if not (is_expected and verdict and name == verdict[0])}
        meaning.dropped = why_not_trained(marks, classes)
        if not verdict and (label or (is_expected and blank & VERDICTS)):
            meaning.dropped = "its label is blank"
        elif label and not (meaning.label or is_expected):
            meaning.dropped = f"its {label[0]} is false"
        if unread:
            meaning.others = {x: unread[key] for x in map(str, meaning.row) if (key := normalised(x)) in unread}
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


def _why_blank(item: Content, cells: Iterable[Any]) -> str:
    """Why a row with a blank or a spreadsheet's error for its answer is dropped, or "" if it has none."""
    turns = item.turns if isinstance(item, Conversation) else ()
    # An answer that the next one continues may be reasoning alone.
    roles_after = [*(turn.role for turn in turns[1:]), None]
    answers = [turn for turn, after in zip(turns, roles_after, strict=False) if turn.is_answer and after != "assistant"]
    for text in (*cells, *(turn.content for turn in answers)):
        if isinstance(text, str) and len(text) <= _LONGEST_ERROR and text.strip() in _ERRORS:
            return f"it has the spreadsheet error {text.strip()}; {_TO_KEEP}"
    is_unanswered = any(is_blank(turn.content) and not turn.calls for turn in answers)
    return f"an answer is blank; {_TO_KEEP}" if is_unanswered else ""


def _why_unasked(item: Content) -> str:
    questions = [turn for turn in item.turns if turn.role == "user"] if isinstance(item, Conversation) else []
    is_unasked = len(questions) == 1 and questions[0].use == "context" and is_blank(questions[0].content)
    return f"its prompt is blank; {_TO_KEEP}" if is_unasked else ""
