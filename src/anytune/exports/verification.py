"""Compares an export's weights with the trained model's, and runs them to compare the predictions.

Predictions alone would miss a small adapter among the rounding errors, and weights alone would miss a wrong config.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.errors import TrainingError
from anytune.exports.image_probe import Inputs
from anytune.exports.merging import rounding_noise, stochastic_round
from anytune.exports.reference import WeightDelta, empty_model, kl_divergence, log_probabilities, read_on_demand
from anytune.exports.subject import ExportSubject
from anytune.model_types import ModelConfig
from anytune.models.loading.stored import Blockwise, Reader, with_ties
from anytune.notices import count

# How far another order of fp32 sums may move a value, as a share of its block's largest value.
_FP32_SLACK = 2.0**-19
# The KL divergence allowed, in nats, beyond what a lost part of the update explains.
_MOST_DIVERGENCE_IN_FP32, _MOST_DIVERGENCE_IN_16_BITS = 1e-4, 0.03

# A purpose, and the words of a shell command.
Command = tuple[str, Sequence[str]]


@dataclass(frozen=True)
class Agreement:
    """How closely an export matches the trained model. export.json stores the float fields under these names."""

    # The mean KL divergence from the trained model's predictions, in nats.
    divergence: float
    # The share of positions with the same likeliest token.
    same_token: float
    # The same divergence for the model without its LoRA matrices.
    base_divergence: float = 0.0
    # How much of the adapter's update the weights hold, along its own direction: 1 for all, 0 for none, 2 for double.
    update_kept: float = 1.0
    # The largest error of any tensor, as a share of its norm.
    weight_error: float = 0.0
    # Tensors that differ from the trained ones by more than rounding to their dtype. Quantised ones always do.
    inexact: tuple[str, ...] = ()
    # Whether either model had values rounded to 16 bits.
    is_rounded: bool = False
    # Whether the predictions include those for a chat about an image.
    has_image: bool = False

    @property
    def export_is_rounded(self) -> bool:
        """Whether the export's weights were rounded, and not only those of the reference."""
        return self.is_rounded and self.weight_error > _FP32_SLACK


@dataclass(frozen=True)
class ExportResult:
    """What the writer of a format reports about the files that it wrote."""

    agreement: Agreement
    # Shell commands that use the export in `ExportRequest.out`, each with its purpose.
    commands: Sequence[Command] = ()
    # The type of the weights, for a merged model.
    quant: str | None = None
    # Cases in which a program will not give the trained model, or needs more than the files. They go in the model card,
    # so they name no paths.
    limits: Sequence[str] = ()
    # Why the export cannot be called verified, although its weights are; "" if it can.
    unverified: str = ""


def compare(
    subject: ExportSubject,
    config: ModelConfig,
    tensors: Mapping[str, Reader],
    is_stochastic: bool = False,
    image: Inputs | None = None,
) -> Agreement:
    """Measures an export's agreement with the trained model, and raises only for a missing or misshapen tensor.

    `tensors` reads each weight back from the export, by transformers' name; no two layers are held at once.
    `is_stochastic` says that trained weights in 16 bits were rounded stochastically, and not to nearest.
    `image` is the chat about an image as the export's own processor writes it, if it has one.
    """
    reference, device = subject.reference, subject.trained.storage.device
    model = empty_model(subject.source, config, device)
    found, own = with_ties(tensors, model), model.state_dict()
    sums, errors, inexact = Counter[str](), [], []
    is_rounded, stochastic = reference.is_rounded, subject.trained_weights if is_stochastic else ()
    for name, base in subject.base.tensors(subject.lora.tokens).items():
        if name not in found or name not in own:
            raise verification_error(f"it lacks '{name}'")
        written = Blockwise.of(found[name])
        if not written.shape == base.shape == own[name].shape:
            raise verification_error(
                f"'{name}' is {tuple(written.shape)}, its config says {tuple(own[name].shape)}, "
                f"and the model's is {tuple(base.shape)}"
            )
        # A tied head was rounded as the embedding.
        noise_name = model.all_tied_weights_keys.get(name, name) if name in stochastic else None
        measured = _measure(written, base, reference.deltas.get(name), noise_name)
        errors.append(math.sqrt(measured["error"] / (measured["size"] or 1)))
        if measured["inexact_blocks"]:
            inexact.append(name)
        is_rounded |= measured["error"] > 0 and written.dtype != torch.float32
        sums.update(measured)
    read_on_demand(model, found, device)
    predicted = log_probabilities(model, reference.ids, device, image or reference.image)
    return Agreement(
        divergence=kl_divergence(reference.log_probabilities, predicted),
        same_token=(reference.log_probabilities.argmax(-1) == predicted.argmax(-1)).float().mean().item(),
        base_divergence=reference.base_divergence,
        update_kept=sums["kept"] / sums["update"] if sums["update"] else 1.0,
        weight_error=max(errors, key=lambda error: math.inf if math.isnan(error) else error),
        inexact=tuple(inexact),
        is_rounded=is_rounded,
        has_image=reference.image is not None,
    )


def _measure(written: Blockwise, base: Blockwise, delta: WeightDelta | None, noise_name: str | None) -> Counter[str]:
    """Sums of squares for one tensor. `noise_name` seeded its stochastic rounding, if it had any."""
    sums: Any = Counter()
    changed = None if delta is None else delta.on(base).blocks()
    for (start, before), block in zip(base.numbered(), written.blocks(), strict=True):
        if delta is None and block.dtype == before.dtype and torch.equal(block, before):
            continue
        expected = before.float() if changed is None else next(changed)
        error = block.float() - expected
        noise = rounding_noise(noise_name, start, block.shape) if noise_name and block.dtype.itemsize == 2 else None
        sums["inexact_blocks"] += not _is_rounding_of(expected, block, noise)
        sums.update({"error": _dot(error, error), "size": _dot(expected, expected)})
        if delta is not None and delta.factors is not None:
            update = expected - delta.replaced(start, before)
            sums.update({"update": _dot(update, update), "kept": _dot(update + error, update)})
    return sums


def _is_rounding_of(expected: Tensor, block: Tensor, noise: Tensor | None) -> bool:
    slack = expected.abs().max() * _FP32_SLACK
    least, most = expected - slack, expected + slack
    if noise is not None:
        least, most = (stochastic_round(x, block.dtype, noise) for x in (least, most))
    return bool(((least.to(block.dtype) <= block) & (block <= most.to(block.dtype))).all())


def _dot(one: Tensor, other: Tensor) -> float:
    return (one * other).sum().item()


def require_exact(agreement: Agreement) -> None:
    """Refuses an export that lost more than rounding to its dtype explains."""
    if agreement.inexact:
        raise verification_error(
            f"in {count(len(agreement.inexact), 'tensor')}, such as '{agreement.inexact[0]}', "
            "it differs by more than rounding"
        )
    allowed = _MOST_DIVERGENCE_IN_16_BITS if agreement.is_rounded else _MOST_DIVERGENCE_IN_FP32
    allowed += agreement.base_divergence * abs(1 - agreement.update_kept)
    if not agreement.divergence <= allowed:
        flag = "--quant f32" if agreement.export_is_rounded else "--precision fp32"
        advice = f" If rounding is the cause, {flag} avoids it." if agreement.is_rounded else ""
        raise verification_error(
            f"its predictions are {agreement.divergence:.2g} nats away, and {allowed:.2g} is allowed", advice
        )


def verification_error(cause: str, advice: str = "") -> TrainingError:
    return TrainingError(f"The export is not the trained model: {cause}. Nothing was kept.{advice}")
