"""One matrix for each expert, dense or quantised, in the forms that matmuls take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.ops.fp8 import Fp8Weight
from anytune.ops.matmul import Matrix, QuantizedWeight, reads_as_stored, transposed

Quantized = QuantizedWeight | Fp8Weight


@dataclass(frozen=True)
class Stack:
    """Views are made for each use, since a sharder may give a parameter other memory between forward and backward."""

    # [count, rows, columns], or quantised as one matrix of [count * rows, columns].
    stored: Tensor | Quantized
    count: int
    # Each matrix lies [in, out], and not as a linear layer's.
    is_turned: bool = False

    @classmethod
    def of_packed(cls, weight: Quantized, count: int, is_turned: bool) -> "Stack":
        """Its bytes have one dimension, so that PEFT refuses them instead of adapting them as a matrix."""
        return cls(replace(weight, packed=weight.packed.flatten()), count, is_turned)

    @property
    def T(self) -> "Stack":
        return replace(self, is_turned=not self.is_turned)

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        rows, columns = self.stored.shape[-2:]
        return rows if isinstance(self.stored, Tensor) else rows // self.count, columns

    @property
    def features(self) -> tuple[int, int]:
        """(out, in)."""
        rows, columns = self._matrix_shape
        return (columns, rows) if self.is_turned else (rows, columns)

    def bytes_to_decode(self, dtype: torch.dtype) -> int:
        """What `whole` allocates."""
        (out, inner), is_ready = self.features, isinstance(self.stored, Tensor) and self.stored.dtype == dtype
        return 0 if is_ready else self.count * out * inner * dtype.itemsize

    def whole(self, dtype: torch.dtype, reference: bool = False) -> Tensor:
        """[count, in, out]."""
        if isinstance(stored := self.stored, Tensor):
            dense = stored.to(dtype)
        else:
            dense = stored.decode_into(stored.packed.new_empty(stored.shape, dtype=dtype), reference)
            dense = dense.view(self.count, *self._matrix_shape)
        return dense if self.is_turned else dense.mT

    def part(self, start: int, stop: int) -> "Stack":
        """A range of the experts."""
        if isinstance(self.stored, Tensor):
            return replace(self, stored=self.stored[start:stop], count=stop - start)
        rows = self.stored.rows(start * self._matrix_shape[0], stop * self._matrix_shape[0])
        stored = rows.unflatten(0, (stop - start, -1)) if isinstance(rows, Tensor) else rows
        return replace(self, stored=stored, count=stop - start)

    def matrix(self, index: int, dtype: torch.dtype) -> Matrix:
        """One expert's, [in, out]. It is as stored wherever `multiply` reads that."""
        if isinstance(stored := self.stored, Tensor):
            own: Tensor | Quantized = stored[index]
        else:
            rows = self._matrix_shape[0]
            own = stored.rows(index * rows, (index + 1) * rows)
        if isinstance(own, Fp8Weight) or not (isinstance(own, Tensor) or reads_as_stored(own, dtype)):
            own = own.decode_into(empty(own.packed, own.shape, dtype))
        return own if self.is_turned else transposed(own)
