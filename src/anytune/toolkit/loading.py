"""`anytune.load`: a base model or a run, on the fast path, with its tokenizer."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from anytune.data.chat.choice import set_template
from anytune.errors import InputError, first_line
from anytune.hardware.selection import choose_device
from anytune.model_types import CausalLM, Tokenizer
from anytune.models.loading.config import with_rope_scaling
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model, quiet_transformers
from anytune.models.loading.storage import choose_storage
from anytune.models.loading.stored import complete_checkpoint
from anytune.models.speed_up import speed_up
from anytune.models.towers import absent_towers
from anytune.nn.instances import extend
from anytune.ops.precision import precision_for
from anytune.recipe.values import parse_rope_scaling_or_none
from anytune.runs.opening import check_base_is_same, detached_settings, open_adapter
from anytune.runs.record import GENERATION_FILE, run_folder_of
from anytune.toolkit.adapters import put_adapter
from anytune.toolkit.saving import SavesAdapter, has_peft_adapter


def load(
    name: str,
    revision: str | None,
    quantize: str | None,
    precision: str,
    device: str,
    kernels: str,
    trust_remote_code: bool,
    rope_scaling: str | Mapping[str, Any] | None,
) -> tuple[CausalLM, Tokenizer]:
    if quantize not in (None, "none", "nf4", "int8"):
        raise InputError(f"quantize is {quantize!r}, but should be 'none', 'nf4' or 'int8'.")
    if kernels not in ("auto", "reference"):
        raise InputError(f"kernels is {kernels!r}, but should be 'auto' or 'reference'.")
    try:
        scaling = None if rope_scaling is None else parse_rope_scaling_or_none(rope_scaling)
    except ValueError as error:
        raise InputError(f"rope_scaling is {rope_scaling!r}, but {error}.") from error
    if is_deepspeed_zero3_enabled():
        raise InputError(
            "A ZeRO-3 config is in force, under which transformers partitions each model as it builds it. Call "
            "anytune.load before TrainingArguments, or load the model with from_pretrained and call add_lora."
        )
    hardware = choose_device(device)
    chosen = precision_for(hardware, precision, reference=kernels == "reference")
    opened, base = open_adapter(name, revision), name
    folder, adapter = opened.folder, opened.adapter
    is_base_chosen = opened.has_own_base or (revision is not None and not opened.is_on_hub)
    if adapter is not None:
        if adapter.base_model is None:
            raise InputError(f"Adapter '{name}' does not name its base. Load the base, then call load_adapter.")
        base, quantize = adapter.base_model, quantize or adapter.quantize
        # For an adapter on the Hub, `revision` was the adapter's own, and not its base's.
        revision = adapter.revision if opened.is_on_hub else revision or adapter.revision
        scaling = adapter.rope_scaling if scaling is None else scaling
    with quiet_transformers():
        source = with_rope_scaling(find_model(base, revision, trust_remote_code), scaling or None)
        has_own_tokenizer = adapter is not None or (folder.is_dir() and not opened.is_on_hub)
        meta_model = source.meta_model()
        tokenizer = source.tokenizer(run_folder_of(folder) if has_own_tokenizer else None)
        # The caller writes the prompts, so a system prompt is not needed.
        if (settings := detached_settings(folder, ["system"])).get("chat_template") or settings.get("template_args"):
            set_template(tokenizer, settings["chat_template"], settings["template_args"])
        if adapter is not None:
            adapter = adapter.fitted_to(meta_model, name)
            advice = "Load the base that you want, and call load_adapter"
            check_base_is_same(folder, source, is_base_chosen, advice)
        storage = choose_storage(
            source, meta_model, hardware.torch_device, chosen.compute, quantize or "none", chosen.int16
        )
        model = load_model(source, storage, chosen.may_upcast, kernels == "reference")
    speed_up(model, None)
    if absent_towers(model):
        extend(model, _SavesTowers)
        vars(model)["towers_from"] = source.name, source.commit, source.trust_remote_code
    extend(model, SavesAdapter)
    if adapter is not None:
        put_adapter(model, adapter, folder)
    if adapter is not None or run_folder_of(folder) != folder:
        _add_stop_tokens(model, run_folder_of(folder) / GENERATION_FILE)
    return model, tokenizer


def _add_stop_tokens(model: CausalLM, file: Path) -> None:
    """Add a run's stop tokens to the model's, since the run may have learned to end its answers with another token."""
    try:
        learned = json.loads(file.read_bytes()).get("eos_token_id")
    except FileNotFoundError:
        return
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"'{file}' cannot be read: {first_line(error)}.") from error
    named = (model.generation_config.eos_token_id, learned)
    stops = [x for ids in named for x in (ids if isinstance(ids, list) else [ids]) if x is not None]
    if not all(type(x) is int for x in stops):
        raise InputError(f"'{file}' has eos_token_id {learned!r}, which should be a list of token ids.")
    model.generation_config.eos_token_id = list(dict.fromkeys(stops)) or None


class _SavesTowers:
    """A mixin that saves a complete checkpoint, by copying the vision and audio towers that `load` left out."""

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        if is_main_process and not has_peft_adapter(self):
            checkpoint = complete_checkpoint(find_model(*self.towers_from))
            towers = {key: read() for key, read in checkpoint.tower_tensors().items()}
            state_dict = {**towers, **(self.state_dict() if state_dict is None else state_dict)}
        super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]
