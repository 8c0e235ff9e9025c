"""Counts the evaluated rows that were among a run's training rows."""

from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.data.dataset import build_dataset, hold_out
from anytune.data.readers.hub import hub_id
from anytune.data.readers.rows import Origin
from anytune.data.readers.sources import is_pipe
from anytune.data.splits import Input, encoder_for
from anytune.data.store import StoredExamples
from anytune.errors import InputError
from anytune.models.loading.source import ModelSource
from anytune.notices import count, notify
from anytune.recipe import TOKENIZER_KEYS
from anytune.recipe.schema import Recipe
from anytune.runs.folder import UNKNOWN_ROWS, read_digests
from anytune.runs.format_1 import candidate_recipes
from anytune.runs.record import RECIPE_FILE
from anytune.runs.saved_recipe import recipe_for


def training_digests(
    run: Path, record: Mapping[str, Any], source: ModelSource, tokenizer: Callable[[], Any], evaluated: Recipe
) -> NDArray[np.uint64] | None:
    """The digests of a run's training rows; None if they cannot be had. `tokenizer` loads the run's.

    A run that has no file of them has its data read again: where that was, or else as the `evaluated` data.
    """
    if (digests := read_digests(run)) is not None or not (run / RECIPE_FILE).is_file():
        return digests
    recipe = recipe_for(run / RECIPE_FILE, {})
    started = (text := record.get("identity", {}).get("started")) and datetime.fromisoformat(text)
    # The tokenizer has the template as it was trained.
    encoder = encoder_for(recipe.model_copy(update=dict.fromkeys(TOKENIZER_KEYS)), tokenizer(), started)
    recipe = recipe.model_copy(update={"eval_data": None})
    for candidate in (recipe, *candidate_recipes(recipe), recipe.model_copy(update={"data": evaluated.data})):
        data = candidate.data
        # A pipe gives its rows once, and a Hub data set's training split may take long to download.
        if not all(isinstance(entry, str) and hub_id(entry) is None and not is_pipe(entry) for entry in data or [None]):
            continue
        try:
            given = Input.of(candidate, source)
            rows = build_dataset(given.sources, encoder, given.settings).examples
            rows = rows if recipe.eval_split is None else hold_out(rows, recipe.eval_split)[0]
        except InputError:
            continue
        if rows.fingerprint() == record.get("data", {}).get("fingerprint"):
            own = rows.column("content_digest")
            return np.concatenate([own, UNKNOWN_ROWS]) if recipe.init_adapter else own
    return None


def count_trained_on(name: str, evaluated: StoredExamples, digests: NDArray[np.uint64] | None) -> dict[str, int]:
    """The fields of eval's result. They are left out where a count of 0 would only mean that nothing is known."""
    digests = UNKNOWN_ROWS if digests is None else digests
    rows, seen = _origins(evaluated), _origins(evaluated.where(np.isin(evaluated.column("content_digest"), digests)))
    if seen:
        notify(
            f"'{name}' was trained on {len(seen):,} of these {count(len(rows), 'row')}, so its figures are "
            "not those of held-out rows."
        )
    if len(seen) < len(rows) and np.isin(UNKNOWN_ROWS, digests).any():
        notify(f"training rows of '{name}', or of its start, are not at hand, so any among these are not counted.")
        if not seen:
            return {}
    return {"rows": len(rows), "rows_trained_on": len(seen)}


def _origins(examples: StoredExamples) -> set[Origin]:
    return set(map(examples.store.origin, examples.records))
