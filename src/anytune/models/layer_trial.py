"""Compares the fused halves with a loaded decoder's own code, on a few tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples, agree
from anytune.models.families import Family
from anytune.models.layer_halves import run_halves, start_stream
from anytune.models.linears import matmul_dtype
from anytune.models.parts import weights_present
from anytune.models.rotary import angles_of, rope_of_layer
from anytune.nn.compute import autocast_to
from anytune.nn.halves import FlatContext
from anytune.nn.instances import running_device
from anytune.ops.layout import Layout

_ROWS = (11, 5)


class _ReachedError(Exception):
    """Ends a pass at the first layer."""


def matches_own_code(decoder: Any, family: Family) -> bool:
    """The first layer of each kind is tried: with and without a window, and with each RoPE or none."""
    layers = reversed(range(decoder.config.num_hidden_layers))
    kinds = {(family.window(decoder.config, index), rope_of_layer(decoder, index)): index for index in layers}

    def matches(index: int) -> bool:
        with weights_present(decoder.layers[index]):
            return _layer_matches(decoder, family, index)

    return _starts_alike(decoder, family) and all(map(matches, kinds.values()))


@torch.no_grad()
def _starts_alike(decoder: Any, family: Family) -> bool:
    """Whether the decoder does nothing more to the embedded tokens than its family says."""
    dtype, seen = matmul_dtype(decoder), []
    embedded = decoder.embed_tokens(torch.arange(4, device=running_device(decoder.embed_tokens))[None])

    def stop(_: Any, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        raise _ReachedError

    with decoder.layers[0].register_forward_pre_hook(stop, prepend=True), suppress(_ReachedError):
        decoder(inputs_embeds=embedded, use_cache=False)
    return agree([start_stream(decoder, family, embedded, dtype)], seen, dtype)


@contextmanager
def _running_own(decoder: Any, layer: Any, stream: torch.dtype, dtype: torch.dtype) -> Iterator[None]:
    device = running_device(layer)
    with ExitStack() as stack:
        stack.enter_context(decoder.compute.around_own_layers(decoder.embed_tokens.weight.dtype, dtype, device))
        # A norm that trains is in fp32, and may hand attention queries that are wider than its values.
        if stream != torch.float32 and any(x.ndim == 1 and x.dtype == torch.float32 for x in layer.parameters()):
            stack.enter_context(autocast_to(device, dtype))
        yield


def _layer_matches(decoder: Any, family: Family, index: int) -> bool:
    """Run two rows through a layer both ways, and compare the output and the input's gradient."""
    layer, embedded, dtype = decoder.layers[index], decoder.embed_tokens.weight.dtype, matmul_dtype(decoder)
    device, window, rope = running_device(layer), family.window(decoder.config, index), rope_of_layer(decoder, index)
    make, layout = Samples(device, decoder.compute.stream(embedded, dtype, fused=False)), Layout.of(_ROWS, device)
    x, grad = (make.normal(layout.tokens, decoder.config.hidden_size) for _ in range(2))
    x.requires_grad_()

    def own(row: Tensor, dtype: torch.dtype) -> Tensor:
        positions = torch.arange(len(row), device=row.device)
        distance = positions[:, None] - positions
        hidden = (distance < 0) | (distance >= (window or len(row)))
        mask = row.new_zeros(1, 1, *hidden.shape).masked_fill_(hidden, torch.finfo(row.dtype).min)
        # Flash attention takes no such mask, and is causal by itself.
        is_flash = "flash" in decoder.config._attn_implementation
        angles = decoder.rotary_emb(row, positions[None], *filter(None, [rope]))
        with _running_own(decoder, layer, row.dtype, dtype):
            given = {"position_embeddings": angles, "position_ids": positions[None]}
            return layer(row[None], attention_mask=None if is_flash else mask, **given)[0]

    def with_gradient(out: Tensor) -> tuple[Tensor, ...]:
        return out, *torch.autograd.grad(out, x, grad.to(out))

    def own_results(stream: torch.dtype, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return with_gradient(torch.cat([own(row, dtype) for row in x.to(stream).split(list(layout.lengths))]))

    flat = FlatContext(layout, dtype, angles_of(decoder.rotary_emb, rope, layout), window)
    with autocast_to(x.device, None):
        ours = with_gradient(run_halves(layer, family, x, flat))
    theirs = own_results(x.dtype, dtype)
    if (alike := agree(ours, theirs, dtype)) or dtype == torch.float32:
        return alike
    # Sharp attention magnifies rounding on both sides, so ask which is nearer to fp32.
    with decoder.compute.switched_to(torch.float32):
        exact = own_results(torch.float32, torch.float32)
    errors = [[(value - best).norm() for value in pair] for best, *pair in zip(exact, ours, theirs, strict=True)]
    return all(our_error <= 1.5 * their_error for our_error, their_error in errors)
