"""A pretended GPU that computes: a `PrivateUse1` back end whose memory is the host's, and whose kernels the CPU's.

torch treats its tensors as it does a GPU's, so a stray tensor of the host's raises. Each wait for the device is noted.
A process cannot unregister a back end, so only `pytest --pretend PROFILE` does this.
"""

import functools
import os
import traceback
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import anytune
from anytune.hardware import device as devices
from anytune.hardware import selection

NAME = "pretend"
aten, _ON_CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_PACKAGE = str(Path(anytune.__file__).parent)
# These only describe memory, so the CPU's kernel serves any device.
_VIEWS = (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor),
)
# The host needs a value of the device's for their result, or for its size.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}

# For each time that the host waited for the device, the functions of anytune's that were running, outermost first.
waits = []


def _note_wait():
    waits.append([frame.name for frame in traceback.extract_stack() if frame.filename.startswith(_PACKAGE)])


def _is_here(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _bind(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def _on_device(value):
    return _bind(torch._C._acc.create_empty_tensor((0,), value.dtype), value) if isinstance(value, Tensor) else value


def _in_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_here(value):
        return value
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    return host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())


def _run(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    indexes = name in ("index", "_index_put_impl_")
    indices = [x for x in args[1] if x is not None] if indexes else []
    # A GPU takes scalars and indices from the host, and waits for the copy of an index.
    if any(x.ndim and not _is_here(x) and not any(x is index for index in indices) for x in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {NAME} and cpu")
    needs_size = name == "repeat_interleave" and kwargs.get("output_size") is None
    if name in _READS or needs_size or any(x.dtype == torch.bool or not _is_here(x) for x in indices):
        _note_wait()
    hosts = {id(x): _in_host(x) for x in given}
    args, kwargs = tree_map(lambda x: hosts[id(x)] if isinstance(x, Tensor) else _in_host(x), (args, kwargs))
    # torch has turned the tensors that it made of Python's numbers back into numbers.
    pairs = zip(args, op._schema.arguments, strict=False)
    args = [torch.as_tensor(x) if str(argument.type) == "Tensor" else x for x, argument in pairs]
    result, originals = op(*args, **kwargs), {id(hosts[id(x)]): x for x in given}
    for x in given:
        # The op may have resized its output.
        if (host := hosts[id(x)]).shape != x.shape:
            _bind(x, host)
    return tree_map(lambda x: originals[id(x)] if id(x) in originals else _on_device(x), result)


def _copy(source, target, non_blocking=False):
    if _is_here(source) != _is_here(target):
        host = target if _is_here(source) else source
        if not (non_blocking and hasattr(host.untyped_storage(), "is_locked")):
            _note_wait()
    _in_host(target).copy_(_in_host(source))
    return target


def _pinned(tensor):
    tensor.untyped_storage().is_locked = True
    return tensor


def _with_pinning(make):
    def call(*args, pin_memory=False, **kwargs):
        return _pinned(make(*args, **kwargs)) if pin_memory else make(*args, **kwargs)

    return call


def _interpreting(interpret):
    def call(executor, *args, **kwargs):
        if not all(_is_here(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        args, kwargs = tree_map(_in_host, (args, kwargs))
        return interpret(executor, *args, **kwargs)

    return call


def install(profile, patch):
    """Register the back end, and make it this machine's only GPU, with the profile's record."""
    report, generator = selection.PROFILES[profile], torch.default_generator
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The CPU's kernels draw from the CPU's generator.
        default_generators=[generator],
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda _: generator.get_state(),
        set_rng_state=lambda state, _: generator.set_state(state),
        mem_get_info=lambda _: (report.memory_bytes,) * 2,
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), lambda _: 0),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    module.libraries = anything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    anything.fallback(_run, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    # torch would hand these to a kernel of another name, which the CPU does not have.
    for op in (aten.convolution.default, aten.convolution_backward.default):
        kernels.impl(op, functools.partial(_run, op), "PrivateUse1")
    for op in _VIEWS:
        kernels.impl(op, lambda *args, op=op: op.redispatch(_ON_CPU, *args), "PrivateUse1")

    read_report, find, device = devices.read_report, selection.find_device, torch.device(NAME, 0)
    patch.setattr(devices, "read_report", lambda x: report if x.type == NAME else read_report(x))
    patch.setattr(selection, "_gpus", lambda: [device])
    patch.setattr(selection, "find_device", lambda x: devices.describe(torch.device(x)) if NAME in x else find(x))
    patch.setattr(torch.accelerator, "synchronize", lambda *_: _note_wait())
    patch.setattr(Tensor, "pin_memory", lambda tensor: _pinned(tensor.clone()))
    patch.setattr(torch, "empty", _with_pinning(torch.empty))
    patch.setattr(torch.mps, "recommended_max_memory", lambda: report.memory_bytes)
    patch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
    patch.setattr(torch.mps, "driver_allocated_memory", lambda: 0)
    if devices.describe(device).triton_target and "TRITON_INTERPRET" in os.environ:
        from triton.runtime.interpreter import GridExecutor

        patch.setattr(GridExecutor, "__call__", _interpreting(GridExecutor.__call__))
