"""Which of a recipe's keys go with which method."""

import dataclasses

from anytune.errors import InputError
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.methods import Method, check_loftq
from anytune.models.loading.config import with_rope_scaling
from anytune.models.loading.source import ModelSource, find_model
from anytune.models.loading.storage import weights_to_store
from anytune.notices import notify
from anytune.recipe.schema import Recipe

_KEYS = tuple(field.name for field in dataclasses.fields(Method))


def method_of(recipe: Recipe) -> Method:
    return Method(**{key: getattr(recipe, key) for key in _KEYS})


def source_of(recipe: Recipe, revision: str | None = None) -> ModelSource:
    """The recipe's model, with its RoPE as the recipe scales it. `revision` stands in for the recipe's."""
    assert recipe.model is not None
    source = find_model(recipe.model, revision or recipe.revision, recipe.trust_remote_code)
    return with_rope_scaling(source, recipe.rope_scaling or None)


def checked_method(recipe: Recipe, source: ModelSource) -> Recipe:
    """The recipe, less what its method or its model has no use for."""
    if recipe.method == "full":
        return _for_full(recipe, source)
    recipe = recipe.model_copy(update={"quantize": source.quantize_for(recipe.quantize)})
    if recipe.init == "loftq" and recipe.init_adapter is None:
        check_loftq(source, is_quantized=recipe.quantize != "none")
    return recipe


def refuse_quantized_masters(recipe: Recipe, source: ModelSource, lora: Lora) -> None:
    is_quantized = source.quantization or recipe.quantize != "none"
    if is_quantized and (both := lora.whole.values.keys() & weights_to_store(source.meta_model()).keys()):
        raise InputError(f"modules_to_save takes in '{min(both)}', which is quantised. Leave out one or the other.")


def _for_full(recipe: Recipe, source: ModelSource) -> Recipe:
    if source.quantization or recipe.quantize != "none":
        cause, fix = (f"quantize is '{recipe.quantize}'", "Leave out quantize")
        if source.quantization:
            cause, fix = f"'{source.name}' is stored in {source.quantization.upper()}", "Give the unquantised model"
        raise InputError(f"method 'full' trains the base's own weights, but {cause}. {fix}, or use method 'lora'.")
    defaults = {key: Recipe.model_fields[key].default for key in (*_KEYS, "dropout") if key != "method"}
    if unused := [key for key, default in defaults.items() if getattr(recipe, key) != default]:
        notify(f"method 'full' has no adapter, so it does not use the recipe's {', '.join(unused)}.")
    return recipe.model_copy(update=defaults)
