"""Fast LoRA and QLoRA fine-tuning of language models, on any hardware.

The names in `__all__`, and in `anytune.ops`, are the public library. Every other submodule is private.
"""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from anytune.errors import AnytuneError, InputError, TrainingError
from anytune.inference.completion import Completion
from anytune.inference.sampling import MAX_NEW_TOKENS, sampling_for
from anytune.runs.result import OnStep, Run
from anytune.version import __version__

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from anytune.recipe.schema import Recipe

__all__ = [
    "AnytuneError",
    "Completion",
    "InputError",
    "Run",
    "TrainingError",
    "__version__",
    "add_lora",
    "evaluate",
    "export",
    "generate",
    "load",
    "load_adapter",
    "logprobs",
    "predict",
    "save_adapter",
    "speed_up",
    "train",
]

_Model = TypeVar("_Model", bound="torch.nn.Module")
_Path = str | os.PathLike[str]
_Precision = Literal["auto", "bf16", "fp16", "fp32", "int16"]
_Quantize = Literal["none", "nf4", "int8"]

# Importing torch takes seconds, which `import anytune` and a mistyped key should not wait for. So each function
# imports what it needs.


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("anytune.ops")
    raise AttributeError(f"module 'anytune' has no attribute {name!r}")


def train(
    recipe: _Path | None = None,
    *edits: str,
    continue_from: _Path | None = None,
    on_step: OnStep | None = None,
    **keys: Any,
) -> Run:
    """Fine-tune a model, as `anytune train` does.

    `recipe` is a built-in recipe's name or a YAML file, and `keys` are recipe keys that override it. `edits` such
    as "model.lora_rank=16" change a torchtune or Axolotl file. `data` and `eval_data` may also be lists of rows,
    data sets or data frames. Raises `InputError` for a mistake in the input, and `TrainingError` if training fails.

    `continue_from` is a finished run to take further, with its data and settings. `on_step` gets each line of metrics,
    and stops the run by returning True.

    Under torchrun or srun, every process calls it, and gets the same result. Only rank 0 calls its `on_step`.
    """
    from anytune.distributed.environment import find_launch
    from anytune.hardware.host import collector_paused
    from anytune.runs.saved_recipe import recipe_for, recipe_to_continue

    if not (on_step is None or callable(on_step)):
        raise InputError("on_step should be a function that takes a step's metrics.")
    if continue_from is not None and recipe is not None:
        raise InputError("A run to continue from brings its own recipe. Leave out the other, and change keys by flags.")

    def read_recipe() -> "Recipe":
        return (
            recipe_for(recipe, keys, edits) if continue_from is None else recipe_to_continue(Path(continue_from), keys)
        )

    if launch := find_launch():
        with collector_paused():
            from anytune.training.train import train_launched

        named = [str(x) for x in (recipe, *edits, continue_from) if x is not None]
        if "out" in keys:
            named.append(f"out={keys['out']}")
        return train_launched(launch, f"'{' '.join(named)}'", read_recipe, on_step)
    checked = read_recipe()
    with collector_paused():
        from anytune.training.train import train as run_job

    return run_job(checked, on_step)


def export(
    run: _Path,
    *,
    to: Literal["merged", "peft", "gguf", "gguf-adapter"],
    out: _Path,
    quant: str | None = None,
    base: _Path | None = None,
    push: str | None = None,
    overwrite: bool = False,
    system: str | None = None,
    revision: str | None = None,
    quantize: _Quantize | None = None,
    precision: _Precision = "auto",
    device: "str | torch.device" = "auto",
    kernels: Literal["auto", "reference"] = "auto",
    trust_remote_code: bool = False,
) -> Path:
    """Write a run or an adapter in a form that other programs load, as `anytune export` does, and return the folder.

    Raises `InputError` for a mistake in the input, and `TrainingError` if writing, verifying or uploading fails.
    """
    from anytune.exports.destination import Destination
    from anytune.exports.options import Options

    loading = {"revision": revision, "quantize": quantize, "trust_remote_code": trust_remote_code, "system": system}
    hardware = {"precision": precision, "device": str(device), "kernels": kernels}
    base = None if base is None else os.fspath(base)
    options = Options(os.fspath(run), to, os.fspath(out), quant, base, push, loading | hardware)
    destination = Destination(options.out, overwrite)
    from anytune.exports import job

    return job.export(options, destination).path


def evaluate(
    run: _Path, *, data: Any, generate: bool = False, max_new_tokens: int | None = None, **keys: Any
) -> dict[str, float]:
    """Measure a run, an adapter or a model as `anytune eval` does, and return the fields of its JSON.

    `data` is anything that `train` takes, and `keys` are the recipe keys that `eval` has flags for.
    """
    from anytune.recipe.inference_keys import checked_keywords

    overrides = checked_keywords("evaluate", {"data": data, **keys}, max_new_tokens)
    from anytune.inference.assessment import Assessment
    from anytune.inference.trained_model import opened
    from anytune.objectives.judge import judge_of

    with opened(os.fspath(run), overrides) as trained:
        return Assessment(trained).figures(generate, max_new_tokens, judge=judge_of(trained, max_new_tokens))


def predict(
    run: _Path,
    *,
    data: Any,
    max_new_tokens: int = MAX_NEW_TOKENS,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    json_schema: _Path | Mapping[str, Any] | None = None,
    **keys: Any,
) -> Any:
    """Answer rows as `anytune predict` does, and return them with a `prediction`, and for a classifier a `confidence`.

    A data frame, a `datasets.Dataset` or an Arrow table gives a copy of its own kind, and other data a list of dicts.
    `keys` are the recipe keys that `predict` has flags for.
    """
    from anytune.recipe.inference_keys import checked_keywords

    sampling = sampling_for(temperature or 0.0, top_p, top_k, seed, as_flags=False)
    overrides = checked_keywords("predict", {"data": data, **keys}, max_new_tokens)
    from anytune.inference.prediction import Asking, predict_rows
    from anytune.inference.schemas import read_schema
    from anytune.inference.trained_model import opened

    schema = read_schema(json_schema) if isinstance(json_schema, str | os.PathLike) else json_schema
    with opened(os.fspath(run), overrides) as trained:
        return predict_rows(trained, Asking(max_new_tokens, sampling, schema), data)


def load(
    model: _Path,
    *,
    revision: str | None = None,
    quantize: _Quantize | None = None,
    rope_scaling: str | Mapping[str, Any] | None = None,
    precision: _Precision = "auto",
    device: "str | torch.device" = "auto",
    kernels: Literal["auto", "reference"] = "auto",
    trust_remote_code: bool = False,
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """Load a frozen transformers model on the fast path, in evaluation mode, and its tokenizer.

    `model` is a Hub id or a folder. A run or an adapter folder gives its base with the adapter on it, quantised
    and scaled as in training unless `quantize` or `rope_scaling` says otherwise. The keywords are the recipe's.
    """
    from anytune.toolkit import loading

    name = os.fspath(model)
    return loading.load(name, revision, quantize, precision, str(device), kernels, trust_remote_code, rope_scaling)


def add_lora(
    model: _Model,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "all-linear",
    *,
    method: Literal["lora", "dora"] = "lora",
    rslora: bool = False,
    init: Literal["default", "loftq"] = "default",
    modules_to_save: str | Sequence[str] | None = None,
    bias: Literal["none", "all", "lora_only"] = "none",
    init_adapter: _Path | None = None,
    seed: int | None = None,
) -> _Model:
    """Freeze a transformers model, give it a trainable fp32 adapter and put it on the fast path, all in place.

    The model's `save_pretrained` then writes the adapter. Without `seed`, the adapter's initial weights follow
    `torch.manual_seed`. The other keywords are the recipe's.
    """
    from anytune.models.adapters.methods import Method
    from anytune.toolkit import adapters

    chosen = Method(method, rank, alpha, targets, rslora, init, modules_to_save, bias)
    adapters.add_lora(model, chosen, dropout, init_adapter, seed)
    return model


def save_adapter(model: "torch.nn.Module", path: _Path) -> None:
    """Write the model's adapter to a folder that `PeftModel.from_pretrained` loads."""
    from anytune.toolkit import saving

    saving.save_adapter(model, path)


def load_adapter(model: _Model, path: _Path) -> _Model:
    """Put the adapter of a run or a PEFT folder on a model, trainable, in place of any that it has."""
    from anytune.toolkit import adapters

    adapters.load_adapter(model, path)
    return model


def speed_up(model: _Model, precision: _Precision | None = None) -> _Model:
    """Put a loaded transformers or PEFT model on the fast path, in place. No parameter or other instance changes.

    The model computes in `precision`. Without one, it computes in autocast's dtype when autocast is on, and
    otherwise in its weights' dtype.
    """
    from anytune.models import speed_up as fast

    fast.speed_up(fast.transformers_model(model), precision)
    return model


def logprobs(
    model: "torch.nn.Module",
    input_ids: "Sequence[Sequence[int] | torch.Tensor]",
    labels: "Sequence[Sequence[int] | torch.Tensor]",
    *,
    adapter: Literal["current", "start", "none"] = "current",
) -> "list[torch.Tensor]":
    """For each row, a differentiable fp32 tensor of the log-probabilities of its labelled tokens, in order.

    `model` comes from `load`, `add_lora` or `speed_up`. Rows have no padding, and `labels` are unshifted, with -100
    for each token to leave out. A prefix that rows share is computed once, and the logits are never all in memory.

    `adapter="start"` uses the adapter as `add_lora` or `load_adapter` put it on, and `"none"` the bare base. Both
    run without dropout or gradients, and so give a reference policy without a second model.
    """
    from anytune.toolkit.logprobs import logprobs as compute

    return compute(model, input_ids, labels, adapter)


def generate(
    model: "torch.nn.Module",
    tokenizer: "PreTrainedTokenizerBase",
    prompts: Sequence[Any],
    *,
    n: int = 1,
    max_new_tokens: int = MAX_NEW_TOKENS,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    json_schema: Mapping[str, Any] | None = None,
) -> list[Completion]:
    """`n` completions of the first prompt, then `n` of the second, and so on, with the adapter as it is now.

    `model` comes from `load`, `add_lora` or `speed_up`. A prompt is a list of messages, which the chat template
    renders, or a text or a list of token ids to continue. A prefix that prompts share is computed once.

    Without a `temperature`, one completion is greedy and several are sampled at 1. Without a `seed`, sampling follows
    `torch.manual_seed`.
    """
    sampling = sampling_for(float(n != 1) if temperature is None else temperature, top_p, top_k, seed, as_flags=False)
    from anytune.toolkit import generation

    return generation.generate(model, tokenizer, prompts, n, max_new_tokens, sampling, stop, json_schema)
