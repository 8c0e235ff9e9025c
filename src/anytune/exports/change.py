"""What one weight of the trained model has beyond its base's.

It is read from the model's layers and shares no code with the merge, so that it can check the merge.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.models.loading.stored import Blockwise
from anytune.nn.embedding import AdaptableEmbedding
from anytune.nn.linear import AdaptableLinear
from anytune.nn.parameters import AdaptableParameters, lies_turned
from anytune.nn.token_rows import token_adapter_of


@dataclass(frozen=True)
class Change:
    # Rows that take the place of the weight's, by their number.
    rows: dict[int, Tensor] = field(default_factory=dict)
    # With `scale`, their product is added to the weight as it is stored.
    factors: tuple[Tensor, Tensor] | None = None
    scale: float = 0.0
    # DoRA's length for each row, or for each column if the weight is `transposed`.
    magnitude: Tensor | None = None
    transposed: bool = False
    # It takes the place of the base's, before all of the above.
    whole: Tensor | None = None

    @classmethod
    def of(cls, layer: Any, transposed: bool = False) -> "Change":
        change = cls(transposed=transposed or isinstance(layer, AdaptableEmbedding))
        if (tokens := token_adapter_of(layer)) is not None:
            rows = tokens.trainable_tokens_delta.detach().cpu()
            change = replace(change, rows=dict(zip(tokens.token_ids, rows, strict=True)))
        if not isinstance(layer, (AdaptableLinear, AdaptableEmbedding)) or (adapter := layer.adapter()) is None:
            return change
        a, b = adapter.a.detach().cpu(), adapter.b.detach().cpu()
        magnitude = None if adapter.magnitude is None else adapter.magnitude.detach().cpu()
        factors = (a.T, b.T) if change.transposed else (b, a)
        return replace(change, factors=factors, scale=adapter.scale, magnitude=magnitude)

    @classmethod
    def of_parameters(cls, model: Any) -> dict[str, "Change"]:
        """By name, of the bare ones that have adapters."""
        changes = {}
        for path, module in model.named_modules():
            for name in module.adapted_parameters if isinstance(module, AdaptableParameters) else ():
                a, b = (matrix.detach().cpu() for matrix in (module.adapter(name).a, module.adapter(name).b))
                factors = (a.mT, b.mT) if lies_turned(module, a.ndim) else (b, a)
                changes[f"{path}.{name}"] = cls(factors=factors, scale=module.adapter(name).scale)
        return changes

    @property
    def is_none(self) -> bool:
        return not self.rows and self.factors is None and self.whole is None

    def replaced(self, start: int, base: Tensor) -> Tensor:
        """`base`, the weight's rows from `start` on, before the adapter's matrices act on it."""
        own = base if self.whole is None else torch.atleast_1d(self.whole)[start : start + len(base)]
        block = own.to("cpu", torch.float32, copy=True)
        for number, row in self.rows.items():
            if 0 <= number - start < len(block):
                block[number - start] = row
        return block

    def on(self, base: Blockwise) -> Blockwise:
        return Blockwise(base.shape, torch.float32, lambda: self._blocks(base))

    def _blocks(self, base: Blockwise) -> Iterator[Tensor]:
        if self.magnitude is None:
            yield from (block for _, block in self._updated(base))
        elif self.transposed:
            partial = [torch.linalg.vector_norm(x, dim=0, dtype=torch.float64) for _, x in self._updated(base)]
            lengths = torch.linalg.vector_norm(torch.stack(partial), dim=0).clamp(min=1e-30)
            yield from ((block / lengths * self.magnitude).float() for _, block in self._updated(base))
        else:
            for start, block in self._updated(base):
                yield (
                    F.normalize(block.double(), eps=1e-30) * self.magnitude[start : start + len(block), None]
                ).float()

    def _updated(self, base: Blockwise) -> Iterator[tuple[int, Tensor]]:
        for start, stored in base.numbered():
            block = self.replaced(start, stored)
            if self.factors is not None and block.ndim == 3:
                block.baddbmm_(*(factor[start : start + len(block)] for factor in self.factors), alpha=self.scale)
            elif self.factors is not None:
                block.addmm_(self.factors[0][start : start + len(block)], self.factors[1], alpha=self.scale)
            yield start, block
