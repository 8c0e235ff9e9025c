"""The sizes of well-known models, for benchmarks that need no download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

_CONTEXT = 2**17


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    family: str = "llama"

    def config(self, context: int, family: str = "llama", **more: Any) -> PreTrainedConfig:
        return AutoConfig.for_model(
            family,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            max_position_embeddings=context,
            **more,
        )

    def save_random(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        """Save a model of the shape's own family, drawn on `device`, with a tokenizer of single bytes."""
        config = self.config(_CONTEXT, self.family, pad_token_id=0, bos_token_id=1, eos_token_id=2)
        torch.manual_seed(0)
        with device:
            AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder, max_shard_size="2GB")
        special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
        tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
        backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


SHAPES = {
    "tiny": Shape(2, 64, 128, 4, 2, 16, 331, tied=False),
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "qwen3-0.6b": Shape(28, 1024, 3072, 16, 8, 128, 151936, tied=True, family="qwen3"),
    "llama3-8b": Shape(32, 4096, 14336, 32, 8, 128, 128256, tied=False),
}
