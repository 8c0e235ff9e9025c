"""One case for each method: the base's config, the recipe's keys, and PEFT's options for the same adapter."""

import copy
import warnings
from typing import NamedTuple

from tests import oracle

GPT2 = {
    "family": "gpt2",
    "head_dim": ...,
    "num_key_value_heads": ...,
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "attn_pdrop": 0,
}
TIED, BIASES = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
ENDS, TABLES = ["embed_tokens", "lm_head", "q_proj"], ["embed_tokens", "lm_head"]
_OURS = {"target_modules": "targets", "use_rslora": "rslora"}


class Case(NamedTuple):
    base: dict
    peft: dict
    quantize: str = "none"

    @property
    def keys(self):
        keys = {_OURS.get(key, key): value for key, value in self.peft.items() if key != "use_dora"}
        return keys | {"method": "dora" if self.peft.get("use_dora") else "lora"}

    def adapter(self, base, folder):
        with warnings.catch_warnings(action="ignore"):
            # PEFT changes the lists that it is given, and cases share them.
            return oracle.save_adapter(base, folder, **copy.deepcopy(self.peft))

    def oracle(self, base, adapter):
        with warnings.catch_warnings(action="ignore"):
            return oracle.adapted_model(base, adapter, nf4=self.quantize == "nf4")


CASES = {
    "rslora": Case({}, {"use_rslora": True}),
    "dora": Case(BIASES, {"use_dora": True}),
    "dora on nf4": Case({}, {"use_dora": True, "use_rslora": True}, "nf4"),
    "dora on conv1d": Case(GPT2, {"use_dora": True, "bias": "lora_only"}),
    "embedding and head": Case({"pad_token_id": 2}, {"target_modules": ENDS}),
    "dora on a scaled, tied embedding": Case({"family": "gemma2"}, {"target_modules": ENDS, "use_dora": True}),
    "whole tables": Case({}, {"modules_to_save": TABLES}, "nf4"),
    "whole tables that were tied": Case(TIED, {"modules_to_save": TABLES}),
    "a whole head that was tied": Case(TIED, {"modules_to_save": ["lm_head"]}),
    "whole norms and an mlp": Case({"family": "qwen3"}, {"modules_to_save": ["norm", "q_norm", "layers.0.mlp"]}),
    "all biases": Case(BIASES, {"bias": "all", "target_modules": ["q_proj", "down_proj"]}, "nf4"),
    "some biases": Case(BIASES, {"bias": "lora_only", "target_modules": ["q_proj", "down_proj"]}),
    "biases and whole layer norms": Case(GPT2, {"bias": "all", "modules_to_save": ["ln_f", "wpe"]}),
}
# Only PEFT makes these.
FOREIGN = {
    "tables that stay tied": Case(TIED, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "dora with ranks that differ": Case({}, {"use_dora": True, "rank_pattern": {"k_proj": 3, "up_proj": 17}}),
}
