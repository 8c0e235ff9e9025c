"""A GPU that computes nothing and counts everything. The trainer's own code runs whole steps on it.

Its tensors are on torch's meta device, so real sizes take no memory and no value can be read. It says nothing of
values, of speed, or of the holes that a real allocator leaves between tensors.
"""

import functools
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from anytune.data.examples import Units
from anytune.hardware import device as devices
from anytune.hardware import self_tests
from anytune.hardware.memory import free_memory_on
from anytune.hardware.selection import PROFILES
from anytune.inference.scoring import NextTokenLoss
from anytune.kernels.triton.launch import intercepting_launches
from anytune.models import own_layers
from anytune.models.adapters.lora import Lora, LoraWeights, attach
from anytune.models.fused import decoder
from anytune.models.linears import adopt_model, decoder_linears, features
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.models.overflow import keep_stream_in_range
from anytune.nn.compute import Compute
from anytune.nn.linear import QuantizedLinear
from anytune.ops import dispatch
from anytune.ops.attend import choice
from anytune.ops.inventory import LayerShape
from anytune.ops.losses import LogitTransform
from anytune.ops.quantized import BLOCK, GROUP, NF4Weight, code_tables
from anytune.planner.search import Planner
from anytune.planner.sizing import Sizing
from anytune.planner.workspace import Workspace
from anytune.training.stepper import Stepper

GPU = torch.device("meta")
RANK = 16

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# The host needs a value of the device's for their result, or for its size.
_READS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive"}
# They overwrite their first argument without reading it, or take only a shape from it.
_FILLS = {
    "copy_",
    "_foreach_copy_",
    "fill_",
    "zero_",
    "bernoulli_",
    "new_zeros",
    "zeros_like",
    "ones_like",
    "full_like",
}
# Flash attention's kernels, with the zeros that torch adds in forward and the sums over grouped heads in backward.
_FLASH_LAUNCHES = {"_varlen_attn": 2, "_varlen_attn_backward": 5}


@dataclass(frozen=True)
class Sizes:
    layer: LayerShape
    layers: int
    vocabulary: int
    tied: bool
    family: str = "llama"
    options: dict = field(default_factory=dict)


LLAMA_8B = Sizes(LayerShape(4096, 14_336, 32, 8, 128), 32, 128_256, tied=False)
QWEN_06B = Sizes(LayerShape(1024, 3072, 16, 8, 128), 28, 151_936, tied=True)


class SynchronisedError(AssertionError):
    """The host would have waited for the device."""


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    bytes: int
    # Storages are numbered as they are made, so a number never comes twice.
    storage: int


@dataclass(frozen=True)
class Event:
    """An op, a Triton kernel, or one of "upload", "download" and "read"."""

    name: str
    launches: int
    read: list[Operand]
    written: list[Operand]
    in_backward: bool

    @property
    def bytes(self):
        return sum(operand.bytes for operand in self.read + self.written)

    @property
    def is_matmul(self):
        return self.name in ("addmm", "addmm_", "mm") or self.name.startswith("lora_")

    @property
    def is_attention(self):
        return self.name in _FLASH_LAUNCHES


def _tensors(values):
    flat = (x for value in values for x in (_tensors(value) if isinstance(value, (list, tuple)) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


def _is_on_gpu(tensor):
    return tensor.device == GPU


def _is_dense(tensor):
    return tensor.is_contiguous() or (tensor.ndim == 2 and tensor.T.is_contiguous())


def _foreach_launches(name, args):
    """CUDA's fast path wants dense tensors, pairwise of one layout, and all of one dtype unless it copies."""
    lists = [value for value in args if isinstance(value, (list, tuple)) and _tensors(value)]
    groups = lists if name == "_foreach_copy_" else [_tensors(args)]
    one_dtype = all(len({x.dtype for x in group}) == 1 for group in groups)
    alike = all(len({(x.shape, x.stride()) for x in same}) == 1 for same in zip(*lists, strict=True))
    return 1 if one_dtype and alike and all(map(_is_dense, _tensors(lists))) else len(lists[0])


def _matmul_launches(onto, a, b, *, out, beta=1, alpha=1):
    """cuBLAS reads rows or columns at any distance. torch copies other matrices, and an addend that is not `out`."""
    assert a.shape[1] == b.shape[0] and out.shape == (len(a), b.shape[1]) and a.dtype == b.dtype == out.dtype
    copies = sum(1 not in x.stride() for x in (a, b, out)) + (beta != 0 and onto.ndim == 2 and onto is not out)
    return 1 + copies


def _flash_backward_bytes(grad, q, k, v, out, log_totals, bounds, *_):
    """What `mha_varlen_bwd` in torch's flash_api.cpp holds beside its results."""
    tokens, heads, head_dim = q.shape
    # Each row's queries are padded by a block, and have their gradient and one sum in fp32.
    sums = (tokens + 128 * (len(bounds) - 1)) * heads * (head_dim + -head_dim % (32 if head_dim <= 128 else 64) + 1) * 4
    for_each_query_head = 2 * len(k) * heads * head_dim * k.itemsize if k.shape[1] != heads else 0
    return sums + for_each_query_head + sum(x.nbytes for x in (grad, out) if not x.is_contiguous())


def _only_in_the_host(make):
    """These make their copy to the device where no dispatch mode sees it."""

    def call(values, *args, **kwargs):
        if _is_on_gpu(tensor := make(values, *args, **kwargs)) and not isinstance(values, Tensor):
            raise SynchronisedError(f"torch.{make.__name__} copies its values to the device, and waits")
        return tensor

    return call


@functools.cache
def _outputs(op):
    """The positions and names of the arguments that an op writes."""
    arguments = enumerate(op._schema.arguments)
    return [(index, x.name) for index, x in arguments if x.alias_info is not None and x.alias_info.is_write]


class SimulatedGpu(TorchDispatchMode):
    def __init__(self, profile):
        super().__init__()
        self.record = devices.device_from_report(PROFILES[profile], GPU, present=False)
        self.events, self.live_bytes, self.peak_bytes = [], 0, 0
        self._numbers, self._made, self._pinned = {}, 0, weakref.WeakSet()
        self._may_read = False

    def hold(self, tensor):
        """Count a tensor's storage until it dies. Returns the storage's number."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._numbers:
            # The allocator's unit.
            size = storage.nbytes() + -storage.nbytes() % 512
            self._made += 1
            self._numbers[id(storage)] = self._made
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, id(storage), size).atexit = False
        return self._numbers[id(storage)]

    def _free(self, key, size):
        del self._numbers[key]
        self.live_bytes -= size

    def _log(self, name, launches, read, written):
        read, written = (
            [Operand(tuple(x.shape), x.nbytes, self.hold(x)) for x in tensors if _is_on_gpu(x)]
            for tensors in (read, written)
        )
        self.events.append(Event(name, launches, read, written, torch._C._current_graph_task_id() != -1))

    def launch_triton(self, kernel, args, constants, options):
        named = [(name, x) for name, value in zip(kernel.arg_names, args, strict=False) for x in _tensors([value])]
        assert all(_is_on_gpu(x) for _, x in named)
        outputs = ("out_ptr", "losses_ptr", "x_grad_ptr", "sums_ptr")
        written = [x for name, x in named if name in outputs or (name == "logits_ptr" and constants["WRITE_GRAD"])]
        self._log(kernel.fn.__name__, 1, [x for name, x in named if name not in outputs], written)

    def pin(self, tensor):
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def _transfer(self, source, target, non_blocking):
        host = target if _is_on_gpu(source) else source
        if not (non_blocking and host.untyped_storage() in self._pinned):
            raise SynchronisedError(
                f"a copy from {source.device} to {target.device} blocks, or its memory is not pinned"
            )
        self._log("upload" if host is source else "download", 0, [source], [target])
        return target

    def _read(self, tensor):
        """One read is answered after each update, with ones."""
        if not self._may_read:
            raise SynchronisedError(f"the host reads a tensor of {tuple(tensor.shape)} inside a step")
        self._may_read = False
        self._log("read", 0, [tensor], [])
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if name == "empty" and kwargs.get("pin_memory"):
            # Nothing reads it, so one element stands for all.
            return self.pin(torch.empty((), dtype=kwargs["dtype"]).expand(args[0]))
        inputs = _tensors([*args, *kwargs.values()])
        if name in _READS and _is_on_gpu(args[0]):
            raise SynchronisedError(f"{name} waits for a value")
        if name.startswith("index") and any(x.dtype == torch.bool and _is_on_gpu(x) for x in _tensors(args[1:2])):
            raise SynchronisedError("indexing by a mask waits for its count")
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            if _is_on_gpu(args[0]):
                return self._read(args[0])
            return self._transfer(args[0], op(*args, **kwargs), kwargs.get("non_blocking"))
        if name == "copy_" and args[0].device != args[1].device:
            return self._transfer(args[1], args[0], any(args[2:]))
        if any(map(_is_on_gpu, inputs)) and any(x.ndim and not _is_on_gpu(x) for x in inputs):
            raise SynchronisedError(f"{name} is handed a tensor of the host's")
        return self._run(op, name, args, kwargs)

    def _run(self, op, name, args, kwargs):
        changed = _tensors(args[index] if index < len(args) else kwargs.get(key) for index, key in _outputs(op))
        read = _tensors([*args[name in _FILLS :], *(value for key, value in kwargs.items() if key != "out")])
        # torch works out these ops' shapes in Python, which would take most of a test's time.
        if op is torch.ops.aten.addmm.out:
            result, launches = kwargs["out"], _matmul_launches(*args, **kwargs)
            read = read[kwargs.get("beta") == 0 :]
        elif name == "_fused_adamw_":
            result, launches = None, 1
        elif name.startswith("_foreach_"):
            result, launches = None if changed else op(*args, **kwargs), _foreach_launches(name, args)
        else:
            result, launches = op(*args, **kwargs), _FLASH_LAUNCHES.get(name, 1)
        written = [x for x in changed or _tensors([result]) if _is_on_gpu(x)]
        for tensor in written:
            self.hold(tensor)
        if name == "_varlen_attn_backward":
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + _flash_backward_bytes(*args))
        if name not in _ALLOCATIONS and any(x.numel() for x in written):
            self._log(name, launches, read, written)
        self._may_read |= name == "_fused_adamw_"
        return result

    @contextmanager
    def running(self):
        with (
            self,
            intercepting_launches(self.record, self.launch_triton),
            mock.patch.object(torch, "tensor", _only_in_the_host(torch.tensor)),
            mock.patch.object(torch, "as_tensor", _only_in_the_host(torch.as_tensor)),
        ):
            yield

    def step(self, stepper, rows, upcoming=()):
        """Returns the step's events. `peak_bytes` is then the step's own."""
        self.events, self.peak_bytes = [], self.live_bytes
        with self.running():
            assert not stepper.step(1, Units(rows), 1e-4, Units(upcoming)).skipped
        return self.events

    def sizing(self, sizes, rows, dtype=torch.bfloat16, nf4=False, dropout=0.0, adapted="_proj", dora=False):
        """For a model with adapters on the linear layers whose names hold `adapted`."""
        meta_model, lora = _meta_model(sizes, dtype), Lora()
        for name, linear in decoder_linears(meta_model).items():
            if adapted in name:
                out, inner = features(linear)
                a, b = torch.empty(RANK, inner, device=GPU), torch.empty(out, RANK, device=GPU)
                lora.modules[name] = LoraWeights(a, b, 32, torch.empty(out, device=GPU) if dora else None)
        storage, free_memory = Storage(GPU, dtype, "nf4" if nf4 else "none"), free_memory_on(self.record, None)
        return Sizing(
            meta_model, storage, self.record, free_memory, lora, rows, len(rows), max(map(len, rows)), dropout
        )

    def load(self, sizes, sizing):
        """A stepper whose model is as loading leaves it."""
        model = _meta_model(sizes, sizing.storage.compute).requires_grad_(False)
        if sizing.storage.is_quantized:
            for name, linear in decoder_linears(model).items():
                model.set_submodule(name, QuantizedLinear(_quantised(features(linear)), None))
            # Quantising would have made them.
            code_tables(GPU)
        adopt_model(model, Compute(sizing.storage.compute))
        keep_stream_in_range(model)
        decoder.join_weights(model.get_decoder())
        attach(model, sizing.lora, sizing.dropout)
        network = prepare_network(model.eval())
        assert network.packing == "flat"
        for tensor in (*model.parameters(), *model.buffers()):
            self.hold(tensor)
        planner = Planner.of(sizing, network)
        adam = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
        settings = SimpleNamespace(seed=0, optimizer="adamw", weight_decay=0.01, max_grad_norm=1.0, **adam)
        return Stepper(Workspace(network, planner, planner.smallest(sizing.longest_row)), NextTokenLoss(), settings)


def _meta_model(sizes, dtype):
    config = AutoConfig.for_model(
        sizes.family,
        hidden_size=sizes.layer.hidden,
        intermediate_size=sizes.layer.intermediate,
        num_attention_heads=sizes.layer.heads,
        num_key_value_heads=sizes.layer.kv_heads,
        head_dim=sizes.layer.head_dim,
        num_hidden_layers=sizes.layers,
        vocab_size=sizes.vocabulary,
        tie_word_embeddings=sizes.tied,
        pad_token_id=None,
        **sizes.options,
    )
    with GPU:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _quantised(shape):
    blocks = shape[0] * shape[1] // BLOCK
    packed, scales = (torch.empty(size, dtype=torch.uint8, device=GPU) for size in ((blocks * BLOCK // 2, 1), blocks))
    return NF4Weight(packed, scales, torch.empty(-(-blocks // GROUP), device=GPU), 0.0, shape)


def _forget_the_device():
    for cached in (devices.describe, dispatch._chosen, choice._chosen, torch.get_device_module):
        cached.cache_clear()


@contextmanager
def simulated_gpu(profile):
    """Gives the meta device a profile's record, and what else torch has for a GPU but not for it."""
    gpu = SimulatedGpu(profile)
    report, generator = devices.read_report, torch.Generator()
    module = SimpleNamespace(
        default_generators={GPU.index: generator},
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
        max_memory_allocated=lambda device: gpu.peak_bytes,
    )

    stand_ins = [
        mock.patch.object(devices, "read_report", lambda x: PROFILES[profile] if x == GPU else report(x)),
        # Self-tests compare values.
        mock.patch.object(self_tests, "why_fails", lambda *_, **__: ""),
        mock.patch.object(self_tests, "measured", lambda *_: None),
        mock.patch.object(decoder, "matches_own_code", lambda *_: True),
        mock.patch.object(own_layers, "probe_head", lambda _: (LogitTransform(), "")),
        # To the fused layers, a weight on the meta device is an offloaded one.
        mock.patch.object(torch.nn.Parameter, "is_meta", False),
        mock.patch.object(decoder, "autocast_to", lambda *_: nullcontext()),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: False),
        mock.patch.object(torch, "meta", module, create=True),
        mock.patch.object(Tensor, "pin_memory", lambda tensor: gpu.pin(tensor.detach())),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: [GPU.type]),
    ]
    with ExitStack() as stack:
        stack.callback(_forget_the_device)
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        _forget_the_device()
        yield gpu
