"""Stand-ins for what torch reports of a GPU, and for kernels that need one."""

import dataclasses
from types import SimpleNamespace

import torch

from anytune.hardware import precision
from anytune.hardware.device import describe
from tests.oracle import textbook_attention


def gpu(monkeypatch, name, capability, gcn=None, warp_size=32, system="Linux", arithmetic=None):
    """torch reports one GPU. Only its arithmetic's trial is moved, to the CPU or to `arithmetic`."""

    def no_nccl():
        raise AttributeError("module 'torch._C' has no attribute '_nccl_version'")

    card = SimpleNamespace(name=name, major=capability[0], minor=capability[1], total_memory=24 << 30)
    vars(card).update(warp_size=warp_size, shared_memory_per_block=64 << 10, gcnArchName=gcn or name)
    for target, value in {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.get_device_properties": lambda device: card,
        "torch.cuda.is_bf16_supported": lambda *_, **__: True,
        "torch.cuda.nccl.version": no_nccl,
        "torch.distributed.is_nccl_available": lambda: False,
        "torch.backends.cuda.is_flash_attention_available": lambda: system == "Linux",
        "torch.version.hip": "7.1.0" if gcn else None,
        "torch.version.cuda": None if gcn else "13.0",
        "platform.system": lambda: system,
    }.items():
        monkeypatch.setattr(target, value)
    trial = precision._trains_a_layer
    on_cpu = arithmetic or (lambda device, dtype: trial(torch.device("cpu"), dtype))
    monkeypatch.setattr(precision, "_trains_a_layer", on_cpu)
    describe.cache_clear()


def as_if(record):
    """A GPU's record whose tensors live on the CPU."""
    return dataclasses.replace(record, torch_device=torch.device("cpu"), present=True)


def flash_kernel(monkeypatch):
    """torch's own `varlen_attn` runs, over a kernel that takes only 16 bits. Returns the dtypes that it was handed."""
    import torch.nn.attention.varlen

    handed = []

    def kernel(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, window_size, *_):
        handed.extend({q.dtype, k.dtype, v.dtype})
        if not q.dtype == k.dtype == v.dtype or q.element_size() != 2:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        assert cu_q.dtype == cu_k.dtype == torch.int32 and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        assert window_size[1] == 0
        queries, keys = cu_q.diff().tolist(), cu_k.diff().tolist()
        return textbook_attention(q, k, v, queries, scale, window_size[0] + 1, key_lengths=keys), None, None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    return handed
