"""Lets a module's own code run in 16 bits on weights that train in fp32."""

import copy
from typing import Any

import torch
from torch import Tensor


class ComputesAsFrozen:
    """For our linear layers, which follow their weight's dtype where no precision is set."""

    # It is empty. As a buffer, it follows `model.to(dtype)` as the frozen weight would have.
    like_frozen: Tensor

    def stored_dtype(self) -> torch.dtype:
        return self.like_frozen.dtype


class CastsMasters:
    """For modules that our ops do not stand in for, such as experts. Gradients flow back through the cast."""

    # By name, the dtype that each master had while it was frozen.
    frozen_dtypes: dict[str, torch.dtype]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if self.compute.precision == torch.float32 or (first is not None and first.dtype == torch.float32):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        narrow = copy.copy(self)
        vars(narrow).update({name: getattr(self, name).to(dtype) for name, dtype in self.frozen_dtypes.items()})
        return super(CastsMasters, narrow).forward(*args, **kwargs)  # type: ignore[misc]
