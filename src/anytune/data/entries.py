"""Streams rows from their sources as conversations, texts or token ids.

The first rows of each file are a sample. The sample shows the file's conventions, and whether a column that would be
left out carries part of the task, in which case the file is refused with advice on `--columns`.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.chat.choice import writes_alpaca
from anytune.data.conversations import Conversation, PlainText, RowError, ShapeError
from anytune.data.encoder import Encoder, Entry
from anytune.data.local_images import check_image_columns
from anytune.data.media import without_embedded
from anytune.data.mixing import Part, read_parts
from anytune.data.readers.images import ImageFinder
from anytune.data.readers.rows import BadRow, Item, Passage, ReadOptions, Row, Source, normalised, quoted
from anytune.data.shapes.advice import Adviser, flag_for
from anytune.data.shapes.assembly import Meaning
from anytune.data.shapes.interpreter import MAPPED, Interpreter
from anytune.data.shapes.leftovers import MIN_SHARE, has_roles, suspects
from anytune.data.shapes.masks import is_mark
from anytune.data.shapes.names import MisfitError, lone_message
from anytune.data.shapes.tasks import TaskReader, has_answer
from anytune.data.shapes.values import is_blank, normalise_keys
from anytune.errors import InputError
from anytune.recipe.objectives import Feedback, Prompts

# Without max_length, plain text is split into rows of this many tokens.
USUAL_LENGTH = 2048
# The context of a model that has no limit. The store counts tokens in 32 bits.
_UNLIMITED = 2**31

# The shape that run.json records for rows which the model completes.
PROMPTS = "prompts"

_NO_COLUMNS_IN_TEXT = "columns is set, but this file is plain text. If it is a table, name it .csv or .tsv."
_LACKS = {
    "pairs": "it has no rejected answer, but the rows are read as preference pairs. Name a pair's columns as in "
    '--columns "chosen=good,rejected=bad". --objective sft trains on good answers alone',
    "labels": "it has no label of true or false, but the rows are read as labelled answers. Name its column as in "
    '--columns "label=liked". --objective sft trains on good answers alone',
}
_MAX_COLUMNS_NAMED = 50
# The limits of a file's sample.
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 256, 2_000_000
# So many characters of a data URL count as one, or a few images would fill the sample.
_EMBEDDED_DISCOUNT = 32


@dataclass(frozen=True)
class DataSettings:
    """The recipe's keys that decide a row's tokens. They are part of the token cache's key."""

    max_length: int | None
    system: str | None = None
    train_on: str = "assistant"
    columns: Mapping[str, str] | None = None
    # Whether some row must have the named columns. False if they were named for other data, such as a run's.
    needs_columns: bool = True
    max_rows: int | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    fetch_images: bool = False
    classify: bool = False
    long_rows: str = "cut"
    long_text: str = "split"
    blank_answers: str = "drop"
    alpaca_preamble: bool = False
    # The model's context length in tokens, if it has a limit.
    context: int | None = None
    # Rows are read as the first kind of feedback, until they turn out to hold one of the others.
    feedback: tuple[Feedback, ...] = ("none",)
    prompts: Prompts = "never"
    # The definitions of the tools that each prompt offers.
    tools: tuple[Mapping[str, Any], ...] = ()
    parts: tuple[Part, ...] = (Part(),)

    @property
    def cut_at(self) -> int:
        """The length in tokens at which a row is cut."""
        return self.max_length or self.context or _UNLIMITED

    @property
    def longest_allowed(self) -> int:
        return min(self.cut_at, self.context or _UNLIMITED)

    @property
    def text_length(self) -> int:
        """The length in tokens of the rows into which a long text is split."""
        return self.max_length or min(USUAL_LENGTH, self.cut_at)


@dataclass(frozen=True, slots=True)
class DroppedRow(BadRow):
    """A valid row that must not be trained, because it is marked so or its answer is blank."""


class OtherFeedbackError(Exception):
    """The rows hold another of the allowed kinds of feedback, and must be read again as that."""

    def __init__(self, feedback: Feedback) -> None:
        self.feedback = feedback


@dataclass
class _File:
    """What the samples of the file that is being read have shown."""

    interpreter: Interpreter
    images: ImageFinder
    sample: list[Row] = field(default_factory=list)
    # The columns that were filled often enough in a sample to be judged.
    judged: set[str] = field(default_factory=set)
    # The shape to report, if `classify` has chosen the columns.
    shape: str = ""
    is_advised: bool = False
    # Made when the first of a sample's rows is read as a prompt.
    tasks: TaskReader | None = None

    def adviser(self, row: Row) -> Adviser:
        alike = [x.fields for x in self.sample if x.fields.keys() == row.fields.keys()]
        return Adviser(self.interpreter, alike or [row.fields])

    def has_new_columns(self, item: Item) -> bool:
        return isinstance(item, Row) and any(not is_blank(item.fields[x]) for x in item.fields.keys() - self.judged)


def interpreters_for(settings: DataSettings, encoder: Encoder) -> list[Interpreter]:
    """One for each part."""
    usual = Interpreter(
        settings.columns,
        settings.system,
        settings.alpaca_preamble,
        template_is_alpaca=writes_alpaca(encoder.tokenizer),
        keeps_blanks=settings.blank_answers == "train",
        trains_all_turns=settings.train_on == "all",
        vocabulary=len(encoder.tokenizer),
        feedback=settings.feedback[0],
        why_no_images=encoder.why_no_images,
    )
    return [replace(usual, columns=part.columns) if part.columns else usual for part in settings.parts]


class EntryStream:
    """One pass over the data. A bad row raises InputError, unless `skip_bad_rows` is set."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: DataSettings) -> None:
        self._sources, self._settings = sources, settings
        self._interpreters = interpreters_for(settings, encoder)
        # The index of the part that is being read.
        self._part = 0
        self.shapes: Counter[str] = Counter()
        self.unused: set[str] = set()
        self.remarks: list[str] = []
        # The columns that `classify` chose for the first file that needed it.
        self.class_columns: Mapping[str, str] | None = None
        # The message for the first row without the named columns. It is raised if no row at all has them.
        self._missing_columns = ""
        self._mapped_files: set[str] = set()
        # Files whose rows lack the named columns, each with the message for its first row.
        self._unmapped_files: dict[str, str] = {}
        # The columns that `columns` ignores and that no row has had yet, which may be misspelled.
        self._unseen_ignored = {key: name for x in self._interpreters for key, name in x.named.ignored.items()}
        self._unseen_images = {
            normalised(x.partition(".")[0]): x for each in self._interpreters for x in each.named.images
        }
        self._labels_seen: set[bool | None] = set()
        # Whether any row has an image, and the digest of each local file that has been read as one.
        self.has_images = False
        self.image_files: dict[str, str] = {}

    @property
    def _interpreter(self) -> Interpreter:
        return self._interpreters[self._part]

    def items(self) -> Iterator[Item]:
        """The rows as the readers give them, before they are interpreted."""
        return (item for _, item in self._numbered())

    def _numbered(self) -> Iterator[tuple[tuple[int, int], Item]]:
        """The items up to `max_rows`, each with the indices of its part and its file."""

        def options(part: int) -> ReadOptions:
            return ReadOptions(self.remarks.append, self._interpreters[part].known_columns, self._settings.encoding)

        return itertools.islice(read_parts(self._sources, self._settings.parts, options), self._settings.max_rows)

    def __iter__(self) -> Iterator[Entry | BadRow]:
        for (part, number), numbered in itertools.groupby(self._numbered(), key=lambda pair: pair[0]):
            self._part, finder = part, ImageFinder(self._sources[number], self._settings.fetch_images, self.image_files)
            items, file = (item for _, item in numbered), _File(self._interpreter, finder)
            for first in items:
                # Files that were joined bring new columns part of the way through.
                ahead = sample_from(first, items) if file.has_new_columns(first) else None
                if ahead:
                    self._fit(file, [item for item in ahead if isinstance(item, Row)])
                for item in ahead or [first]:
                    if isinstance(row := self._entry(item, file), BadRow):
                        self.refuse_unless_skipping(row)
                    else:
                        row.part = part
                        self._give_finder(row, finder)
                    yield row
        if self._settings.needs_columns and self._missing_columns and MAPPED not in self.shapes:
            raise InputError(self._missing_columns)
        if self._settings.needs_columns and self._unseen_ignored:
            raise InputError(
                f"columns ignores {quoted(self._unseen_ignored.values())}, which no row has. Check the name."
            )
        if self._settings.needs_columns and self._unseen_images:
            raise InputError(
                f"columns has images in {quoted(self._unseen_images.values())}, which no row has. Check the name."
            )

    def _give_finder(self, row: Entry, finder: ImageFinder) -> None:
        for side in filter(None, (row, row.rejected)):
            if isinstance(side.item, Conversation) and side.item.images:
                side.item, self.has_images = replace(side.item, find_image=finder), True

    def refuse_unless_skipping(self, row: BadRow) -> None:
        if not (self._settings.skip_bad_rows or isinstance(row, DroppedRow)):
            raise InputError(f"{row.origin}: {sentence(row.reason)} To leave out such rows, pass --skip-bad-rows.")

    def _fit(self, file: _File, sample: list[Row]) -> None:
        """Learns the file's conventions from the sample, and refuses the file if an unused column may matter."""
        rows = [row.fields for row in sample]
        file.sample, file.tasks = sample, None
        check_image_columns(file.interpreter, file.images, sample, self._settings.skip_bad_rows)
        file.interpreter, meanings = file.interpreter.fit(rows)
        filled = Counter(name for row in rows for name, value in row.items() if not is_blank(value))
        file.judged.update(name for name, count in filled.items() if count >= MIN_SHARE * len(rows))
        if self._settings.prompts == "always":
            # The other columns are for the rewards.
            return
        meanings = list(filter(has_answer, meanings)) if self._settings.prompts == "unanswered" else meanings
        is_text = any(meaning.shape == "text" for meaning in meanings)
        found = suspects(meanings)
        if is_text and (roles := next(filter(has_roles, found), None)):
            raise InputError(f"{sample[0].origin}: {lone_message(roles.name, roles.values[0])}.")
        if self._settings.classify and (is_text or not meanings) and (columns := file.adviser(sample[0]).as_classes()):
            self.remarks.append(f"classify reads the rows as {flag_for(columns)} does.")
            file.interpreter, _ = replace(file.interpreter, columns=columns).fit(rows)
            file.shape, self.class_columns = "text/label", self.class_columns or columns
        elif found:
            _refuse_leftovers(file, [column.name for column in found], found[0].meanings[0])
        elif self._settings.classify and is_text:
            raise InputError(
                f"{sample[0].origin}: classify finds no one label beside the text. Name it with --columns."
            )

    def _entry(self, item: Item, file: _File) -> Entry | BadRow:
        if isinstance(item, BadRow):
            return item
        maps_columns = bool(self._interpreter.named.names)
        feedback = self._settings.feedback[0]
        if isinstance(item, Passage):
            if self._settings.prompts == "always":
                raise InputError(f"{item.origin}: this is plain text, and has no prompts. Give a table, or JSON Lines.")
            if feedback != "none":
                raise InputError(f"{item.origin}: {_LACKS[feedback]}.")
            self.shapes["text"] += 1
            if maps_columns and not self._missing_columns:
                self._missing_columns = f"{item.origin}: {_NO_COLUMNS_IN_TEXT}"
            return Entry(item.origin, PlainText(item.text, is_document=True, ends=item.is_last))
        for unseen in (self._unseen_ignored, self._unseen_images):
            for name in item.fields if unseen else ():
                unseen.pop(normalised(str(name)), None)
        try:
            if self._settings.prompts != "never" and (prompt := self._as_prompt(item, file)):
                return prompt
            meaning = file.interpreter.interpret(item.fields)
            self._check_feedback(meaning)
        except RowError as error:
            return self._bad_row(item, error, file)
        if maps_columns and (lack := self._why_unmapped(item, meaning)):
            return BadRow(item.origin, lack)
        self.shapes[file.shape if file.shape and not maps_columns else meaning.shape] += 1
        if len(self.unused) < _MAX_COLUMNS_NAMED and (meaning.others or meaning.unused_keys):
            classes = file.interpreter.conventions.classes
            marks = {name for name, value in meaning.marks.items() if is_mark(name, value) and name not in classes}
            self.unused |= meaning.unused_keys | {name for name in meaning.others if normalised(name) not in marks}
        if meaning.dropped:
            return DroppedRow(item.origin, meaning.dropped)
        if meaning.rejected is not None:
            rejected = Entry(item.origin, meaning.rejected, is_preferred=False)
            return Entry(item.origin, meaning.item, is_preferred=True, rejected=rejected)
        return Entry(item.origin, meaning.item, is_preferred=meaning.label if feedback == "labels" else None)

    def _as_prompt(self, row: Row, file: _File) -> Entry | BadRow | None:
        """The row as a prompt for the model to complete, or None if it trains on its own answer."""
        is_always = self._settings.prompts == "always"
        try:
            taught = meaning if has_answer(meaning := file.interpreter.interpret(row.fields)) else None
        except RowError as error:
            if not (is_always or isinstance(error, MisfitError)):
                raise
            taught = None
        if taught and not is_always:
            return None
        if self._settings.needs_columns and self._interpreter.named.missing(normalise_keys(row.fields)):
            raise ShapeError(self._interpreter.lack_of_column(row.fields))
        if file.tasks is None:
            sample = [x.fields for x in file.sample] or [row.fields]
            file.tasks = TaskReader(file.interpreter, sample, self._settings.tools, self.remarks.append)
            if not is_always:
                answered = {id(x.row) for x in file.interpreter.meanings(sample) if has_answer(x)}
                self._check_left_out(row, *file.tasks.left_out([x for x in sample if id(x) not in answered]))
        if isinstance(found := file.tasks.read(row.fields, taught), str):
            return DroppedRow(row.origin, found)
        chat, task = found
        if not (is_always or task["answer"] is None):
            self._check_left_out(row, *file.tasks.left_out([row.fields]))
        self.shapes[PROMPTS] += 1
        return Entry(row.origin, chat, task=task, taught=taught.answer if taught else "")

    def _check_left_out(self, row: Row, unused: set[str], needed: list[str]) -> None:
        """No reward reads the other columns of prompts to distil on, so those are lost unless they are named."""
        self.unused.update(sorted(unused)[:_MAX_COLUMNS_NAMED])
        if needed:
            response, context = (flag_for({use: needed[0]}) for use in ("response", "context"))
            raise InputError(
                f"{row.origin}: the rows are read as prompts with no answer, which leaves out {quoted(needed)}. Pass "
                f"{response} to train on that answer, {context} to add it to the prompt, or "
                f"{flag_for({'ignore': ','.join(needed)})} to do without."
            )

    def _check_feedback(self, meaning: Meaning) -> None:
        """Raises OtherFeedbackError if the rows so far call for that, and ShapeError if this one lacks its feedback."""
        feedback, *others = self._settings.feedback
        self._labels_seen.add(meaning.label)
        if "pairs" in others and meaning.is_pair:
            raise OtherFeedbackError("pairs")
        if "labels" in others and self._labels_seen >= {True, False}:
            raise OtherFeedbackError("labels")
        lacks = {"pairs": meaning.rejected is None, "labels": meaning.label is None and not meaning.dropped}
        if lacks.get(feedback):
            raise ShapeError(_LACKS[feedback] + (", and kto on labels" if meaning.label is not None else ""))

    def _bad_row(self, row: Row, error: RowError, file: _File) -> BadRow:
        reason = str(error)
        if isinstance(error, MisfitError) and not file.is_advised:
            adviser, file.is_advised = file.adviser(row), True
            reason = f"{reason}. {adviser.on_pairs() if error.has_pairs else adviser.on_unknown_shape()}"
        if isinstance(error, ShapeError) and not (self.shapes or self._settings.skip_bad_rows):
            raise InputError(f"{row.origin}: {sentence(reason)}") from error
        return BadRow(row.origin, reason)

    def _why_unmapped(self, row: Row, meaning: Meaning) -> str:
        """Why a row that lacks the columns named in `columns` is bad, or "" if it is not.

        A whole file may do without the recipe's columns, and so may a chat. Any other row would train the wrong column.
        """
        place = row.origin.place
        if self._settings.parts[self._part].columns:
            return "" if meaning.shape == MAPPED else self._interpreter.lack_of_column(row.fields)
        if meaning.shape == MAPPED:
            self._mapped_files.add(place)
            if place in self._unmapped_files:
                raise InputError(self._unmapped_files[place])
            return ""
        if self._missing_columns and (meaning.is_chat or place in self._unmapped_files):
            return ""
        lack = self._interpreter.lack_of_column(row.fields)
        self._missing_columns = self._missing_columns or f"{row.origin}: {sentence(lack)}"
        if not meaning.is_chat:
            if place in self._mapped_files:
                return lack
            self._unmapped_files.setdefault(place, f"{row.origin}: {sentence(lack)}")
        return ""


def sample_from(first: Item, items: Iterator[Item]) -> list[Item]:
    sample, characters = [], 0
    for item in itertools.chain([first], items):
        sample.append(item)
        if isinstance(item, Row):
            characters += max(len(str(without_embedded(item.fields))), len(str(item.fields)) // _EMBEDDED_DISCOUNT)
        if len(sample) == _SAMPLE_ROWS or characters > _SAMPLE_CHARACTERS:
            break
    return sample


def _refuse_leftovers(file: _File, names: list[str], meaning: Meaning) -> None:
    """Refuses a file for these unused columns. `meaning` belongs to a row that has the first of them."""
    row = next(row for row in file.sample if row.fields is meaning.row)
    if isinstance(meaning.item, PlainText):
        text = next(str(name) for name in row.fields if normalised(str(name)) == "text")
        cause = f"'{text}' stands beside {quoted(names)}, which plain text would not learn"
        raise InputError(f"{row.origin}: {cause}. {file.adviser(row).on_unknown_shape(text)}.")
    cause = f"what the rows teach may depend on {quoted(names)}, which would be left out"
    raise InputError(f"{row.origin}: {cause}. {file.adviser(row).on_leftovers(names)}.")


def sentence(reason: str) -> str:
    return reason if reason.endswith("?") else f"{reason}."
