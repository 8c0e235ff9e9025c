"""How queries, keys and values lie side by side in the rule's input."""

from dataclasses import dataclass

from torch import Tensor

# Added to the squared length of a query or a key.
EPS = 1e-6


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def width(self) -> int:
        return 2 * self.keys + self.values

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of [tokens, width], each [tokens, heads, dim]."""
        q, k, v = qkv.split([self.keys, self.keys, self.values], dim=1)
        return (
            q.unflatten(1, (-1, self.key_dim)),
            k.unflatten(1, (-1, self.key_dim)),
            v.unflatten(1, (-1, self.value_dim)),
        )
