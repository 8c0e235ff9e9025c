"""Runs the head of TRL's `SFTTrainer` in int16. TRL itself is never imported.

TRL gives the model a `forward` that multiplies by the head's weight in plain PyTorch, three times for every position.
Ours takes only the positions that have a label, and multiplies twice.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor

from anytune.hardware.device import describe
from anytune.hardware.self_tests import agree
from anytune.model_types import CausalLM
from anytune.models.linears import compute_of
from anytune.models.own_layers import probe_batch, why_self_test_fails
from anytune.nn.foreign import projection_of
from anytune.nn.instances import evaluating
from anytune.nn.sharders import is_sharded
from anytune.notices import notify_once
from anytune.ops.layout import even_slices
from anytune.ops.losses import chunk_rows, cross_entropy_, labelled_positions
from anytune.ops.projection import Joined, project

_IGNORED = -100
# The arguments that go on to the decoder. A call with any other runs TRL's head.
_FOR_DECODER = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


def replace_head_of(trainer: Any, model: CausalLM) -> None:
    """Put our head in front of TRL's, if the model computes in int16 and both give the same results."""
    # Other losses read further outputs of TRL's head, or the entropy's gradient.
    is_sft = type(trainer).compute_loss.__module__ == "trl.trainer.sft_trainer"
    theirs = getattr(vars(model).get("forward"), "__func__", None)
    if not (is_sft and theirs and compute_of(model).int16) or is_sharded(model) or _plain_head(model) is None:
        return
    output_types: list[type] = []

    @torch.no_grad()
    def matches(model: CausalLM) -> bool:
        input_ids = probe_batch(model, 12).input_ids.view(2, 6)
        labels = input_ids.masked_fill(input_ids % 3 == 0, _IGNORED)
        expected = theirs(model, input_ids=input_ids, labels=labels, fused_lm_head=True)
        output_types.append(type(expected))
        ours = _outputs(model, cast(Joined, _plain_head(model)), labels, {"input_ids": input_ids})
        return ours.keys() == expected.keys() and agree(ours.values(), map(expected.get, ours), torch.float32)

    with evaluating(model):
        if failure := why_self_test_fails(matches, model):
            notify_once(f"TRL's own head runs, in fp32 and more slowly, since anytune's is off: {failure}.")
        else:
            vars(model)["forward"] = MethodType(_in_front_of(theirs, output_types[0]), model)


def _in_front_of(theirs: Callable[..., Any], output_type: type) -> Callable[..., Any]:
    # Trainer and generate read the signature.
    @functools.wraps(theirs)
    def forward(self: CausalLM, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        is_asked, labels = given.pop("fused_lm_head", False), given.pop("labels", None)
        is_usual = is_asked and labels is not None and not args and given.keys() <= _FOR_DECODER
        head = _plain_head(self) if is_usual and compute_of(self).int16 else None
        if head is None or torch.is_inference_mode_enabled():
            return theirs(self, *args, **kwargs)
        return output_type(**_outputs(self, head, labels, given))

    return forward


def _plain_head(model: CausalLM) -> Joined | None:
    """The head, if it is on a CPU and the logits are just a multiple of a frozen matrix's product."""
    transform, projection = model.logit_transform, projection_of(model.get_output_embeddings())
    if projection is None or projection.bias is not None or transform is None or transform.cap:
        return None
    # TRL adds an expert-balancing loss.
    is_balanced = getattr(model.config.get_text_config(), "output_router_logits", False)
    head = Joined([projection], torch.float32)
    return None if head.parameters or is_balanced or projection.weight.device.type != "cpu" else head


def _outputs(model: CausalLM, head: Joined, labels: Tensor, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """The fields of TRL's output. All but the loss have a value for each next token, which is 0 if it has no label."""
    hidden = model.base_model(**arguments | {"use_cache": False}).last_hidden_state[:, :-1]
    mask, targets = labels[:, 1:] != _IGNORED, labelled_positions(labels[:, 1:], head.widths[0], _IGNORED)[1]
    scores = _score(hidden[mask].float(), head, targets, model.logit_transform.scale)
    outputs = {name: x.new_zeros(mask.shape).masked_scatter(mask, x) for name, x in scores.items()}
    return {"loss": -scores["log_probs"].sum() / max(len(targets), 1), **outputs, "label_mask": mask}


def _score(hidden: Tensor, head: Joined, targets: Tensor, scale: float) -> dict[str, Tensor]:
    """Scores each target from `hidden` [positions, width]. A position's gradient is made while its logits exist."""
    fixed = hidden.detach()
    losses, grads, is_top1 = (
        fixed.new_empty(len(fixed)),
        torch.empty_like(fixed),
        torch.empty_like(targets, dtype=torch.bool),
    )
    for rows in even_slices(len(fixed), chunk_rows(describe(fixed.device))):
        with torch.enable_grad():
            product = project(x := fixed[rows].requires_grad_(), head, torch.float32)
        logits = product.detach()
        is_top1[rows] = logits.gather(1, targets[rows, None])[:, 0] == logits.amax(1)
        losses[rows] = cross_entropy_(logits, targets[rows], scale, 0.0, 1.0)
        (grads[rows],) = torch.autograd.grad(product, x, logits)
        # Otherwise this chunk would still be held while the next is made.
        del product, logits
    return {
        # The second term is zero, and carries the gradient.
        "log_probs": -losses - ((hidden - fixed) * grads).sum(1),
        # A position's gradient, times its input, is the expected logit less the target's.
        "entropy": losses - (fixed * grads).sum(1),
        "is_top1": is_top1,
    }
