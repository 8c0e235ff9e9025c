"""The private names of other libraries: all are in `anytune.internals`, and the libraries still have them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import torch

from anytune import internals

SOURCE = Path(internals.__file__).parent
# Names of compiled code, as paths from `torch`.
IN_TORCH = (
    "_foreach_copy_",
    "_foreach_add_",
    "_foreach_mul_",
    "Tensor._base",
    "ops.aten._unsafe_view",
    "_C._accelerator_setAllocatorSettings",
    "_C._len_torch_dispatch_stack",
    "_C._autograd._top_saved_tensors_default_hooks",
)
# Most of the others exist only on objects that take a GPU or several processes to make, so their source is searched.
IN_FILES = {
    "torch/__init__.py": "_dynamo",
    "torch/_dynamo/config.py": "recompile_limit",
    "torch/_dynamo/eval_frame.py": "_orig_mod",
    "torch/nn/modules/module.py": (
        "_parameters _modules _apply _forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks"
    ),
    "torch/distributed/algorithms/_checkpoint/checkpoint_wrapper.py": "_checkpoint_wrapped_module",
    "torch/distributed/fsdp/_common_utils.py": "_fsdp_wrapped_module _fsdp_flattened",
    "torch/distributed/fsdp/_flat_param.py": "_param_infos _shared_param_infos",
    "torch/distributed/fsdp/fully_sharded_data_parallel.py": "_flat_param",
    "torch/distributed/fsdp/_fully_shard/_fully_shard.py": "_get_fsdp_state",
    "torch/distributed/fsdp/_fully_shard/_fsdp_state.py": "_mp_policy _device",
    "transformers/configuration_utils.py": "_attn_implementation _commit_hash",
    "transformers/modeling_utils.py": (
        "_keep_in_fp32_modules _keep_in_fp32_modules_strict _loss_function _gradient_checkpointing_func "
        "_is_hf_initialized"
    ),
    "transformers/core_model_loading.py": "_weight_conversions",
    "transformers/trainer.py": "_keys_to_ignore_on_save",
    "transformers/trainer_utils.py": "_hf_peft_config_loaded",
    "transformers/integrations/moe.py": "_apply_gate _default_apply_gate _is_expert_parallel",
    "transformers/quantizers/base.py": "_process_model_before_weight_loading",
    "transformers/tokenization_utils_base.py": "_encode_plus",
    "transformers/utils/chat_template_utils.py": "_compile_jinja_template",
    "accelerate/hooks.py": "_hf_hook _old_forward",
    "accelerate/accelerator.py": "_original_forward _is_accelerate_prepared",
    "kernels/_internals/layer/layer.py": "_kernel_repo",
    "trl/trainer/base_trainer.py": "_tag_names",
    "deepspeed/utils/tensor_fragment.py": "_hp_mapping _z3_optimizer",
}
LISTED = {name for names in (*IN_TORCH, *IN_FILES.values()) for name in re.split(r"[. ]", names)}
# Documented parts of the standard library.
PUBLIC = {"_exit", "_replace", "_asdict", "_fields"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def foreign_names(path):
    """The private attributes that a file uses but does not define, and listed names that it has as strings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    own = {x.name for x in nodes if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    own |= {x.attr for x in attributes if isinstance(x.ctx, ast.Store) and ast.unparse(x.value) == "self"}
    names = {x.attr for x in attributes} - own - PUBLIC
    names |= {x.value for x in nodes if isinstance(x, ast.Constant) and x.value in LISTED}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("anytune"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return set(filter(is_private, names))


@pytest.mark.parametrize("path", IN_TORCH)
def test_torch_still_has(path):
    found = torch
    for name in path.split("."):
        assert hasattr(found, name), f"torch {torch.__version__} has no torch.{path}"
        found = getattr(found, name)


@pytest.mark.parametrize(("file", "names"), IN_FILES.items(), ids=IN_FILES)
def test_library_still_has(file, names):
    package, _, rest = file.partition("/")
    if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
        pytest.skip(f"{package} is not installed")
    source = (Path(spec.origin).parent / rest).read_text(encoding="utf-8")
    gone = [name for name in names.split() if not re.search(rf"\b{name}\b", source)]
    assert not gone, f"{file} no longer has {gone}"


def test_every_private_name_is_checked():
    path = Path(internals.__file__)
    strings = {x.value for x in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(x, ast.Constant)}
    assert foreign_names(path) | set(filter(is_private, strings)) <= LISTED


def test_no_other_module_uses_a_private_name():
    paths = [path for path in sorted(SOURCE.rglob("*.py")) if path != Path(internals.__file__)]
    uses = [f"{path.relative_to(SOURCE)}: {name}" for path in paths for name in sorted(foreign_names(path))]
    assert not uses, "Use a public form, or an accessor in anytune.internals, for:\n" + "\n".join(uses)
