"""Compiles a launch for a device that need not be present, and checks it against that device's limits.

Triton's compiler does not check those limits: it builds a kernel of 2,048 threads without complaint.
"""

from typing import Any

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from anytune.errors import first_line
from anytune.hardware.device import Device
from anytune.kernels.triton.launch import why_launch_fails


def compile_launch(
    device: Device, kernel: Any, args: tuple[Any, ...], constants: dict[str, Any], options: dict[str, int]
) -> dict[str, Any]:
    assert device.triton_target is not None
    target = GPUTarget(*device.triton_target, device.warp_size)
    try:
        built = triton.compile(_specialised(kernel, args, constants), target=target, options=dict(options)).metadata
    except Exception as error:  # The compiler's stages each have their own errors.
        failure = f"it does not compile: {first_line(error.__cause__ or error)}"
        return {"kernel": kernel.__name__, "threads": None, "shared_bytes": None, "failure": failure}
    threads = built.num_warps * built.warp_size
    failure = why_launch_fails(device, threads, built.shared)
    return {"kernel": kernel.__name__, "threads": threads, "shared_bytes": built.shared, "failure": failure or None}


def _specialised(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    """Specialise a kernel as a real launch does: an integer 1 becomes a constant, and multiples of 16 are marked."""
    fixed: dict[Any, Any] = dict(constants)
    attributes = {}

    def type_of(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, tuple):
            return tuple(type_of(each, (*path, index)) for index, each in enumerate(value))
        if value is None or (isinstance(value, int) and value == 1):
            fixed[path] = value
            return "constexpr"
        number = value.data_ptr() if isinstance(value, Tensor) else value
        if isinstance(number, int) and number % 16 == 0:
            attributes[path] = [["tt.divisibility", 16]]
        return mangle_type(value)

    types = dict(zip(kernel.arg_names, type_of(args, ()), strict=False))
    return ASTSource(kernel, {name: types.get(name, "constexpr") for name in kernel.arg_names}, fixed, attributes)
