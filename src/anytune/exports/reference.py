"""Records what the trained model predicts and how its weights differ from the base's, so that it can then be freed.

The differences are read from the model's layers and share no code with `merging.py`, so that they can check the merge.
The last part of this file runs a model in fp32 on weights that exist only while a module uses them.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.errors import TrainingError
from anytune.exports.image_probe import Inputs
from anytune.hardware.child import dismiss_child
from anytune.hardware.memory import return_freed_memory
from anytune.inference.trained_model import TrainedModel
from anytune.internals import mark_initialized, own_parameters, set_own_parameters
from anytune.model_types import CausalLM, ModelConfig
from anytune.models.adapters.lora import Lora, attach, remove_matrices
from anytune.models.linears import compute_of, is_transposed
from anytune.models.loading.load import load_model
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import choose_storage
from anytune.models.loading.stored import Blockwise, Reader, split
from anytune.models.towers import tower_layers, vision_towers
from anytune.models.vocabulary import large_tables
from anytune.nn.embedding import AdaptableEmbedding, token_adapter_of
from anytune.nn.experts import AdaptableParameters, is_stored_transposed
from anytune.nn.linear import AdaptableLinear

PROBE_TURNS = (
    Turn("user", "Why is the sea salty?"),
    Turn("assistant", "Rivers wash minerals out of rocks, and the salt stays behind when the water evaporates."),
    Turn("user", "How many litres are in 3 cubic metres?"),
)
_LAST_ANSWER = "There are 3,000 litres, since each cubic metre holds 1,000."
_MOST_TOKENS, _MOST_ADDED_TOKENS = 128, 16


@dataclass(frozen=True)
class WeightDelta:
    """What training changed in one weight of the base."""

    # Trained token rows, by their index, which replace the weight's.
    rows: dict[int, Tensor] = field(default_factory=dict)
    # LoRA's matrices. Their product, times `scale`, is added to the weight as it is stored.
    factors: tuple[Tensor, Tensor] | None = None
    scale: float = 0.0
    # DoRA's norm for each row, or for each column if the weight is `transposed`.
    magnitude: Tensor | None = None
    transposed: bool = False
    # A fully trained weight, which replaces the base's before any of the above apply.
    full: Tensor | None = None

    @classmethod
    def of(cls, layer: nn.Module, transposed: bool = False) -> "WeightDelta":
        delta = cls(transposed=transposed or isinstance(layer, AdaptableEmbedding))
        if (tokens := token_adapter_of(layer)) is not None:
            rows = tokens.trainable_tokens_delta.detach().cpu()
            delta = replace(delta, rows=dict(zip(tokens.token_ids, rows, strict=True)))
        if not isinstance(layer, (AdaptableLinear, AdaptableEmbedding)) or (adapter := layer.adapter()) is None:
            return delta
        a, b = adapter.a.detach().cpu(), adapter.b.detach().cpu()
        magnitude = None if adapter.magnitude is None else adapter.magnitude.detach().cpu()
        factors = (a.T, b.T) if delta.transposed else (b, a)
        return replace(delta, factors=factors, scale=adapter.scale, magnitude=magnitude)

    @classmethod
    def of_parameters(cls, model: CausalLM) -> dict[str, "WeightDelta"]:
        """The deltas of the adapter's `target_parameters`, such as stacked experts, by name."""
        deltas = {}
        for path, module in model.named_modules():
            for name in module.adapted_parameters if isinstance(module, AdaptableParameters) else ():
                a, b = (matrix.detach().cpu() for matrix in (module.adapter(name).a, module.adapter(name).b))
                factors = (a.mT, b.mT) if is_stored_transposed(module, a.ndim) else (b, a)
                deltas[f"{path}.{name}"] = cls(factors=factors, scale=module.adapter(name).scale)
        return deltas

    @property
    def is_empty(self) -> bool:
        return not self.rows and self.factors is None and self.full is None

    def replaced(self, start: int, base: Tensor) -> Tensor:
        """The block `base`, which starts at row `start`, with the replacements made and without LoRA's update."""
        own = base if self.full is None else torch.atleast_1d(self.full)[start : start + len(base)]
        block = own.to("cpu", torch.float32, copy=True)
        for number, row in self.rows.items():
            if 0 <= number - start < len(block):
                block[number - start] = row
        return block

    def on(self, base: Blockwise) -> Blockwise:
        """The trained weight, in fp32."""
        return Blockwise(base.shape, torch.float32, lambda: self._blocks(base))

    def _blocks(self, base: Blockwise) -> Iterator[Tensor]:
        if self.magnitude is None:
            yield from (block for _, block in self._updated(base))
        elif self.transposed:
            partial = [torch.linalg.vector_norm(x, dim=0, dtype=torch.float64) for _, x in self._updated(base)]
            lengths = torch.linalg.vector_norm(torch.stack(partial), dim=0).clamp(min=1e-30)
            yield from ((block / lengths * self.magnitude).float() for _, block in self._updated(base))
        else:
            for start, block in self._updated(base):
                magnitude = self.magnitude[start : start + len(block), None]
                yield (F.normalize(block.double(), eps=1e-30) * magnitude).float()

    def _updated(self, base: Blockwise) -> Iterator[tuple[int, Tensor]]:
        for start, stored in base.numbered():
            block = self.replaced(start, stored)
            if self.factors is not None and block.ndim == 3:
                block.baddbmm_(*(factor[start : start + len(block)] for factor in self.factors), alpha=self.scale)
            elif self.factors is not None:
                block.addmm_(self.factors[0][start : start + len(block)], self.factors[1], alpha=self.scale)
            yield start, block


@dataclass(frozen=True)
class Reference:
    """The trained model's predictions for the tokens `ids`, and the deltas of its weights."""

    ids: list[int]
    # [tokens, vocabulary], for `ids` and then for the text of `image`.
    log_probabilities: Tensor
    # The delta of each weight that training changed, by name.
    deltas: dict[str, WeightDelta]
    # The KL divergence of the model without its LoRA matrices from the trained model.
    base_divergence: float = 0.0
    # Whether loading the model rounded the checkpoint's values, or trained token rows, to 16 bits.
    is_rounded: bool = False
    # If training had quantised weights and the export has the base's own: the KL divergence between the two.
    drift: float | None = None
    # A chat about an image, if the export is to read images.
    image: Inputs | None = None


def kl_divergence(expected: Tensor, found: Tensor) -> float:
    """The mean KL divergence between two sets of log-probabilities, summed a position at a time to save memory."""
    # Some models rule tokens out with -inf.
    sums = [(p.exp() * (p - q)).masked_fill_(p == -torch.inf, 0).sum() for p, q in zip(expected, found, strict=True)]
    return torch.stack(sums).mean().clamp(min=0).item()


def probe_ids(trained: TrainedModel, lora: Lora) -> list[int]:
    """The tokens on which models are compared: a chat in the trained template, then tokens with trained rows."""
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


def record_reference(trained: TrainedModel, lora: Lora, image: Inputs | None = None) -> Reference:
    """Loads the model as it was trained, records its predictions and deltas, and frees its memory."""
    model = _load_base(trained)
    reference = _predict(model, trained, lora, image)
    # The model has reference cycles, so its tensors would otherwise last until the next garbage collection.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.new_empty(0)
    dismiss_child()
    return_freed_memory()
    if reference.log_probabilities.isnan().any():
        raise TrainingError(f"'{trained.name}' predicts values that are not numbers. Its weights may have diverged.")
    return reference


def _load_base(trained: TrainedModel) -> CausalLM:
    """The base model, stored as in training."""
    source, device, compute = trained.source, trained.storage.device, trained.storage.compute
    storage = choose_storage(source, source.meta_model(), device, compute, trained.recipe.quantize)
    storage = replace(storage, narrow_vocabulary=storage.narrow is not None, tables_in_host=True)
    model = load_model(source, storage, reference=trained.recipe.kernels == "reference")
    if trained.adapter is not None:
        trained.adapter.check_base(model, trained.name)
    return model


def _predict(model: CausalLM, trained: TrainedModel, lora: Lora, image: Inputs | None) -> Reference:
    """Attaches the adapter and runs the model in fp32, so that the reference's own rounding hides no fault."""
    source, device, compute = trained.source, trained.storage.device, trained.storage.compute
    fully_trained = set(attach(model, lora).full.values.values())
    # An NF4 layer does not record whether its weight was transposed, so the meta model is asked.
    layers = source.meta_model().named_modules(remove_duplicate=False)
    deltas = {f"{name}.weight": WeightDelta.of(model.get_submodule(name), is_transposed(x)) for name, x in layers}
    deltas |= WeightDelta.of_parameters(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in fully_trained:
            deltas[name] = replace(deltas.get(name, WeightDelta()), full=parameter.detach().cpu())
    _compute_in_fp32(model)
    ids = probe_ids(trained, lora)
    predicted = log_probabilities(model, ids, device, image)
    remove_matrices(model)
    without_matrices = log_probabilities(model, ids, device, image) if lora.modules else None
    has_16_bit_rows = bool(lora.tokens.trained) and model.get_input_embeddings().weight.dtype != torch.float32
    return Reference(
        ids,
        predicted,
        {name: delta for name, delta in deltas.items() if not delta.is_empty},
        0.0 if without_matrices is None else kl_divergence(predicted, without_matrices),
        is_rounded=compute != torch.float32 or has_16_bit_rows,
        image=image,
    )


def _compute_in_fp32(model: CausalLM) -> None:
    compute_of(model).precision = torch.float32
    # A tower casts its pixels to the dtype of its first weights, as they are stored.
    in_layers = {x for layer in tower_layers(model) for x in layer.parameters()}
    for parameter in {x for tower in vision_towers(model).values() for x in tower.parameters()} - in_layers:
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    head = model.get_output_embeddings()
    # The embedding upcasts only the rows that it looks up, and the head a block at a time.
    others = {name: x for name, x in model.named_modules() if x is not head and not isinstance(x, nn.Embedding)}
    parameters = [item for name, module in others.items() for item in module.named_parameters(name, recurse=False)]
    _read_lazily(model, {name: x.float for name, x in parameters if x.dtype in (torch.bfloat16, torch.float16)})
    if isinstance(head, AdaptableLinear) and not head.transposed:
        weight = head.weight
        stored = Blockwise(weight.shape, weight.dtype, functools.partial(split, weight))
        _run_head_in_blocks(head, lambda: WeightDelta.of(head).on(stored))


class _LazyParameters(dict[str, Any]):
    """A module's parameters, read on access. Hooks would miss the layers that read their children's weights."""

    def __init__(self, own: dict[str, Any], readers: dict[str, Reader], held: dict[int, dict[str, Tensor]]) -> None:
        super().__init__(own)
        self._readers, self._held = readers, held

    def __getitem__(self, name: str) -> Any:
        if name not in self._readers:
            return super().__getitem__(name)
        # A loop over experts asks for the same tensors again and again, so the latest module's are kept.
        if id(self) not in self._held:
            self._held.clear()
        held = self._held.setdefault(id(self), {})
        if name not in held:
            held[name] = self._readers[name]()
        return held[name]


def _read_lazily(model: CausalLM, readers: Mapping[str, Reader]) -> None:
    """Makes the model call a parameter's reader whenever its code uses that parameter."""
    held: dict[int, dict[str, Tensor]] = {}
    for prefix, module in model.named_modules():
        names = {name: f"{prefix}.{name}".lstrip(".") for name in own_parameters(module)}
        if own := {name: readers[path] for name, path in names.items() if path in readers}:
            set_own_parameters(module, _LazyParameters(own_parameters(module), own, held))


def _run_head_in_blocks(head: nn.Linear, read: Callable[[], Blockwise]) -> None:
    def forward(hidden: Tensor) -> Tensor:
        weight = read()
        logits = hidden.new_empty(*hidden.shape[:-1], weight.shape[0], dtype=torch.float32)
        for start, block in weight.numbered():
            logits[..., start : start + len(block)] = F.linear(hidden.float(), block.to(logits))
        return logits if head.bias is None else logits.add_(head.bias)

    head.forward = forward  # type: ignore[method-assign, assignment]


def _look_up_in_blocks(embedding: nn.Embedding, read: Reader, device: torch.device) -> None:
    """Reads only the rows that are asked for, and runs the embedding's own code on them, since it may scale them."""
    small = copy.copy(embedding)
    small.padding_idx = None

    def forward(input_ids: Tensor) -> Tensor:
        ids, places = input_ids.cpu().unique(return_inverse=True)
        blocks = Blockwise.of(read).numbered()
        rows = [block[ids[(ids >= start) & (ids < start + len(block))] - start] for start, block in blocks]
        set_own_parameters(small, {"weight": torch.cat(rows).to(device, torch.float32)})
        return small.forward(places.to(device))

    embedding.forward = forward  # type: ignore[method-assign, assignment]


def empty_model(source: ModelSource, config: ModelConfig, device: torch.device) -> CausalLM:
    """A model whose parameters take no memory. Its buffers, such as RoPE's frequencies, are real."""
    model = source.build(config, dtype=torch.float32, attn_implementation="eager").eval()
    for tower in (x for x in vision_towers(model).values() if isinstance(x, PreTrainedModel)):
        # Eager attention over an image's patches takes gigabytes.
        tower.set_attn_implementation("sdpa")
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            placeholder = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
            setattr(module, name, nn.Parameter(placeholder, requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    # As after loading a checkpoint, transformers initialises whatever is not marked, which here is the buffers.
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            mark_initialized(parameter)
        mark_initialized(module, next(module.buffers(), None) is None)
    model.initialize_weights()
    return model


def read_on_demand(model: CausalLM, tensors: Mapping[str, Reader], device: torch.device) -> None:
    """Makes an `empty_model` read each weight when it needs it. `tensors` has every weight, tied ones included."""

    def upcast(name: str) -> Tensor:
        tensor = Blockwise.of(tensors[name])
        return tensor(torch.float32 if tensor.dtype.is_floating_point else None, device)

    for name, buffer in model.named_buffers():
        if name in tensors:
            buffer.copy_(tensors[name]())
    readers: dict[str, Reader] = {name: functools.partial(upcast, name) for name in tensors}
    large = large_tables(model)
    for name, module in model.named_modules():
        weight = f"{name}.weight"
        if module is model.get_input_embeddings() and isinstance(module, nn.Embedding):
            _look_up_in_blocks(module, tensors[weight], device)
        elif name in large:
            # Qwen4 asks the weight for its device, which would read all of it.
            _look_up_in_blocks(large[name], tensors[weight], device)
            del readers[weight]
        elif module is model.get_output_embeddings() and type(module) is nn.Linear:
            _run_head_in_blocks(module, functools.partial(Blockwise.of, tensors[weight]))
    _read_lazily(model, readers)


@torch.no_grad()
def log_probabilities(model: CausalLM, ids: list[int], device: torch.device, image: Inputs | None = None) -> Tensor:
    """The model's predictions as [tokens, vocabulary], on the CPU. Those for the chat about an image come last."""
    parts = []
    for inputs in filter(None, ({"input_ids": torch.tensor([ids])}, image)):
        logits = model(**{name: x.to(device) for name, x in inputs.items()}, use_cache=False).logits[0]
        parts.append(logits.float().log_softmax(-1).cpu())
    return torch.cat(parts) if image else parts[0]
