"""The kernels that only some recipes or models call. Each serves every size."""

from typing import Any

from anytune.ops.adamw8bit import adamw8bit_
from anytune.ops.clamped import clamped_backward, clamped_forward
from anytune.ops.dispatch import Op
from anytune.ops.dropout import masked
from anytune.ops.inventory import Uses
from anytune.ops.magnitudes import scale_columns, scale_columns_backward


def method_uses(dropout: bool = True, dora: bool = True, optimizer: str = "adamw8bit", clamped: bool = True) -> Uses:
    """By default, all of them."""
    used: dict[Op[..., Any], bool] = {
        masked: dropout,
        scale_columns: dora,
        scale_columns_backward: dora,
        clamped_forward: clamped,
        clamped_backward: clamped,
        adamw8bit_: optimizer == "adamw8bit",
    }
    return {op: () for op, is_used in used.items() if is_used}
