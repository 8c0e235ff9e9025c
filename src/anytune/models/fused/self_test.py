"""The self-test of the fused blocks: compares them with a loaded decoder's own code, on a few tokens."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from anytune.hardware.self_tests import Samples, agree
from anytune.internals import attention_implementation, own_children, own_parameters
from anytune.model_types import DecoderLayer, TextDecoder
from anytune.models.families import Family, exports_keys, has_dense_and_experts, is_mixture, reuses_keys
from anytune.models.fused.layer import (
    convolution_of,
    needs_side_input,
    run_layer,
    side_input_of,
    side_inputs_by_layer,
    sparse_mask,
    start_stream,
)
from anytune.models.linears import matmul_dtype
from anytune.models.parts import weights_present
from anytune.models.rotary import angles_of, rope_of_layer, rotary_of
from anytune.nn.blocks import FlatContext
from anytune.nn.compute import autocast_to
from anytune.nn.instances import parameter_names, running_device
from anytune.ops.layout import Layout

_ROW_LENGTHS = (11, 5)


class _FirstLayerReachedError(Exception):
    """Ends a forward pass when it reaches the first layer."""


def _kind_of(decoder: TextDecoder, family: Family, index: int) -> tuple[Any, ...]:
    """What sets a layer apart from others. One layer of each kind is tested."""
    layer = decoder.layers[index]
    keys, modules = (reuses_keys(family, layer), exports_keys(family, layer)), frozenset(own_children(layer))
    return family.window(decoder.config, index), rope_of_layer(decoder, index), is_mixture(family, layer), keys, modules


def matches_own_code(decoder: TextDecoder, family: Family) -> bool:
    """Whether the fused blocks match the first layer of each kind of mixer, MLP, window and RoPE."""
    kinds = {_kind_of(decoder, family, index): index for index in reversed(range(decoder.config.num_hidden_layers))}

    def matches(index: int) -> bool:
        with weights_present(decoder.layers[index]):
            return _LayerTest(decoder, family, index).passes()

    with decoder.compute.without_int16():
        return _first_inputs_match(decoder, family) and all(map(matches, kinds.values()))


@torch.no_grad()
def _first_inputs_match(decoder: TextDecoder, family: Family) -> bool:
    """Whether the decoder does nothing more to the embedded tokens than its family says."""
    dtype, seen = matmul_dtype(decoder), list[Tensor]()
    ids = torch.arange(4, device=running_device(decoder.embed_tokens))
    ours = [start_stream(decoder, family, decoder.embed_tokens(ids[None]), dtype)]
    if family.side_input == "per_layer_inputs" and (side := side_input_of(decoder, family, ids)) is not None:
        ours += [x[None] for x in side_inputs_by_layer(decoder, family, ours[0], side)[:1] if x is not None]

    def stop(_: Any, args: tuple[Tensor, ...]) -> None:
        seen.extend(args[: len(ours)])
        raise _FirstLayerReachedError

    with decoder.layers[0].register_forward_pre_hook(stop, prepend=True), suppress(_FirstLayerReachedError):
        decoder(input_ids=ids[None], use_cache=False)
    return agree(ours, seen, dtype)


@contextmanager
def _own_dtypes(decoder: TextDecoder, layer: DecoderLayer, stream: torch.dtype, dtype: torch.dtype) -> Iterator[None]:
    """The context in which the model's own layer computes in `dtype`, on a residual stream of dtype `stream`."""
    device = running_device(layer)
    with ExitStack() as stack:
        stack.enter_context(decoder.compute.around_own_layers(decoder.embed_tokens.weight.dtype, dtype, device))
        # A norm that trains is in fp32, and may hand attention fp32 queries beside 16-bit values.
        if stream != torch.float32 and any(x.dtype == torch.float32 for x in layer.parameters() if x.ndim != 2):
            stack.enter_context(autocast_to(device, dtype))
        yield


class _FakeMixture(nn.Module):
    """Stands in for a mixture. Rounding may send a token to another expert, and no tolerance allows for that."""

    experts = None

    def __init__(self, returns_pair: bool) -> None:
        super().__init__()
        self.returns_pair = returns_pair

    def forward(self, x: Tensor, *_: Tensor) -> Any:
        y = x.roll(1, -1).tanh()
        return (y, None) if self.returns_pair else y


@contextmanager
def _swapped(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before, table[name] = table[name], value
    try:
        yield
    finally:
        table[name] = before


def _is_as_accurate(ours: list[Tensor], theirs: list[Tensor], exact: list[Tensor]) -> bool:
    """Whether the fused results are about as near to the fp32 results as the model's own are."""
    errors = [[(value - best).norm() for value in pair] for best, *pair in zip(exact, ours, theirs, strict=True)]
    return all(our_error <= 1.5 * their_error < torch.inf for our_error, their_error in errors)


class _LayerTest:
    """Runs two rows through a layer, fused and by its own code, and compares the outputs and the input's gradient."""

    def __init__(self, decoder: TextDecoder, family: Family, index: int) -> None:
        self.decoder, self.family, self.layer, config = decoder, family, decoder.layers[index], decoder.config
        self.dtype, device = matmul_dtype(decoder), running_device(self.layer)
        self.window, self.rope = family.window(config, index), rope_of_layer(decoder, index)
        self.is_recurrent = family.mixer(self.layer) is not family.attention
        make = Samples(device, decoder.compute.stream(decoder.embed_tokens.weight.dtype, self.dtype, fused=False))
        rows = [min(row, config.indexer_budget) for row in _ROW_LENGTHS] if family.picks_keys else _ROW_LENGTHS
        self.layout = Layout.of(rows, device)
        tokens, width = self.layout.tokens, config.hidden_size * (config.hc_count if family.connections else 1)
        self.x, self.grad, self.make = make.normal(tokens, width).requires_grad_(), make.normal(tokens, width), make
        self.side, self.keys = None, []
        if family.side_input == "per_layer_inputs" and needs_side_input(decoder, family):
            self.side = make.normal(tokens, decoder.hidden_size_per_layer_input)
        elif getattr(self.layer, "ple", None) is not None:
            self.side = make.integers(config.vocab_size, tokens)
        if reuses_keys(family, self.layer):
            mixer = self.layer.self_attn
            shape = tokens, config.num_attention_heads // mixer.num_key_value_groups, mixer.head_dim
            # This family does not scale its attention scores, so the keys are made small.
            self.keys = [make.normal(*shape) / mixer.head_dim**0.5, make.normal(*shape)]

    def passes(self) -> bool:
        """Whether the results agree. A recurrent layer in 16 bits may try three random inputs.

        A head of the delta rule may give almost zero, and its norm then magnifies the rounding. A real fault fails
        on every input.
        """
        for _ in range(3 if self.is_recurrent and self.dtype != torch.float32 else 1):
            if self._input_passes():
                return True
            self.x = self.make.normal(*self.x.shape).requires_grad_()
        return False

    def _input_passes(self) -> bool:
        layer, family = self.layer, self.family
        # Where fla is installed, the model's own delta rule is fla's. It rounds fp32, and may have no backward pass.
        through_fla = self.is_recurrent and not self.x.is_cpu and "fla" in sys.modules
        try:
            theirs = self._theirs(self.x.dtype, self.dtype)
        except RuntimeError:
            if not through_fla:
                raise
            self.x.requires_grad_(False)
            theirs = self._theirs(self.x.dtype, self.dtype)
        if self.dtype == torch.float32:
            return agree(self._ours(), theirs, torch.float16 if through_fla else self.dtype)
        if agree(self._ours(), theirs, self.dtype):
            return True
        with ExitStack() as stack:
            if has_dense_and_experts(layer) or is_mixture(family, layer):
                name = "experts" if has_dense_and_experts(layer) else family.mlp.block
                token = self.grad[None, :1, : self.decoder.config.hidden_size].to(self.dtype, copy=True)
                with torch.no_grad(), autocast_to(self.x.device, self.dtype):
                    returns_pair = name != "experts" and isinstance(own_children(layer)[name](token), tuple)
                stack.enter_context(_swapped(own_children(layer), name, _FakeMixture(returns_pair)))
            ours, theirs = self._ours(), self._theirs(self.x.dtype, self.dtype)
            if agree(ours, theirs, self.dtype):
                return True
            # On an fp32 stream the model's own attention is in fp32, unlike ours, so compare with a 16-bit one too.
            others = [theirs] if self.x.dtype == self.dtype else [theirs, self._theirs(self.dtype, self.dtype)]
            # Sharp attention magnifies rounding on both sides, so ask which is nearer to fp32.
            stack.enter_context(self.decoder.compute.switched_to(torch.float32))
            if self.is_recurrent:
                weights = own_parameters(convolution_of(family, getattr(layer, family.mixer(layer).block)))
                for name in [name for name, weight in weights.items() if weight is not None]:
                    stack.enter_context(_swapped(weights, name, weights[name].float()))
            exact = self._theirs(torch.float32, torch.float32)
        return any(_is_as_accurate(ours, other, exact) for other in others)

    def _with_gradient(self, out: Tensor, *others: Tensor) -> list[Tensor]:
        return [out, *others, *(torch.autograd.grad(out, self.x, self.grad.to(out)) if self.x.requires_grad else ())]

    def _ours(self) -> list[Tensor]:
        angles = angles_of(rotary_of(self.decoder), self.rope, self.layout)
        flat = FlatContext(self.layout, self.dtype, angles, self.window)
        with autocast_to(self.x.device, None):
            result = run_layer(self.layer, self.family, flat, self.x, self.side, *self.keys)
            return self._with_gradient(*result if isinstance(result, tuple) else [result])

    def _theirs(self, stream: torch.dtype, dtype: torch.dtype) -> list[Tensor]:
        ends = self.layout.bounds.tolist()
        rows = [self._their_row(slice(*pair), stream, dtype) for pair in itertools.pairwise(ends)]
        return self._with_gradient(*map(torch.cat, zip(*rows, strict=True)))

    def _their_row(self, tokens: slice, stream: torch.dtype, dtype: torch.dtype) -> list[Tensor]:
        layer, family, row = self.layer, self.family, self.x[None, tokens].to(stream)
        positions, rotary = torch.arange(row.shape[1], device=row.device)[None], rotary_of(self.decoder)
        # A multimodal RoPE takes a position along each of an image's three axes.
        along = positions.expand(3, -1, -1) if hasattr(rotary, "mrope_section") else positions
        given = {
            "attention_mask": self._mask(row),
            "position_embeddings": rotary(row, along, *filter(None, [self.rope])),
        }
        if "position_ids" in parameter_names(layer):
            given["position_ids"] = positions
        if self.side is not None:
            side = self.side[None, tokens]
            given |= {"per_layer_input": side.to(stream)} if side.is_floating_point() else {"ple_input_ids": side}
        shared: dict[str, Any] = {}
        if family.shares_keys:
            given["shared_kv_states"] = shared
            shared[layer.self_attn.layer_type] = [x[None, tokens].transpose(1, 2).to(stream) for x in self.keys]
        with _own_dtypes(self.decoder, layer, stream, dtype):
            out = layer(row, **given)[0]
        exported = shared[layer.self_attn.layer_type] if exports_keys(family, layer) else ()
        return [out, *(x[0].transpose(0, 1) for x in exported)]

    def _mask(self, row: Tensor) -> Tensor | None:
        # Flash attention takes no such mask, and is causal by itself.
        if self.is_recurrent or "flash" in attention_implementation(self.decoder.config):
            return None
        if self.family.picks_keys:
            return sparse_mask(self.layer.self_attn, row)
        positions = torch.arange(row.shape[1], device=row.device)
        distance = positions[:, None] - positions
        hidden = (distance < 0) | (distance >= (self.window or len(positions)))
        return row.new_zeros(1, 1, *hidden.shape).masked_fill_(hidden, torch.finfo(row.dtype).min)
