"""Every private name that anytune needs from torch, transformers and the libraries around them.

Each accessor says why no public form will do. `tests/test_internals.py` names any that a library has dropped, and
fails if another module uses one. transformers is imported only on use.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# torch: tensors and autograd


def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one launch. The public `copy_` takes a launch for each, as do `add_` and `mul_`."""
    torch._foreach_copy_(list(targets), list(sources))


def torch_parallel_for() -> Any:
    """That function of torch's stable C interface, which runs a callback on torch's own threads."""
    # Elsewhere than on Windows, a library's handle also finds the symbols of those that it was linked with.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for


def set_allocator_settings(settings: str) -> None:
    """The public way is an environment variable, which is read before anytune knows the device."""
    torch._C._accelerator_setAllocatorSettings(settings)


def foreach_add_(targets: Sequence[Tensor], addends: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(addends))


def foreach_mul_(targets: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(targets), factor)


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of. Public calls give the shared storage, not the tensor in autograd's graph."""
    return x._base


def untracked_view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.view(shape)` that autograd does not record as a view. The public way to that is a copy."""
    return torch.ops.aten._unsafe_view(x, shape)


def has_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode`, such as a FLOP counter, is active. torch has no public query."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_saved_tensor_hooks() -> bool:
    """Whether `saved_tensors_hooks` are active, as inside a checkpoint. torch has no public query."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    """Let compiled functions have `limit` variants meanwhile. `torch.compile` takes no such argument in torch 2.11."""
    return torch._dynamo.config.patch(recompile_limit=limit)


# torch: modules

# Keys of `vars(module)`, for code that swaps a module's whole tables. torch has no public way to suspend a hook.
PARAMETERS_KEY = "_parameters"
FORWARD_HOOKS_KEYS = ("_forward_pre_hooks", "_forward_hooks")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's live table of parameters, in which some may be None.

    `getattr` makes ZeRO-3 gather the weight, and `named_parameters` is too slow for every call of a layer.
    """
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    """Replace that table. A shallow copy of a module shares it, so `setattr` would change the original too."""
    module._parameters = table


def own_children(module: object) -> dict[str, Any]:
    """A module's live table of children, or an empty one for any other object.

    Wrappers answer `getattr` for the module inside them, and `named_children` is too slow for every call of a layer.
    """
    return getattr(module, "_modules", {})


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The forward and backward hooks on a module. torch has no public way to list them."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def forward_pre_hooks_of(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def compiled_module(module: object) -> nn.Module | None:
    """The module inside a `torch.compile` wrapper, which has no public way back. None for anything else."""
    return own_children(module).get("_orig_mod")


class PinsWeight:
    """A mixin for a module whose `weight` ignores `.to()`, `.cuda()` and casts while `is_weight_pinned` is true.

    Those calls reach a child module only through `_apply`.
    """

    is_weight_pinned = False

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        pinned = {"weight": self._parameters.pop("weight")} if self.is_weight_pinned else {}
        try:
            return super()._apply(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._parameters.update(pinned)


# torch: distributed training. Importing FSDP for its classes is slow, and fails on a torch built without distributed.

# The child under which FSDP1's wrapper, or the activation-checkpointing wrapper, holds the module inside it.
FSDP1_CHILD, CHECKPOINT_CHILD = "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
# Under FSDP1, the parameter that holds all of a unit's weights.
FLAT_PARAMETER = "_flat_param"


def is_flattened_by_fsdp1(weight: Tensor) -> bool:
    """Whether FSDP1 manages this parameter. Its wrapper may lie outside the model that we are given."""
    return getattr(weight, "_fsdp_flattened", False)


def flat_parameter_views(flat: Any) -> list[tuple[nn.Module, str]]:
    """The module and attribute of each weight in an FSDP1 flat parameter. The public way gathers the weights."""
    return [(info.module, info.param_name) for info in (*flat._param_infos, *flat._shared_param_infos)]


def is_fsdp2_mixin(kind: type) -> bool:
    return hasattr(kind, "_get_fsdp_state")


def fsdp2_param_dtype(unit: Any) -> torch.dtype | None:
    """The dtype that FSDP2 gathers a unit's weights in. `fully_shard` takes a policy, but has no getter for it."""
    return unit._get_fsdp_state()._mp_policy.param_dtype


def fsdp2_device(unit: Any) -> torch.device:
    """The device that FSDP2 gathers a unit's weights on. The shards do not tell, since they may be offloaded."""
    return unit._get_fsdp_state()._device


# transformers


def attention_implementation(config: "PreTrainedConfig") -> str:
    """Such as "sdpa" or "eager". transformers has `set_attn_implementation`, but no getter."""
    return str(config._attn_implementation)


def commit_hash(config: "PreTrainedConfig") -> str | None:
    """The Hub commit that a model was loaded from, which transformers records nowhere else."""
    return getattr(config, "_commit_hash", None)


def set_commit_hash(config: "PreTrainedConfig", commit: str | None) -> None:
    config._commit_hash = commit


def modules_kept_in_fp32(model: "PreTrainedModel", in_fp16: bool) -> set[str]:
    """Parts of the names of weights that transformers keeps in fp32, of which there are more in an fp16 model.

    Only `from_pretrained` applies these lists, and it does not return them.
    """
    always = set(model._keep_in_fp32_modules_strict or ())
    return always | set(model._keep_in_fp32_modules or ()) if in_fp16 else always


def has_custom_loss(model: nn.Module) -> bool:
    """Whether someone has set `model.loss_function`. The property gives the default without saying so."""
    return "_loss_function" in vars(model)


def expert_gate(experts: Any) -> Callable[[Tensor], Tensor]:
    """The gated activation of a block of experts, which its public `forward` runs only between the matmuls."""
    return experts._apply_gate


def has_default_expert_gate(experts: Any) -> bool:
    return experts._apply_gate.__name__ == "_default_apply_gate"


def is_expert_parallel(experts: nn.Module) -> bool:
    """Whether transformers has split these experts between processes, which only this flag on them records."""
    return getattr(experts, "_is_expert_parallel", False)


# The key of `vars(layer)` under which `gradient_checkpointing_enable` leaves its function. It takes none from us.
CHECKPOINT_FUNCTION_KEY = "_gradient_checkpointing_func"


def mark_initialized(item: Any, is_initialized: bool = True) -> None:
    """Have `initialize_weights` skip a module or parameter. Only `from_pretrained` sets this mark itself."""
    item._is_hf_initialized = is_initialized


def set_weight_conversions(model: "PreTrainedModel", conversions: list[Any]) -> None:
    """Tell `revert_weight_conversion` which conversions to undo. It takes no argument for them."""
    model._weight_conversions = conversions


def set_keys_not_saved(model: "PreTrainedModel", keys: list[str]) -> None:
    """Keep Trainer from listing these weights as missing when it resumes. It has no option for that."""
    model._keys_to_ignore_on_save = keys


def mark_as_adapted(model: "PreTrainedModel") -> None:
    """Let Trainer accept a quantised base. The public way to this mark is to load an adapter with PEFT."""
    model._hf_peft_config_loaded = True


def has_standard_encoding(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether a tokenizer encodes by transformers' shared code. Code Llama's overrides only the private method."""
    methods = (getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus"))
    return all(x and x.__module__.startswith("transformers.tokenization_utils") for x in methods)


def compile_chat_template(source: str) -> Any:
    """The Jinja template as transformers compiles it, with its filters and tags, or None if transformers cannot say.

    The public functions return only rendered text.
    """
    from transformers.utils import chat_template_utils

    compile_template = getattr(chat_template_utils, "_compile_jinja_template", None)
    return None if compile_template is None else compile_template(source)


# accelerate, kernels, PEFT, TRL and DeepSpeed. anytune imports none of them, and knows them by the marks they leave.

# The key of `vars(module)` under which accelerate's hook keeps the `forward` that it replaced.
HOOKED_FORWARD_KEY = "_old_forward"
# What `Accelerator.prepare` binds to a model.
PREPARED_KEYS = ("_original_forward", "_is_accelerate_prepared")


def accelerate_hook(module: nn.Module) -> Any:
    """The hook with which accelerate moves a module's tensors between devices, or None."""
    return getattr(module, "_hf_hook", None)


def has_accelerate_hook(module: nn.Module) -> bool:
    """Whether that hook is on this very module, and not on one that it wraps."""
    return "_hf_hook" in vars(module)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether the module's `forward` has been replaced by a kernel from the Hub."""
    return "_kernel_repo" in vars(module)


def is_trl_trainer(trainer: object) -> bool:
    return hasattr(trainer, "_tag_names")


def has_zero_master_copy(weight: Tensor) -> bool:
    """Whether a ZeRO optimiser keeps its own copy of a weight, from which each step overwrites the weight."""
    return hasattr(weight, "_hp_mapping") or hasattr(weight, "_z3_optimizer")
