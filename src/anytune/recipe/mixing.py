"""The entries of `data` that have keys of their own, and splits that end in a range of rows, such as train[:10%]."""

import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from anytune.recipe.values import parse_columns
from anytune.recipe.yaml_text import AliasError, compose

_BOUND = r"(-?\d{1,18}%?)?"
_SPLIT = re.compile(rf"([^\[\]]+?)(?:\[ *{_BOUND} *: *{_BOUND} *\])?", re.ASCII)
# The start and the end of a range, as written. Either may be left out.
RowRange = tuple[str | None, str | None]
ALL_ROWS: RowRange = None, None


def split_and_range(split: str) -> tuple[str, RowRange]:
    found = _SPLIT.fullmatch(split)
    if not found or any(x and x.endswith("%") and abs(int(x[:-1])) > 100 for x in found.groups()[1:]):
        raise ValueError("should be a split's name, with any range of rows as in train[:10%] or train[100:200]")
    return found[1], (found[2], found[3])


def checked_split(split: str) -> str:
    split_and_range(split)
    return split


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    path: str = Field(min_length=1)
    weight: float = Field(1, gt=0, le=1000)
    columns: Annotated[dict[str, str], PlainValidator(parse_columns)] | None = None
    split: Annotated[str, AfterValidator(checked_split)] | None = None
    subset: str | None = None
    max_rows: int | None = Field(None, ge=1, le=10**18)


class MixEntry(str):
    """A name of data, with the keys that apply to it alone. As a text it is just the name."""

    own: Mapping[str, Any] = MappingProxyType({})


def keys_of(entry: Any) -> Mapping[str, Any]:
    return entry.own if isinstance(entry, MixEntry) else {}


def renamed(entry: str, name: str) -> str:
    return _with_keys(name, entry.own) if isinstance(entry, MixEntry) else name


def as_written(entry: Any) -> Any:
    """The entry as a recipe file has it."""
    return {"path": str(entry), **entry.own} if isinstance(entry, MixEntry) else entry


def _with_keys(name: str, keys: Mapping[str, Any]) -> MixEntry:
    entry = MixEntry(name)
    entry.own = dict(keys)
    return entry


def parse_entry(value: Any, may_be_row: bool) -> Any:
    """A `MixEntry` for a mapping with a path, which a flag gives as YAML. Anything else comes back as it is."""
    if isinstance(value, str) and re.match(r"\{.*\bpath\b", value, re.DOTALL) and not os.path.lexists(value):
        try:
            root = compose(value.encode("utf-8"))
            value, may_be_row = yaml.SafeLoader("").construct_document(root), False
        except (yaml.YAMLError, AliasError, ValueError, RecursionError):
            raise ValueError("should be a file, or a mapping such as '{path: a.jsonl, weight: 2}'") from None
    if not (isinstance(value, dict) and "path" in value):
        return value
    unknown = [str(key) for key in value if key not in _Keys.model_fields]
    if unknown and may_be_row:
        return value
    if unknown:
        raise ValueError(f"an entry has no key '{unknown[0]}', only {', '.join(_Keys.model_fields)}")
    try:
        path = os.fspath(x) if isinstance(x := value["path"], os.PathLike) else x
        keys = dict(_Keys(**value | {"path": path}))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise ValueError(f"an entry's {problem['loc'][0]} {cause}") from None
    return _with_keys(keys.pop("path"), {key: x for key, x in keys.items() if key in value and x is not None})
