"""anytune's fused operations, as differentiable functions. They are provisional, and may change in any release.

Each computes in its first argument's dtype, whatever autocast says, and changes none of its arguments.
The submodules are private. Each holds an op's gradient and its plain form: the same op in plain PyTorch, which is the
reference that a kernel is tested against, and the fallback where there is no kernel.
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
