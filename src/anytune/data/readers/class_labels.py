"""Columns of `datasets`' ClassLabel type, which store each name as its number."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from anytune.data.readers.rows import BadRow, Item, Row, UnreadableRowError, listed

# For each field, its class names, or those of the fields inside it. Lists around either make no difference.
Classes: TypeAlias = Mapping[str, "tuple[str, ...] | Classes"]

_UNLABELLED = -1


def classes_in_schema(schema: Any) -> Classes:
    """The class names that `datasets` wrote into an Arrow schema's metadata."""
    try:
        return classes_in_features(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def classes_in_features(features: Any) -> Classes:
    """The class names in features as `Features.to_dict` gives them."""
    if not isinstance(features, dict):
        return {}
    return {name: found for name, feature in features.items() if (found := _of_feature(feature))}


def _of_feature(feature: Any) -> "tuple[str, ...] | Classes":
    if isinstance(feature, list):
        return _of_feature(feature[0]) if feature else {}
    if not isinstance(feature, dict) or not isinstance(feature.get("_type"), str):
        return classes_in_features(feature)
    if feature["_type"] == "ClassLabel":
        return tuple(map(str, feature.get("names") or ()))
    return _of_feature(feature.get("feature"))


def classes_in_card(fields: Any) -> Classes:
    """The class names in the `features` of a data set's card."""
    named = [field for field in fields if isinstance(field, dict)] if isinstance(fields, list) else []
    return {str(field.get("name")): found for field in named if (found := _of_card_type(field))}


def _of_card_type(kind: Any) -> "tuple[str, ...] | Classes":
    if not isinstance(kind, dict):
        return classes_in_card(kind)
    if isinstance(kind.get("class_label"), dict):
        names = kind["class_label"].get("names")
        if isinstance(names, dict):
            by_number = {str(number): name for number, name in names.items()}
            names = [by_number.get(str(number), number) for number in range(len(names))]
        return tuple(map(str, names)) if isinstance(names, list) else ()
    inner = next((kind[key] for key in ("dtype", "list", "large_list", "sequence", "struct") if key in kind), None)
    return _of_card_type(inner)


def with_class_names(item: Item, classes: Classes, *, numbers_are_text: bool = False) -> Item:
    """`numbers_are_text` is for the cells of a CSV file or a sheet."""
    if not classes or not isinstance(item, Row):
        return item
    try:
        return Row(item.origin, _named(item.fields, classes, "", numbers_are_text))
    except UnreadableRowError as error:
        return BadRow(item.origin, str(error))


def _named(value: Any, classes: "tuple[str, ...] | Classes", column: str, numbers_are_text: bool) -> Any:
    if isinstance(value, list):
        return [_named(member, classes, column, numbers_are_text) for member in value]
    if not isinstance(classes, tuple):
        if not isinstance(value, Mapping):
            return value
        return {
            name: _named(member, classes[name], name, numbers_are_text) if name in classes else member
            for name, member in value.items()
        }
    if numbers_are_text and isinstance(value, str) and len(value) < 10 and value.removeprefix("-").isdecimal():
        # A cell may also spell the name itself, and a name may be a number.
        value = value if value in classes and int(value) >= len(classes) else int(value)
    if isinstance(value, float) and value.is_integer():
        # A data frame writes a column of numbers that has a gap as floats.
        value = int(value)
    if type(value) is not int:
        return value
    if not _UNLABELLED <= value < len(classes):
        raise UnreadableRowError(
            f"{listed([column])} is class {value}, but only classes 0 to {len(classes) - 1} have names: "
            f"{listed(classes)}. Mend the row, or the data set's features"
        )
    return None if value == _UNLABELLED else classes[value]
