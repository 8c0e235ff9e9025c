"""Counts the evaluated rows that were among a run's training rows."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.data.dataset import build_dataset, hold_out
from anytune.data.encoder import Encoder
from anytune.data.readers.hub import hub_id
from anytune.data.readers.paths import is_pipe
from anytune.data.readers.rows import Origin
from anytune.data.store import StoredExamples
from anytune.errors import InputError
from anytune.models.source import ModelSource
from anytune.notices import count, notify
from anytune.recipe.schema import Recipe
from anytune.runs.record import RECIPE_FILE
from anytune.runs.saved_recipe import recipe_for
from anytune.runs.trained_rows import read_digests
from anytune.training.inputs import Input


def training_digests(
    run: Path, record: Mapping[str, Any], source: ModelSource, encoder: Encoder, evaluated: Recipe
) -> NDArray[np.uint64] | None:
    """The digests of a run's training rows; None if they cannot be had. `encoder` renders as the run's did.

    A run that has no file of them has its data read again: where that was, or else as the `evaluated` data.
    """
    if (digests := read_digests(run)) is not None or not (run / RECIPE_FILE).is_file():
        return digests
    recipe = recipe_for(run / RECIPE_FILE, {})
    for data in (recipe.data, evaluated.data):
        # A pipe gives its rows once, and a Hub data set's training split may take long to download.
        if not all(isinstance(entry, str) and hub_id(entry) is None and not is_pipe(entry) for entry in data or [None]):
            continue
        try:
            given = Input.of(recipe.model_copy(update={"data": data}), source)
            rows = build_dataset(given.sources, encoder, given.settings).examples
            rows = rows if recipe.eval_split is None else hold_out(rows, recipe.eval_split)[0]
        except InputError:
            continue
        if rows.fingerprint() == record.get("data", {}).get("fingerprint"):
            return rows.column("row_digest")
    return None


def as_trained(given: Input, recipe: Recipe) -> Input:
    """The same rows, to be encoded as the run with this recipe encoded its own. A digest is of a row's tokens."""
    keys = ("system", "train_on", "max_length", "long_text", "alpaca_preamble")
    return replace(given, settings=replace(given.settings, **{key: getattr(recipe, key) for key in keys}))


def count_trained_on(
    name: str, evaluated: StoredExamples, encoded_as_trained: StoredExamples, digests: NDArray[np.uint64]
) -> dict[str, int]:
    """The fields of eval's result."""
    rows = _origins(evaluated)
    seen = rows & _origins(encoded_as_trained.where(np.isin(encoded_as_trained.column("row_digest"), digests)))
    if seen:
        notify(
            f"'{name}' was trained on {len(seen):,} of these {count(len(rows), 'row')}, so its figures are "
            "not those of held-out rows."
        )
    return {"rows": len(rows), "rows_trained_on": len(seen)}


def _origins(examples: StoredExamples) -> set[Origin]:
    return set(map(examples.store.origin, examples.records))
