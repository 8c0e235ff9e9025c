"""anytune's fused operations, as differentiable functions. They are provisional, and may change in any release.

Each computes in its first argument's dtype, whatever autocast says, and changes none of its arguments.
The submodules are private: each holds an op's plain form, which is its reference and its fallback, and its gradient.
"""

from anytune.ops.functional import (
    attention,
    cross_entropy,
    geglu,
    linear_cross_entropy,
    lora_linear,
    rms_norm,
    rope,
    swiglu,
)

__all__ = ["attention", "cross_entropy", "geglu", "linear_cross_entropy", "lora_linear", "rms_norm", "rope", "swiglu"]
