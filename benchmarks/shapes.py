"""The sizes of well-known models, for benchmarks that need no download."""

from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig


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

    def config(self, context: int, **more: Any) -> LlamaConfig:
        return LlamaConfig(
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


SHAPES = {
    "tiny": Shape(2, 64, 128, 4, 2, 16, 331, tied=False),
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "qwen3-0.6b": Shape(28, 1024, 3072, 16, 8, 128, 151936, tied=True),
    "llama3-8b": Shape(32, 4096, 14336, 32, 8, 128, 128256, tied=False),
}
