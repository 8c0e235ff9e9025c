"""Streams rows from their sources as what they mean, and refuses a file that would teach something else."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from anytune.data.chat.choice import writes_alpaca
from anytune.data.conversations import PlainText, RowError, ShapeError
from anytune.data.encoder import Encoder, Entry
from anytune.data.readers.rows import BadRow, Item, Passage, Reading, Row, Source, listed, plain_name
from anytune.data.shapes.advice import Adviser, flag_for
from anytune.data.shapes.assembly import Meaning
from anytune.data.shapes.interpreter import MAPPED, Interpreter
from anytune.data.shapes.leftovers import LEAST_SHARE, has_roles, suspects
from anytune.data.shapes.masks import is_mark
from anytune.data.shapes.names import MisfitError, lone_message
from anytune.data.shapes.values import is_blank
from anytune.errors import InputError

# Without max_length, plain text goes on in a further row after so many tokens.
USUAL_LENGTH = 2048
# Stands for the context of a model that has no limit. The store counts tokens in 32 bits.
_UNLIMITED = 2**31

_NO_COLUMNS_IN_TEXT = "columns is set, but this file is plain text. If it is a table, name it .csv or .tsv."
_MOST_COLUMNS_NAMED = 50
# A file's conventions are found from a sample of its rows, and advice is tried on them.
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 256, 2_000_000


@dataclass(frozen=True)
class Settings:
    max_length: int | None
    system: str | None = None
    train_on: str = "assistant"
    columns: Mapping[str, str] | None = None
    # Off where the columns were named for other data, such as those of a run.
    needs_columns: bool = True
    max_rows: int | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    classify: bool = False
    long_rows: str = "cut"
    long_text: str = "split"
    blank_answers: str = "drop"
    alpaca_preamble: bool = False
    # The model's, if it has a limit.
    context: int | None = None

    @property
    def cut_at(self) -> int:
        """The most tokens that a row keeps."""
        return self.max_length or self.context or _UNLIMITED

    @property
    def text_length(self) -> int:
        """The tokens in each row of a text that goes on in further rows."""
        return self.max_length or min(USUAL_LENGTH, self.cut_at)


@dataclass(frozen=True, slots=True)
class DroppedRow(BadRow):
    """A row that was read, and is marked or found not to be trained."""


@dataclass
class _File:
    interpreter: Interpreter
    sample: list[Row] = field(default_factory=list)
    # The columns that a sample has had often enough to judge them.
    judged: set[str] = field(default_factory=set)
    # Set where `classify` has named the columns.
    shape: str = ""
    is_advised: bool = False

    def adviser(self, row: Row) -> Adviser:
        alike = [x.fields for x in self.sample if x.fields.keys() == row.fields.keys()]
        return Adviser(self.interpreter, alike or [row.fields])

    def has_new_columns(self, item: Item) -> bool:
        return isinstance(item, Row) and any(not is_blank(item.fields[x]) for x in item.fields.keys() - self.judged)


class Entries:
    """One pass over the data. A row that cannot be read raises, unless such rows are to be skipped."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: Settings) -> None:
        self._sources, self._settings = sources, settings
        self._interpreter = Interpreter(
            settings.columns,
            settings.system,
            settings.alpaca_preamble,
            template_is_alpaca=writes_alpaca(encoder.tokenizer),
            keeps_blanks=settings.blank_answers == "train",
            trains_all_turns=settings.train_on == "all",
            vocabulary=len(encoder.tokenizer),
        )
        self.shapes: Counter[str] = Counter()
        self.unused: set[str] = set()
        self.remarks: list[str] = []
        self._lack_of_columns = ""
        self._mapped_files: set[str] = set()
        # Each with what its first row lacks.
        self._unmapped_files: dict[str, str] = {}
        # Those that `columns` ignores, and no row has had.
        self._unseen = dict(self._interpreter.named.ignored)

    def items(self) -> Iterator[Item]:
        """The rows as they are in the files."""
        return (item for _, item in self._numbered())

    def _numbered(self) -> Iterator[tuple[int, Item]]:
        reading = Reading(self.remarks.append, self._interpreter.known_columns, self._settings.encoding)
        items = ((number, item) for number, source in enumerate(self._sources) for item in source.read(reading))
        return itertools.islice(items, self._settings.max_rows)

    def __iter__(self) -> Iterator[Entry | BadRow]:
        for _, numbered in itertools.groupby(self._numbered(), key=lambda pair: pair[0]):
            items, file = (item for _, item in numbered), _File(self._interpreter)
            for first in items:
                # Files that were joined bring new columns part of the way through.
                ahead = _sample_from(first, items) if file.has_new_columns(first) else None
                if ahead:
                    self._fit(file, [item for item in ahead if isinstance(item, Row)])
                for item in ahead or [first]:
                    if isinstance(row := self._entry(item, file), BadRow):
                        self.refuse_unless_skipping(row)
                    yield row
        if self._settings.needs_columns and self._lack_of_columns and MAPPED not in self.shapes:
            raise InputError(self._lack_of_columns)
        if self._settings.needs_columns and self._unseen:
            raise InputError(f"columns ignores {listed(self._unseen.values())}, which no row has. Check the name.")

    def refuse_unless_skipping(self, row: BadRow) -> None:
        if not (self._settings.skip_bad_rows or isinstance(row, DroppedRow)):
            raise InputError(f"{row.origin}: {_sentence(row.reason)} To leave out such rows, pass --skip-bad-rows.")

    def _fit(self, file: _File, sample: list[Row]) -> None:
        """Learns the file's conventions from the sample, and refuses it if an unused column may matter."""
        rows = [row.fields for row in sample]
        file.sample, file.interpreter = sample, file.interpreter.fitted_to(rows)
        filled = Counter(name for row in rows for name, value in row.items() if not is_blank(value))
        file.judged.update(name for name, count in filled.items() if count >= LEAST_SHARE * len(rows))
        meanings = file.interpreter.meanings(rows)
        is_text = any(meaning.shape == "text" for meaning in meanings)
        found = suspects(meanings)
        for column in (column for column in found if is_text and has_roles(column)):
            raise InputError(f"{sample[0].origin}: {lone_message(column.name, column.values[0])}.")
        if self._settings.classify and (is_text or not meanings) and (columns := file.adviser(sample[0]).as_classes()):
            self.remarks.append(f"classify reads the rows as {flag_for(columns)} does.")
            file.interpreter, file.shape = replace(file.interpreter, columns=columns).fitted_to(rows), "text/label"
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
        if isinstance(item, Passage):
            self.shapes["text"] += 1
            if maps_columns and not self._lack_of_columns:
                self._lack_of_columns = f"{item.origin}: {_NO_COLUMNS_IN_TEXT}"
            return Entry(item.origin, PlainText(item.text, is_document=True, ends=item.is_last))
        for name in item.fields if self._unseen else ():
            self._unseen.pop(plain_name(str(name)), None)
        try:
            meaning = file.interpreter.interpret(item.fields)
        except RowError as error:
            return self._bad_row(item, error, file)
        if maps_columns and (lack := self._lack_in_a_mapped_file(item, meaning)):
            return BadRow(item.origin, lack)
        self.shapes[file.shape if file.shape and not maps_columns else meaning.shape] += 1
        if len(self.unused) < _MOST_COLUMNS_NAMED and (meaning.others or meaning.unused_keys):
            marks = {
                name for name, x in meaning.marks.items() if is_mark(name, x)
            } - file.interpreter.conventions.classes
            self.unused |= meaning.unused_keys | {name for name in meaning.others if plain_name(name) not in marks}
        return DroppedRow(item.origin, meaning.dropped) if meaning.dropped else Entry(item.origin, meaning.item)

    def _bad_row(self, row: Row, error: RowError, file: _File) -> BadRow:
        reason = str(error)
        if isinstance(error, MisfitError) and not file.is_advised:
            adviser, file.is_advised = file.adviser(row), True
            reason = f"{reason}. {adviser.on_pairs() if error.has_pairs else adviser.on_unknown_shape()}"
        if isinstance(error, ShapeError) and not (self.shapes or self._settings.skip_bad_rows):
            raise InputError(f"{row.origin}: {_sentence(reason)}") from error
        return BadRow(row.origin, reason)

    def _lack_in_a_mapped_file(self, row: Row, meaning: Meaning) -> str:
        """A file may do without the named columns, and so may a chat. Any other row would train another column."""
        place = row.origin.place
        if meaning.shape == MAPPED:
            self._mapped_files.add(place)
            if place in self._unmapped_files:
                raise InputError(self._unmapped_files[place])
            return ""
        if self._lack_of_columns and (meaning.is_chat or place in self._unmapped_files):
            return ""
        lack = self._interpreter.lack_of_column(row.fields)
        self._lack_of_columns = self._lack_of_columns or f"{row.origin}: {_sentence(lack)}"
        if not meaning.is_chat:
            if place in self._mapped_files:
                return lack
            self._unmapped_files.setdefault(place, f"{row.origin}: {_sentence(lack)}")
        return ""


def _sample_from(first: Item, items: Iterator[Item]) -> list[Item]:
    sample, characters = [], 0
    for item in itertools.chain([first], items):
        sample.append(item)
        characters += len(str(item.fields)) if isinstance(item, Row) else 0
        if len(sample) == _SAMPLE_ROWS or characters > _SAMPLE_CHARACTERS:
            break
    return sample


def _refuse_leftovers(file: _File, names: list[str], meaning: Meaning) -> None:
    """`meaning` is that of a row which has the first of these columns."""
    row = next(row for row in file.sample if row.fields is meaning.row)
    if isinstance(meaning.item, PlainText):
        text = next(str(name) for name in row.fields if plain_name(str(name)) == "text")
        cause = f"'{text}' stands beside {listed(names)}, which plain text would not learn"
        raise InputError(f"{row.origin}: {cause}. {file.adviser(row).on_unknown_shape(text)}.")
    cause = f"what the rows teach may depend on {listed(names)}, which would be left out"
    raise InputError(f"{row.origin}: {cause}. {file.adviser(row).on_leftovers(names)}.")


def _sentence(reason: str) -> str:
    return reason if reason.endswith("?") else f"{reason}."
