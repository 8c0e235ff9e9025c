"""What the trained model predicts and how it differs from its base, noted so that the model itself can be let go."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.errors import TrainingError
from anytune.hardware.child import dismiss_child
from anytune.hardware.memory import return_freed_memory
from anytune.inference.trained_model import TrainedModel
from anytune.models.adapters.lora import Lora, attach, remove_matrices
from anytune.models.linears import compute_of, is_transposed
from anytune.models.loading.load import load_model
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import choose_storage
from anytune.models.loading.stored import Blockwise, Reader, split
from anytune.models.vocabulary import large_tables
from anytune.nn.embedding import AdaptableEmbedding, token_adapter_of
from anytune.nn.experts import AdaptableParameters, is_stored_transposed
from anytune.nn.linear import AdaptableLinear


@dataclass(frozen=True)
class WeightDelta:
    # Rows that take the place of the weight's, by their number.
    rows: dict[int, Tensor] = field(default_factory=dict)
    # With `scale`, their product is added to the weight as it is stored.
    factors: tuple[Tensor, Tensor] | None = None
    scale: float = 0.0
    # DoRA's length for each row, or for each column if the weight is `transposed`.
    magnitude: Tensor | None = None
    transposed: bool = False
    # It takes the place of the base's, before all of the above.
    whole: Tensor | None = None

    @classmethod
    def of(cls, layer: Any, transposed: bool = False) -> "WeightDelta":
        change = cls(transposed=transposed or isinstance(layer, AdaptableEmbedding))
        if (tokens := token_adapter_of(layer)) is not None:
            rows = tokens.trainable_tokens_delta.detach().cpu()
            change = replace(change, rows=dict(zip(tokens.token_ids, rows, strict=True)))
        if not isinstance(layer, (AdaptableLinear, AdaptableEmbedding)) or (adapter := layer.adapter()) is None:
            return change
        a, b = adapter.a.detach().cpu(), adapter.b.detach().cpu()
        magnitude = None if adapter.magnitude is None else adapter.magnitude.detach().cpu()
        factors = (a.T, b.T) if change.transposed else (b, a)
        return replace(change, factors=factors, scale=adapter.scale, magnitude=magnitude)

    @classmethod
    def of_parameters(cls, model: Any) -> dict[str, "WeightDelta"]:
        """By name, of the bare ones that have adapters."""
        changes = {}
        for path, module in model.named_modules():
            for name in module.adapted_parameters if isinstance(module, AdaptableParameters) else ():
                a, b = (matrix.detach().cpu() for matrix in (module.adapter(name).a, module.adapter(name).b))
                factors = (a.mT, b.mT) if is_stored_transposed(module, a.ndim) else (b, a)
                changes[f"{path}.{name}"] = cls(factors=factors, scale=module.adapter(name).scale)
        return changes

    @property
    def is_none(self) -> bool:
        return not self.rows and self.factors is None and self.whole is None

    def replaced(self, start: int, base: Tensor) -> Tensor:
        """`base`, the weight's rows from `start` on, before the adapter's matrices act on it."""
        own = base if self.whole is None else torch.atleast_1d(self.whole)[start : start + len(base)]
        block = own.to("cpu", torch.float32, copy=True)
        for number, row in self.rows.items():
            if 0 <= number - start < len(block):
                block[number - start] = row
        return block

    def on(self, base: Blockwise) -> Blockwise:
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
                yield (
                    F.normalize(block.double(), eps=1e-30) * self.magnitude[start : start + len(block), None]
                ).float()

    def _updated(self, base: Blockwise) -> Iterator[tuple[int, Tensor]]:
        for start, stored in base.numbered():
            block = self.replaced(start, stored)
            if self.factors is not None and block.ndim == 3:
                block.baddbmm_(*(factor[start : start + len(block)] for factor in self.factors), alpha=self.scale)
            elif self.factors is not None:
                block.addmm_(self.factors[0][start : start + len(block)], self.factors[1], alpha=self.scale)
            yield start, block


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
    changes: dict[str, WeightDelta]
    # How far the model without its LoRA matrices is from it.
    base_divergence: float = 0.0
    # Whether loading it rounded the checkpoint's values, or token rows, to 16 bits.
    is_rounded: bool = False
    # How far it is from the model that was trained, if that had NF4 weights and this has not.
    drift: float | None = None


def kl_divergence(expected: Tensor, found: Tensor) -> float:
    """The mean KL divergence between log-probabilities. A position at a time, to make no more of their size."""
    # Some models rule tokens out with -inf.
    sums = [(p.exp() * (p - q)).masked_fill_(p == -torch.inf, 0).sum() for p, q in zip(expected, found, strict=True)]
    return torch.stack(sums).mean().clamp(min=0).item()


def probe_ids(trained: TrainedModel, lora: Lora) -> list[int]:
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


def record_reference(trained: TrainedModel, lora: Lora) -> Reference:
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


def _load(trained: TrainedModel) -> Any:
    """The base, stored as in training."""
    source, device, compute = trained.source, trained.storage.device, trained.storage.compute
    storage = choose_storage(source, source.meta_model(), device, compute, trained.recipe.quantize)
    storage = replace(storage, narrow_vocabulary=storage.narrow is not None, tables_in_host=True)
    model = load_model(source, storage, reference=trained.recipe.kernels == "reference")
    if trained.adapter is not None:
        trained.adapter.check_base(model, trained.name)
    return model


def _run(model: Any, trained: TrainedModel, lora: Lora) -> Reference:
    """It computes in fp32, so that its own rounding hides no fault."""
    source, device, compute = trained.source, trained.storage.device, trained.storage.compute
    masters = set(attach(model, lora).whole.values.values())
    # An NF4 layer no longer knows how its weight lay.
    layers = source.meta_model().named_modules(remove_duplicate=False)
    changes = {f"{name}.weight": WeightDelta.of(model.get_submodule(name), is_transposed(x)) for name, x in layers}
    changes |= WeightDelta.of_parameters(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in masters:
            changes[name] = replace(changes.get(name, WeightDelta()), whole=parameter.detach().cpu())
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
        0.0 if without_matrices is None else kl_divergence(predicted, without_matrices),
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
        run_head_in_blocks(head, lambda: WeightDelta.of(head).on(stored))


class _Parameters(dict[str, Any]):
    """Takes the place of a module's parameters. Hooks would miss the layers that read their children's weights."""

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


def supply(model: Any, readers: Mapping[str, Reader]) -> None:
    """Have these parameters of the model made whenever its code asks for them."""
    held: dict[int, dict[str, Tensor]] = {}
    for prefix, module in model.named_modules():
        names = {name: f"{prefix}.{name}".lstrip(".") for name in module._parameters}
        if own := {name: readers[whole] for name, whole in names.items() if whole in readers}:
            module._parameters = _Parameters(module._parameters, own, held)


def run_head_in_blocks(head: Any, read: Callable[[], Blockwise]) -> None:
    def forward(hidden: Tensor) -> Tensor:
        weight = read()
        logits = hidden.new_empty(*hidden.shape[:-1], weight.shape[0], dtype=torch.float32)
        for start, block in weight.numbered():
            logits[..., start : start + len(block)] = F.linear(hidden.float(), block.to(logits))
        return logits if head.bias is None else logits.add_(head.bias)

    head.forward = forward


def _look_up_in_blocks(embedding: Any, read: Reader, device: torch.device) -> None:
    """The embedding's own code runs over just the rows that are asked for, so that they get any scale of its."""
    small = copy.copy(embedding)
    small.padding_idx = None

    def forward(input_ids: Tensor) -> Tensor:
        ids, places = input_ids.cpu().unique(return_inverse=True)
        blocks = Blockwise.of(read).numbered()
        rows = [block[ids[(ids >= start) & (ids < start + len(block))] - start] for start, block in blocks]
        small._parameters = {"weight": torch.cat(rows).to(device, torch.float32)}
        return small.forward(places.to(device))

    embedding.forward = forward


def empty_model(source: ModelSource, config: Any, device: torch.device) -> Any:
    """Its parameters take no memory. Its buffers, such as RoPE's frequencies, are real."""
    model = source.build(config, dtype=torch.float32, attn_implementation="eager").eval()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            stand_in = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
            module._parameters[name] = nn.Parameter(stand_in, requires_grad=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = torch.zeros_like(buffer, device=device)
    # As after loading a checkpoint, transformers fills in whatever does not have this mark.
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            parameter._is_hf_initialized = True
        module._is_hf_initialized = next(module.buffers(), None) is None
    model.initialize_weights()
    return model


def read_on_demand(model: Any, tensors: Mapping[str, Reader], device: torch.device) -> None:
    """Give an empty model its weights. `tensors` has every one, the tied ones too."""

    def widened(name: str) -> Tensor:
        tensor = Blockwise.of(tensors[name])
        return tensor(torch.float32 if tensor.dtype.is_floating_point else None, device)

    for name, buffer in model.named_buffers():
        if name in tensors:
            buffer.copy_(tensors[name]())
    readers: dict[str, Reader] = {name: functools.partial(widened, name) for name in tensors}
    large = large_tables(model)
    for name, module in model.named_modules():
        weight = f"{name}.weight"
        if module is model.get_input_embeddings() and isinstance(module, nn.Embedding):
            _look_up_in_blocks(module, tensors[weight], device)
        elif name in large:
            # Qwen4 asks the weight for its device, which would read all of it.
            _look_up_in_blocks(module, tensors[weight], device)
            del readers[weight]
        elif module is model.get_output_embeddings() and type(module) is nn.Linear:
            run_head_in_blocks(module, functools.partial(Blockwise.of, tensors[weight]))
    supply(model, readers)


@torch.no_grad()
def log_probabilities(model: Any, ids: list[int], device: torch.device) -> Tensor:
    """[tokens, vocabulary], on the CPU."""
    logits = model(input_ids=torch.tensor([ids], device=device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()
