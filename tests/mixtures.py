"""Tiny mixtures of experts, and adapters on them."""

import json
import warnings

import safetensors.torch
import torch
from peft import PeftModel, get_peft_model_state_dict

from tests import oracle

_ROUTED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    # Its first layer is dense, with projections of the same names as the experts'.
    "qwen3_moe": {"family": "qwen3_moe", **_ROUTED, "mlp_only_layers": [0], "num_hidden_layers": 3},
    "mixtral": {"family": "mixtral", "num_local_experts": 3},
    # Both its stacks are square or nearly, so a missing transpose would show only in the values.
    "gpt_oss": {
        "family": "gpt_oss",
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "sliding_window": 7,
    },
    "qwen2_moe": {"family": "qwen2_moe", **_ROUTED, "shared_expert_intermediate_size": 24},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# PEFT's options. Its `all-linear` takes in the experts, at two ranks, and the router.
ADAPTERS = {
    "qwen3_moe": {"target_modules": "all-linear"},
    "mixtral": {"target_modules": "all-linear", "use_rslora": True},
    "gpt_oss": {
        "target_modules": ["q_proj", "v_proj"],
        "target_parameters": [*STACKS, "router.weight"],
        "rank_pattern": {"experts.down_proj": 3},
        "alpha_pattern": {"layers.1.mlp.experts.gate_up_proj": 20},
    },
    "qwen2_moe": {"target_modules": [], "target_parameters": STACKS[:1]},
}
IDS = torch.tensor([[1, 5, 80, 2, 270, 2, 1, 40, 17, 300, 9]])


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(input_ids=ids.to(model.device)).logits.cpu()


def adapter(name, base, folder):
    with warnings.catch_warnings(action="ignore"):
        return oracle.save_adapter(base, folder, **json.loads(json.dumps(ADAPTERS[name])))


def loaded_by_peft(base, folder, nf4=False):
    """The base with the adapter on it, which must hold exactly the tensors of the file."""
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(oracle.base_model(base, nf4=nf4), folder, is_trainable=True).eval()
    stored, held = safetensors.torch.load_file(folder / "adapter_model.safetensors"), get_peft_model_state_dict(model)
    assert stored.keys() == held.keys()
    assert all(torch.equal(value, held[key]) for key, value in stored.items())
    return model
