"""Runs transformers' own layers in fp32, on weights that exist in fp32 only while their module uses them."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, Reader
from anytune.models.vocabulary import large_tables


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
