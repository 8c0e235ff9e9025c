"""Checks the image files that a table's columns name, and keeps those names valid when rows are saved elsewhere."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anytune.data.conversations import RowError
from anytune.data.readers.images import ImageFinder, is_embedded, shown
from anytune.data.readers.rows import Item, Row, normalised
from anytune.data.shapes.advice import flag_for
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.images import image_files_in, may_name_images, names_in, without_column
from anytune.data.shapes.interpreter import WITHOUT_MEDIA, Interpreter
from anytune.data.shapes.names import KNOWN_COLUMNS
from anytune.data.shapes.values import normalise_keys
from anytune.errors import InputError
from anytune.images.files import ImageError


def check_image_columns(interpreter: Interpreter, finder: ImageFinder, sample: Sequence[Row], skips: bool) -> None:
    """Refuses a file whose sample leaves in doubt which columns the model should be shown. `skips` is skip_bad_rows."""
    if interpreter.named.images or "text" in interpreter.named.parts:
        return
    found = ((row, key, x[0]) for row in sample for key, x in interpreter.images_of(row.fields).items())
    if reason := interpreter.why_no_images:
        # A column such as `file_name` may only say where a text came from, unless that image is at hand.
        for row, _, name in itertools.islice(found, 1):
            if not interpreter.named.names and finder.exists(name):
                raise InputError(f"{row.origin}: it names {shown(name)}, and {reason}. {WITHOUT_MEDIA}.")
        return
    for row, column, name in itertools.islice(found, 0 if skips else 1):
        try:
            finder(name)
        except ImageError as error:
            advice = f"{without_column(column)}. To leave out such rows, pass --skip-bad-rows"
            raise InputError(f"{row.origin}: {error}. {advice}.") from error
    judged = set[str]()
    for row in sample:
        _refuse_unshown(interpreter, finder, row, judged)


def _refuse_unshown(interpreter: Interpreter, finder: ImageFinder, row: Row, judged: set[str]) -> None:
    """Refuses a row for an image that is at hand and would be left out. Each column is `judged` by its first."""
    fields, columns = interpreter.named.without_ignored(normalise_keys(row.fields)), interpreter.images_of(row.fields)
    for key in sorted(fields.keys() - columns.keys() - interpreter.named.used(fields) - judged):
        if (key in KNOWN_COLUMNS and not may_name_images(key)) or not (names := image_files_in(fields[key])):
            continue
        judged.add(key)
        with suppress(ImageError):
            if finder.exists(names[0]) and finder(names[0]) not in (finder(x) for own in columns.values() for x in own):
                raise InputError(
                    f"{row.origin}: '{key}' names {shown(names[0])}, which the model would not see. Pass "
                    f"{flag_for({'image': ','.join([*columns, key])})} to show it. {without_column(key)}."
                )


def with_absolute_paths(items: Iterable[Item], files: Collection[str], named: Columns) -> Iterator[Item]:
    """Rows from Python or a pipe, with the paths of these image files made absolute, so that they can be saved."""
    finder, columns = ImageFinder(), {normalised(name.rpartition(".")[2]) for name in named.images}

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: absolute(normalised(str(name)), x) for name, x in value.items()}
        if isinstance(value, list):
            return [absolute(key, x) for x in value]
        if isinstance(value, str) and (key in columns or may_name_images(key)) and not is_embedded(value):
            with suppress(RowError):
                paths = [str(finder.located(name)) for name in names_in(key, value)]
                if paths and all(path in files for path in paths):
                    return paths if len(paths) > 1 else paths[0]
        return value

    return (replace(x, fields=absolute("", x.fields)) if files and isinstance(x, Row) else x for x in items)
