"""Training from a model that comes with an adapter."""

from pathlib import Path

from anytune.errors import InputError
from anytune.models.loading.folders import ADAPTER_CONFIG_FILE, holds_model
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import read_adapter
from anytune.runs.opening import open_adapter


def with_adapter_of_model(recipe: Recipe) -> Recipe:
    """The recipe, with the adapter that transformers loads with its `model` as init_adapter, on that adapter's base."""
    if (name := recipe.model) is None:
        return recipe
    if (path := Path(name).expanduser()).exists() and not (holds_model(path) and (path / ADAPTER_CONFIG_FILE).exists()):
        return recipe
    if (opened := open_adapter(name, recipe.revision)).adapter is None:
        return recipe
    if recipe.method == "full":
        raise InputError(
            f"Model '{name}' comes with an adapter, from which method 'full' cannot start. Merge the two with "
            "'anytune export --to merged', and give the result as the model."
        )
    if recipe.init_adapter is not None:
        start = Path(recipe.init_adapter).expanduser().resolve()
        # As an adapter's base, a model is its bare weights, to transformers too.
        if start == opened.folder.resolve() or read_adapter(start).base_model in (name, str(path.resolve())):
            return recipe
        raise InputError(
            f"Model '{name}' comes with an adapter, and init_adapter '{recipe.init_adapter}' is another. Leave out "
            "init_adapter to train the model's, or give a copy of the model without its adapter's files."
        )
    if opened.adapter.base_model is None:
        raise InputError(
            f"'{name}' holds an adapter that does not name its base. "
            f"Pass '{opened.folder}' as --init-adapter, and the base as --model."
        )
    base = {"model": opened.adapter.base_model, "revision": opened.adapter.revision}
    return recipe.model_copy(update={**base, "init_adapter": str(opened.folder)})
