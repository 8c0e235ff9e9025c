"""Checks the image files that a table's columns name, and keeps those names valid when rows are saved elsewhere."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anytune.data.conversations import RowError
from anytune.data.media import IMAGE_FILE
from anytune.data.readers.images import ImageFinder, is_embedded, shown
from anytune.data.readers.rows import Item, Row, normalised
from anytune.data.shapes.advice import flag_for
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.images import may_name_images, names_in, without_column
from anytune.data.shapes.interpreter import WITHOUT_MEDIA, Interpreter
from anytune.data.shapes.names import RESPONSES
from anytune.data.shapes.turns import is_messages
from anytune.data.shapes.values import normalise_keys, texts_in
from anytune.errors import InputError
from anytune.images.files import ImageError


def check_image_columns(interpreter: Interpreter, finder: ImageFinder, sample: Sequence[Row], skips: bool) -> None:
    """Refuses a file whose sample leaves in doubt which columns the model should be shown. `skips` is skip_bad_rows."""
    if "text" in interpreter.named.parts:
        return
    sample = [row for row in sample if _is_searched(row, interpreter.named)]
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


def _is_searched(row: Row, named: Columns) -> bool:
    """Whether a row's images are left for anytune to find. A bad row is reported when it is read."""
    with suppress(RowError):
        return not named.named_images(normalise_keys(row.fields))
    return False


def _refuse_unshown(interpreter: Interpreter, finder: ImageFinder, row: Row, judged: set[str]) -> None:
    """Refuses a row for an image that is at hand and would be left out. Each column is `judged` by its first."""
    named, columns = interpreter.named, interpreter.images_of(row.fields)
    fields = named.without_ignored(normalise_keys(row.fields))
    # A file's name is text to an answer, and to a part that the recipe fills from it.
    texts = {*RESPONSES, "chosen", "rejected", *map(normalised, named.names)}
    for column, name in _image_files("", {key: x for key, x in fields.items() if key not in columns}, texts):
        if column in judged or not finder.exists(name):
            continue
        judged.add(column)
        with suppress(ImageError):
            if finder(name) not in (finder(x) for own in columns.values() for x in own):
                key = column.partition(".")[0]
                raise InputError(
                    f"{row.origin}: '{column}' names {shown(name)}, which the model would not see. Pass "
                    f"{flag_for({'image': ','.join([*columns, column])})} to show it."
                    + ("" if key in named.used(fields) else f" {without_column(key)}.")
                )


def _image_files(column: str, value: Any, texts: Collection[str]) -> Iterator[tuple[str, str]]:
    """The first image file that each column or nested field, such as `meta.scan`, names. `texts` are passed over."""
    has_text_part = isinstance(value, list) and any(isinstance(x, Mapping) and "text" in x for x in value)
    if normalised(column) in texts or is_messages(value) or has_text_part:
        return
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _image_files(f"{column}.{key}" if column else str(key), inner, texts)
    elif name := next(filter(IMAGE_FILE.search, texts_in(value)), "").strip():
        yield column, name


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
