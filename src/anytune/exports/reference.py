"""What the trained model predicts and how it differs from its base, noted so that the model itself can be let go."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.errors import TrainingError
from anytune.exports.change import Change
from anytune.exports.on_demand import log_probabilities, run_head_in_blocks, supply
from anytune.hardware.child import dismiss_child
from anytune.hardware.memory import return_freed_memory
from anytune.inference.trained_model import Trained
from anytune.models.adapters.lora import Lora, attach, remove_matrices
from anytune.models.linears import compute_of, is_transposed
from anytune.models.loading.load import load_model
from anytune.models.loading.storage import choose_storage
from anytune.models.loading.stored import Blockwise, split
from anytune.nn.linear import AdaptableLinear

PROBE_TURNS = (
    Turn("user", "Why is the sea salty?"),
    Turn("assistant", "Rivers wash minerals out of rocks, and the salt stays behind when the water evaporates."),
    Turn("user", "How many litres are in 3 cubic metres?"),
)
_LAST_ANSWER = "There are 3,000 litres, since each cubic metre holds 1,000."
_MOST_TOKENS, _MOST_ADDED_TOKENS = 128, 16


@dataclass(frozen=True)
class Reference:
    ids: list[int]
    # [tokens, vocabulary]
    log_probabilities: Tensor
    # By the weight's name.
    changes: dict[str, Change]
    # How far the model without its LoRA matrices is from it.
    base_divergence: float = 0.0
    # Whether loading it rounded the checkpoint's values, or token rows, to 16 bits.
    is_rounded: bool = False
    # How far it is from the model that was trained, if that had NF4 weights and this has not.
    drift: float | None = None


def divergence(expected: Tensor, found: Tensor) -> float:
    """The mean KL divergence between log-probabilities. A position at a time, to make no more of their size."""
    # Some models rule tokens out with -inf.
    sums = [(p.exp() * (p - q)).masked_fill_(p == -torch.inf, 0).sum() for p, q in zip(expected, found, strict=True)]
    return torch.stack(sums).mean().clamp(min=0).item()


def probe_ids(trained: Trained, lora: Lora) -> list[int]:
    """A chat as the model was trained to see it, and then the tokens that the adapter has rows for."""
    encoder, turns = trained.encoder, (*trained.opening(), *PROBE_TURNS)
    try:
        ids = encoder.prompt_ids(Conversation(turns), set()) if encoder.has_template else []
    except RowError:
        # Some templates take no second question. Plain text serves too.
        ids = []
    ids = ids or encoder.tokenizer(" ".join(turn.content for turn in PROBE_TURNS))["input_ids"]
    ids += encoder.tokenizer(_LAST_ANSWER, add_special_tokens=False)["input_ids"] + encoder.stop_ids()[:1]
    # Each is followed by a token, since its row in the embedding shows in later positions too.
    ids += [x for token in sorted(lora.tokens.ids - set(ids))[:_MOST_ADDED_TOKENS] for x in (token, ids[len(ids) // 2])]
    size = lora.tokens.vocabulary_on(trained.source.meta_model())
    return [token for token in ids if token < size][-min(_MOST_TOKENS, trained.source.context_length or _MOST_TOKENS) :]


def record(trained: Trained, lora: Lora) -> Reference:
    model = _load(trained)
    reference = _run(model, trained, lora)
    # The model is full of cycles, and would otherwise last until Python next collects them.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.new_empty(0)
    dismiss_child()
    return_freed_memory()
    if reference.log_probabilities.isnan().any():
        raise TrainingError(f"'{trained.name}' predicts values that are not numbers. Its weights may have diverged.")
    return reference


def _load(trained: Trained) -> Any:
    """The base, stored as in training."""
    source, device, compute = trained.source, trained.storage.device, trained.storage.compute
    storage = choose_storage(source, source.meta_model(), device, compute, trained.recipe.quantize)
    storage = replace(storage, narrow_vocabulary=storage.narrow is not None, tables_in_host=True)
    model = load_model(source, storage, reference=trained.recipe.kernels == "reference")
    if trained.adapter is not None:
        trained.adapter.check_base(model, trained.name)
    return model


def _run(model: Any, trained: Trained, lora: Lora) -> Reference:
    """It computes in fp32, so that its own rounding hides no fault."""
    source, device, compute = trained.source, trained.storage.device, trained.storage.compute
    masters = set(attach(model, lora).whole.values.values())
    # An NF4 layer no longer knows how its weight lay.
    layers = source.meta_model().named_modules(remove_duplicate=False)
    changes = {f"{name}.weight": Change.of(model.get_submodule(name), is_transposed(x)) for name, x in layers}
    changes |= Change.of_parameters(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in masters:
            changes[name] = replace(changes.get(name, Change()), whole=parameter.detach().cpu())
    _compute_in_fp32(model)
    ids = probe_ids(trained, lora)
    predicted = log_probabilities(model, ids, device)
    remove_matrices(model)
    without_matrices = log_probabilities(model, ids, device) if lora.modules else None
    has_narrow_rows = bool(lora.tokens.trained) and model.get_input_embeddings().weight.dtype != torch.float32
    return Reference(
        ids,
        predicted,
        {name: change for name, change in changes.items() if not change.is_none},
        0.0 if without_matrices is None else divergence(predicted, without_matrices),
        is_rounded=compute != torch.float32 or has_narrow_rows,
    )


def _compute_in_fp32(model: Any) -> None:
    compute_of(model).precision = torch.float32
    head = model.get_output_embeddings()
    # An embedding widens the rows that it looks up, and the head a block at a time.
    others = {name: x for name, x in model.named_modules() if x is not head and not isinstance(x, nn.Embedding)}
    parameters = [item for name, module in others.items() for item in module.named_parameters(name, recurse=False)]
    supply(model, {name: x.float for name, x in parameters if x.dtype in (torch.bfloat16, torch.float16)})
    if isinstance(head, AdaptableLinear) and not head.transposed:
        weight = head.weight
        stored = Blockwise(weight.shape, weight.dtype, functools.partial(split, weight))
        run_head_in_blocks(head, lambda: Change.of(head).on(stored))
