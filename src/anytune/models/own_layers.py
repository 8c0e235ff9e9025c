"""Runs any causal LM through its own layers, and probes what is safe to do around them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.hardware.device import describe
from anytune.hardware.self_tests import agree, attempt
from anytune.images.files import EncodedImage
from anytune.images.spans import ImageSpan
from anytune.internals import attention_implementation
from anytune.model_types import CausalLM, TextDecoder
from anytune.models.linears import compute_of, matmul_dtype
from anytune.models.rotary import depends_on_length
from anytune.models.vision import TOKEN_TYPES, known_vision, vision_of
from anytune.nn.instances import parameter_names, running_device
from anytune.nn.linear import FastLinear
from anytune.nn.recompute import replay_dropout
from anytune.ops.layout import FlatBatch, Layout, rounded_size
from anytune.ops.losses import LogitTransform


def padded_inputs(model: CausalLM, batch: FlatBatch, rounds: bool = False) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments for the right-padded rows, and the flattened position that predicts each label.

    With `rounds`, rows are padded to one of a few widths where the device's attention compiles each shape.
    """
    layout, width = batch.layout, batch.layout.longest
    if rounds and describe(layout.bounds.device).sdpa_compiles_each_shape:
        context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        width = max(min(rounded_size(width), context or width), width)
    places = layout.bounds[:-1, None] + torch.arange(width, device=layout.bounds.device)
    is_token = places < layout.bounds[1:, None]
    input_ids = batch.input_ids[places * is_token] * is_token
    arguments = {"input_ids": input_ids, "attention_mask": is_token.long(), "use_cache": False}
    if model.config.model_type == "molmo2":
        # In training, Molmo 2 insists on being told which tokens are an image's.
        arguments["mm_token_type_ids"] = torch.zeros_like(input_ids)
    if layout.images is not None:
        (spans,) = layout.images.spans
        arguments |= known_vision(model).own_arguments(input_ids, spans)
    rows = torch.bucketize(batch.label_positions, layout.bounds[1:].long(), right=True)
    return arguments, rows * width + layout.positions[batch.label_positions]


def single_rows(batch: FlatBatch) -> list[FlatBatch]:
    """A batch for each row, for a model that cannot take padding. The rows must share no prefix."""
    layout = batch.layout
    if len(layout.lengths) == 1:
        return [batch]
    counts = torch.searchsorted(batch.label_positions, layout.bounds.long()).diff().tolist()
    positions = layout.positions[batch.label_positions].split(counts)
    images = layout.images.spans if layout.images else [()] * len(counts)
    rows = zip(batch.input_ids.split(list(layout.lengths)), images, positions, batch.labels.split(counts), strict=True)
    return [FlatBatch(ids, Layout.of([len(ids)], ids.device, images=[spans]), *rest) for ids, spans, *rest in rows]


def label_logits(model: CausalLM, batch: FlatBatch, rounds: bool = False) -> Tensor:
    """The model's own logits at each position that predicts a label."""
    arguments, places = padded_inputs(model, batch, rounds)
    logits = model(**arguments).logits
    return logits.flatten(0, 1).index_select(0, places.to(logits.device))


def label_hidden_states(model: CausalLM, batch: FlatBatch, rounds: bool = False) -> Tensor:
    """The head's input at each position that predicts a label. The head itself runs on one position a row."""
    taken = []

    def take(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        taken.append(inputs[0])
        return (inputs[0][:, :1].detach(),)

    arguments, places = padded_inputs(model, batch, rounds)
    with model.get_output_embeddings().register_forward_pre_hook(take):
        model(**arguments)
    (hidden,) = taken
    return hidden.flatten(0, 1).index_select(0, places.to(hidden.device))


def vocabulary_sizes(model: CausalLM) -> tuple[int, int]:
    """How many tokens the embedding takes, and how many the head predicts. The head may lack some, such as images'."""
    embedding = model.get_input_embeddings()
    # A sharder may have emptied the weight.
    embedded = getattr(embedding, "num_embeddings", None) or len(embedding.weight)
    return embedded, getattr(model.get_output_embeddings(), "out_features", embedded)


def probe_batch(model: CausalLM, *lengths: int) -> FlatBatch:
    """Rows of ordinary tokens, in which every position of the first row has a label."""
    device = running_device(model.get_input_embeddings())
    size = min(vocabulary_sizes(model))
    input_ids = (torch.arange(sum(lengths), device=device) * 7 + 11) % size
    positions = torch.arange(lengths[0], device=device)
    return FlatBatch(input_ids, Layout.of(lengths, device), positions, input_ids[positions])


def why_self_test_fails(test: Callable[[CausalLM], bool], model: CausalLM) -> str:
    """Why a comparison of two ways to run the model fails, or "" if it passes. int16 is off meanwhile."""
    with compute_of(model).without_int16():
        return attempt(test, model).failure


def runs(model: CausalLM) -> bool:
    """A self-test that the model runs at all. It fails only by raising."""
    model(input_ids=probe_batch(model, 4).input_ids[None], use_cache=False)
    return True


@torch.no_grad()
def _read_logit_transform(model: CausalLM) -> LogitTransform:
    """The scale and soft cap that the model puts on its head's output, measured since configs name them variously."""

    def through_model(values: float) -> float:
        def replace(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            return torch.full_like(output, values, dtype=torch.float32)

        with model.get_output_embeddings().register_forward_hook(replace):
            return label_logits(model, probe_batch(model, 2))[0, 0].item()

    tiny, huge = 2.0**-14, 2.0**30
    scale, limit = through_model(tiny) / tiny, through_model(huge)
    return LogitTransform(scale, limit if limit < huge * scale / 2 else 0.0)


def _ruled_out(logits: Tensor) -> Tensor:
    """Which logits a model has set to its dtype's lowest value. Beside those, any two tensors would seem to agree."""
    return logits < -6e4


@torch.no_grad()
def _head_is_separable(model: CausalLM, transform: LogitTransform) -> bool:
    """Whether the logits are just the transform of the head's output, for large values too."""
    head, batch = model.get_output_embeddings(), probe_batch(model, 3, 4)

    def amplify(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return output.float() * (100 / output.float().abs().amax(dim=-1, keepdim=True))

    with head.register_forward_hook(amplify):
        ours, own = transform(head(label_hidden_states(model, batch))), label_logits(model, batch)
    return not _ruled_out(own).any() and agree([ours], [own], matmul_dtype(model.get_decoder()))


@torch.no_grad()
def _padding_isolates_rows(model: CausalLM) -> bool:
    """Whether a row's logits stay the same when it is padded beside a longer row."""
    beside, alone = (label_logits(model, probe_batch(model, *lengths)) for lengths in ((5, 12), (5,)))
    beside, alone = (logits.masked_fill(_ruled_out(logits), 0) for logits in (beside, alone))
    return agree([beside], [alone], matmul_dtype(model.get_decoder()))


@torch.no_grad()
def images_attend_as_described(model: CausalLM) -> bool:
    """Whether an image's tokens see each other in the fused layers as they do under the model's own masks."""
    decoder, batch = model.get_decoder(), probe_batch(model, 12)
    ids, span = batch.input_ids, ImageSpan(EncodedImage.of(b""), 1, 1, 3, 6, ((0, 6),), (), 1)
    is_image = (batch.layout.positions >= span.start) & (batch.layout.positions < span.end)
    types = {name: is_image[None].long() for name in TOKEN_TYPES if name in parameter_names(model.base_model)}
    own = model.base_model(input_ids=ids[None], use_cache=False, **types).last_hidden_state[0]
    ours = decoder(flat_batch=replace(batch, layout=Layout.of([len(ids)], ids.device, images=[(span,)])))
    return agree([ours], [own], matmul_dtype(decoder))


def why_no_padding(model: CausalLM) -> str:
    """Why the model's own layers must take one row at a time, or "" if they can take a padded batch."""
    if vision_of(model) is not None:
        return "its own code is given one row's images at a time"
    if depends_on_length(model.config.get_text_config(decoder=True)):
        return "its RoPE depends on the longest row of a batch"
    failure = why_self_test_fails(_padding_isolates_rows, model)
    return f"a padded batch is off: {failure}" if failure else ""


@torch.no_grad()
def loss_is_next_token_cross_entropy(model: CausalLM) -> bool:
    """Whether the model's own loss is the one that the fused head computes."""
    input_ids = probe_batch(model, 6).input_ids[None]
    output = model(input_ids=input_ids, labels=input_ids, use_cache=False)
    expected = F.cross_entropy(output.logits[0, :-1].float(), input_ids[0, 1:].to(output.logits.device))
    return agree([output.loss.float()], [expected], matmul_dtype(model.get_decoder()))


def probe_head(model: CausalLM) -> tuple[LogitTransform | None, str]:
    """What the model does to its head's output; or None, and why the head cannot be fused with the loss."""
    if not isinstance(model.get_output_embeddings(), FastLinear):
        return None, "the model's head is not a linear layer"
    found = []

    def self_test(model: CausalLM) -> bool:
        found.append(_read_logit_transform(model))
        return _head_is_separable(model, found[0])

    failure = why_self_test_fails(self_test, model)
    return (None, f"the fused head is off: {failure}") if failure else (found[0], "")


def why_attention_is_quadratic(model: CausalLM | TextDecoder) -> str:
    """Why the memory of the model's own attention grows with the square of a row's length; "" if it does not."""
    device = describe(running_device(model.get_input_embeddings()))
    if attention_implementation(model.config.get_text_config(decoder=True)) == "eager":
        cause = "it is transformers' eager attention"
    elif not device.fused_sdpa:
        cause = f"torch has no fused SDPA for {device.architecture}"
    else:
        return ""
    return f"its memory grows with the square of a row's length, since {cause}"


def recompute_layers(model: CausalLM) -> None:
    """Turn on transformers' activation checkpointing, also for a model that trains in evaluation mode."""
    if not _recomputing_modules(model):
        _enable_checkpointing(model)
    # transformers checkpoints only a module in training mode, whose own dropout must then be turned off by its rates.
    for module in () if model.training else _recomputing_modules(model):
        module.training = True
        vars(module).update({name: 0.0 for name, x in vars(module).items() if "drop" in name and type(x) is float})


def _recomputing_modules(model: CausalLM) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]


def _enable_checkpointing(model: CausalLM) -> None:
    # transformers is renaming this method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # Only re-entrant checkpointing needs a gradient at the frozen embedding, which transformers has just asked for.
    model.disable_input_require_grads()
    replay_dropout(model, running_device(model.get_input_embeddings()))
