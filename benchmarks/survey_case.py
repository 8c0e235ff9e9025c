"""One model type through anytune, from its saved files to a training step, against the model's own code."""

import functools
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import CONFIG_MAPPING
from transformers.pytorch_utils import Conv1D

from anytune.errors import InputError, first_line
from anytune.models.adapters.lora import Lora
from anytune.models.experts import unsupported_experts
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import weights_to_store
from anytune.ops.quantized import nf4_quantize
from anytune.recipe.files import make_recipe
from anytune.runs.adapter_files import write_adapter
from anytune.training import job
from anytune.training.prepare import prepare
from benchmarks.tiny_models import CLASSES, NotBuiltError, save_tiny
from benchmarks.tiny_sizes import BY_TYPE

Verdict = Literal["matches", "refused", "wrong", "not built"]

_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 2e-5, 1e-3
# Uneven, with a shared start, and longer than any window or chunk of the tiny models.
_CHATS = (
    ("Tide?", "High."),
    ("Tide at dawn, then?", "Low, and it turns at six."),
    ("Wind?", "North, and cold all day."),
)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    # The path that ran and how near it came, or else the reason.
    detail: str


def examine(kind: str, folder: Path, quantize: str) -> Finding:
    """Any error of anytune's but a refusal is raised."""
    base, unbuilt = folder / "model", None
    try:
        model_class = type(save_tiny(kind, base))
    except NotBuiltError as error:
        unbuilt = Finding("not built", str(error))
    try:
        if unbuilt:
            # A refusal needs no weights.
            return _refusal_of_config(kind, base) or unbuilt
        checked = job.check(make_recipe(None, _recipe(base, folder) | {"quantize": quantize}))
        ready = prepare(checked)
    except InputError as error:
        return Finding("refused", str(error).replace(str(base), kind))
    torch.manual_seed(1)
    for weights in ready.lora.modules.values():
        # While B is zero, A has no gradient.
        nn.init.normal_(weights.b, std=0.05)
    (adapter := folder / "adapter").mkdir()
    write_adapter(adapter, ready.stepper.network.model, ready.lora)
    rows = list(checked.splits.training)
    result = ready.stepper.step(1, [(row,) for row in rows], lr=0.0)
    if result.loss is None:
        return Finding("wrong", f"the step was skipped: {result.skipped}")
    path = f"{ready.stepper.network.packing} rows" + ", its own experts" * bool(unsupported_experts(checked.meta_model))
    packed = list(weights_to_store(checked.meta_model)) if quantize == "nf4" else []
    load = functools.partial(_loaded, model_class, base, packed)
    return _compared(load, adapter, ready.lora, rows, result.loss, path)


def _refusal_of_config(kind: str, folder: Path) -> Finding | None:
    try:
        config = CONFIG_MAPPING[kind](**BY_TYPE.get(kind, {}))
        config.architectures = [CLASSES[kind]]
        config.save_pretrained(folder)
        find_model(str(folder)).meta_model()
    except Exception as error:  # A default config need not be a valid one.
        if isinstance(error, InputError) and error.__cause__ is None:
            raise
    return None


def _recipe(base: Path, folder: Path) -> dict[str, Any]:
    chats = [[{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in _CHATS]
    (data := folder / "rows.jsonl").write_text("".join(json.dumps({"messages": x}) + "\n" for x in chats), "utf-8")
    keys = {"device": "cpu", "precision": "fp32", "rank": 4, "alpha": 8, "max_grad_norm": 0, "samples": 0}
    return keys | {"model": base, "data": data, "out": folder / "run", "batch_size": len(chats)}


def _loaded(model_class: Any, base: Path, packed: list[str]) -> Any:
    """The `packed` weights stay dense, with the values that NF4 gives them."""
    model = model_class.from_pretrained(base, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)
    for name in packed:
        weight = model.get_parameter(name)
        weight = weight.T if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else weight
        rows = weight.flatten(0, -2).contiguous()
        weight.copy_(nf4_quantize(rows).decode_into(torch.empty_like(rows)).view(weight.shape))
    return model


def _compared(load: Callable[[], Any], adapter: Path, lora: Lora, rows: list[Any], loss: float, path: str) -> Finding:
    ours = {name: x.grad for name, x in lora.trained_tensors().items()}
    # PEFT would pass over a layer whose weight the model reads without calling it, just as anytune might.
    oracle = "merged weights, since some adapters have no gradient"
    if all(x is not None for x in ours.values()):
        try:
            (model, theirs), oracle = _with_peft(load(), adapter, lora), "PEFT"
        except (ValueError, RuntimeError, TypeError, UserWarning) as error:
            oracle = f"merged weights, since PEFT fails: {first_line(error)[:100]}"
    if oracle != "PEFT":
        model, theirs = _with_merged_weights(load(), lora)
    if _sees_ahead(model.train(), rows[0].input_ids):
        return Finding("wrong", "it trains, though its tokens see those that follow them")
    (expected := _mean_loss(model, rows)).backward()
    loss_error, (error, name) = abs(loss / expected.item() - 1), _worst_gradient(ours, theirs)
    figures = f"{path}; loss off by {loss_error:.0e} and gradients by {error:.0e}, against {oracle}"
    if loss_error <= _LOSS_TOLERANCE and error <= _GRADIENT_TOLERANCE:
        return Finding("matches", figures)
    return Finding("wrong", f"{figures}; the worst is {name}")


def _with_peft(model: Any, adapter: Path, lora: Lora) -> tuple[Any, dict[str, Tensor]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        adapted = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    found = {name.replace(".default", ""): x for name, x in model.named_parameters() if x.requires_grad}
    if differing := found.keys() ^ lora.trained_tensors().keys():
        raise ValueError(f"it and the adapter differ in '{min(differing)}'")
    return adapted, found


class _Update(nn.Module):
    def __init__(self, a: Tensor, b: Tensor, scale: float, transposed: bool) -> None:
        super().__init__()
        self.a, self.b, self.scale, self.transposed = a, b, scale, transposed

    def forward(self, weight: Tensor) -> Tensor:
        update = self.scale * self.b @ self.a
        return weight + (update.T if self.transposed else update)


def _with_merged_weights(model: Any, lora: Lora) -> tuple[Any, dict[str, Tensor]]:
    copy = lora.with_tensors({name: x.detach().clone().requires_grad_() for name, x in lora.trained_tensors().items()})
    for name, x in copy.modules.items():
        layer = model.get_submodule(name)
        update = _Update(x.a, x.b, x.alpha / len(x.a), isinstance(layer, Conv1D))
        parametrize.register_parametrization(layer, "weight", update)
    return model, copy.trained_tensors()


def _logits(model: Any, ids: list[int]) -> Tensor:
    kinds = {"mm_token_type_ids": torch.tensor([[0] * len(ids)])} if model.config.model_type == "molmo2" else {}
    return model(input_ids=torch.tensor([ids]), use_cache=False, **kinds).logits[0].float()


@torch.no_grad()
def _sees_ahead(model: Any, ids: list[int]) -> bool:
    half = len(ids) // 2
    one, other = (_logits(model, [*ids[:half], *end])[:half] for end in (ids[half:], ids[: half - 1 : -1]))
    return bool((one - other).norm() > 1e-4 * one.norm())


def _mean_loss(model: Any, rows: list[Any]) -> Tensor:
    """Each row runs alone."""
    logits = torch.cat([_logits(model, list(row.input_ids))[:-1] for row in rows])
    return F.cross_entropy(logits, torch.tensor([label for row in rows for label in row.labels[1:]]))


def _worst_gradient(ours: dict[str, Any], theirs: dict[str, Tensor]) -> tuple[float, str]:
    """Each error is a share of that gradient's norm, unless the gradient is so small as to be mostly rounding."""
    expected = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in theirs.items()}
    least = 1e-3 * max(x.norm().item() for x in expected.values())
    errors = {name: (x - (0 if ours[name] is None else ours[name])).norm().item() for name, x in expected.items()}
    shares = ((error / max(expected[name].norm().item(), least), name) for name, error in errors.items())
    return max(shares, key=lambda pair: torch.inf if pair[0] != pair[0] else pair[0])
