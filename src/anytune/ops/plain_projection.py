"""A linear layer's tensors, and the plain form of what it computes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.ops.adapters import Adapter
from anytune.ops.dora import inverse_norms
from anytune.ops.replaced_rows import ReplacedRows
from anytune.ops.weights import DecodeBuffers, Weight


@dataclass(frozen=True)
class Projection:
    """A linear layer's tensors, read from its module for one call so that they cannot go stale."""

    weight: Weight  # [out, in]
    bias: Tensor | None = None
    adapter: Adapter | None = None
    buffers: DecodeBuffers | None = None
    # Only a head has them. Its weight is dense, and it is never joined with another projection.
    rows: ReplacedRows | None = None


def project_reference(x: Tensor, projection: Projection) -> Tensor:
    weight, bias, adapter, rows = projection.weight, projection.bias, projection.adapter, projection.rows
    dense = weight if isinstance(weight, Tensor) else weight.decode_into(x.new_empty(weight.shape), reference=True)

    def base(x: Tensor, bias: Tensor | None) -> Tensor:
        y = F.linear(x, dense.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if rows is None:
            return y
        own_bias = None if bias is None else bias[rows.ids].to(rows.values.dtype)
        return y.index_copy(-1, rows.ids, F.linear(x.to(rows.values.dtype), rows.values, own_bias).to(y.dtype))

    y = base(x, bias)
    if adapter is None:
        return y
    dropped = F.dropout(x.to(adapter.a.dtype), adapter.dropout)
    update = F.linear(F.linear(dropped, adapter.a), adapter.b) * adapter.scale
    if adapter.magnitude is not None:
        factors = adapter.magnitude * inverse_norms(dense, dense, adapter, rows, None, torch.float32)
        unbiased = base(dropped.to(x.dtype), None) if adapter.dropout or bias is not None else y
        update = (factors - 1) * unbiased + factors * update
    return (y + update).to(x.dtype)
