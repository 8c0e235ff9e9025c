"""Files that describe a data set and hold none of its rows."""

import re
from pathlib import PurePath

from anytune.data.readers.json_values import is_turn
from anytune.data.readers.rows import Row, plain_name

# Programs and conventions fix these names.
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements)(\.\w\w)?(\.md|\.txt|\.rst)?"
    r"|(dataset_infos?|dataset_dict|state|config|dataset-metadata|datapackage|croissant)\.json"
    r"|cache-\w+\.arrow|_success|_(common_)?metadata",
    re.IGNORECASE,
)
# A table that stands alone under such a name may be the data itself.
_SELDOM_DATA = re.compile(
    r"(metadata|manifest|checksums?)\.(jsonl?|csv|tsv)"
    r"|(.*[._-])?(metadata|manifest|meta|schema|stats|statistics)\.json|(info|index)\.json",
    re.IGNORECASE,
)


def is_about_the_data(path: str) -> bool:
    return bool(_NEVER_DATA.fullmatch(PurePath(path).name))


def is_named_as_manifest(path: str) -> bool:
    return is_about_the_data(path) or bool(_SELDOM_DATA.fullmatch(PurePath(path).name))


def has_known_column(row: Row, known: frozenset[str]) -> bool:
    """Whether a row has a column that could be trained on: one of a known name, or one that holds turns."""
    return any(
        plain_name(name) in known or (isinstance(value, list) and any(map(is_turn, value[:1])))
        for name, value in row.fields.items()
    )
