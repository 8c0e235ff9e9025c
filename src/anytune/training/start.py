"""What training starts from: a base, a new or a stored adapter, and a tokenizer. It loads no weights of the base."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.models.adapters.lora import Lora
from anytune.models.loading.source import ModelSource
from anytune.recipe.files import require
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import CONFIG_FILE, StoredAdapter, read_adapter
from anytune.runs.opening import check_base_is_same
from anytune.runs.record import INIT_ADAPTER_FOLDER, is_anytune_output, read_record, run_folder_of
from anytune.runs.trained_recipe import with_adapter_of_model
from anytune.training.identity import Identity
from anytune.training.inheritance import offered_by_start, unset_in
from anytune.training.method import source_of
from anytune.training.setup import starting_adapter


@dataclass(frozen=True)
class Start:
    # With all that the start decides, but for `offered_columns`, which only the rows can accept.
    recipe: Recipe
    source: ModelSource
    # A new adapter has only its shapes.
    lora: Lora
    stored: StoredAdapter | None
    # Where the stored adapter was read, and the run that is being resumed if that was its copy.
    folder: Path | None
    copied_in: Path | None
    # The values that the recipe did not set, and took from the start or from the run that it resumes.
    implied: Mapping[str, Any]
    offered_columns: Mapping[str, str] | None

    def implied_for(self, splits: Splits) -> Mapping[str, Any]:
        """`implied`, with the offered columns if the rows had them."""
        return {**self.implied, "columns": self.offered_columns} if splits.takes_columns else self.implied

    def tokenizer(self) -> Any:
        """A run goes on with the template that it was trained with, and token rows mean what their tokenizer says."""
        recipe, source, tokens = self.recipe, self.source, self.lora.tokens
        # The checkpoint of a full fine-tune is a model, with its run's tokenizer.
        given = recipe.init_adapter or (source.name if source.commit is None else None)
        if self.copied_in is not None or given is None:
            return source.tokenizer(self.copied_in)
        home = run_folder_of(Path(given))
        is_trained = is_anytune_output(home) if recipe.inherit else read_record(home)
        return source.tokenizer(home if is_trained or tokens.trained or tokens.resizes(source.meta_model()) else None)


def find_start(recipe: Recipe, before: Identity | None = None, out: Path | None = None) -> Start:
    """`before` is the run in `out` that is being resumed. What it inherited stands, since its start may be gone."""
    implied = dict(before.implied) if before else {}
    if recipe.inherit and (before is None or (before.init_adapter and not recipe.init_adapter)):
        recipe = with_adapter_of_model(recipe)
    if recipe.method == "full" and recipe.init_adapter is not None:
        raise InputError(
            "method 'full' cannot start from init_adapter. Merge that with 'anytune export --to merged', "
            "and give the result as the model."
        )
    folder, copied_in = Path(recipe.init_adapter).expanduser() if recipe.init_adapter else None, None
    if before and out and before.began_at(recipe.init_adapter) and (out / INIT_ADAPTER_FOLDER / CONFIG_FILE).is_file():
        folder, copied_in = out / INIT_ADAPTER_FOLDER, out
    stored = None if folder is None else read_adapter(folder)
    if before is None and recipe.inherit:
        implied = offered_by_start(recipe, stored)
    columns = unset_in(recipe, implied).get("columns")
    if columns is not None:
        del implied["columns"]
    # A resume's commit is pinned apart, since it belongs to the model as that was named then.
    taken = unset_in(recipe, {key: x for key, x in implied.items() if before is None or key != "revision"})
    recipe = recipe.model_copy(update=taken)
    if recipe.model is None and stored is not None and recipe.inherit:
        raise InputError(f"Adapter '{recipe.init_adapter}' does not name its base. Pass that with --model.")
    require(recipe, "model")
    try:
        source = source_of(recipe, before.pinned(str(recipe.model), recipe.revision) if before else None)
    except InputError as error:
        if "model" not in taken:
            raise
        raise InputError(f"{error} That is the base which init_adapter names. Pass --model.") from error
    if folder and before is None and "model" in taken:
        check_base_is_same(folder, source, False, "Pass --model: the original, or this one to train on it anyway")
    recipe, lora, stored = starting_adapter(recipe, source, stored, is_resumed=before is not None)
    return Start(recipe, source, lora, stored, folder, copied_in, implied, columns)
