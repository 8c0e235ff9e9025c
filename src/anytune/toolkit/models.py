"""`anytune.load`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from anytune.data.chat.choice import set_template
from anytune.errors import InputError, first_line
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import choose_device
from anytune.models.loading.config import with_rope_scaling
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model, quiet_transformers
from anytune.models.loading.storage import choose_storage
from anytune.models.speed_up import speed_up
from anytune.nn.instances import extend
from anytune.recipe import rope
from anytune.runs.opening import check_base_is_same, detached_settings, open_adapter
from anytune.runs.record import GENERATION_FILE, run_folder_of
from anytune.toolkit.adapters import put_adapter
from anytune.toolkit.saving import SavesAdapter
from anytune.toolkit.towers import keep_towers_when_saved


def load(
    name: str,
    revision: str | None,
    quantize: str | None,
    precision: str,
    device: str,
    kernels: str,
    trust_remote_code: bool,
    rope_scaling: str | Mapping[str, Any] | None,
) -> tuple[Any, Any]:
    if quantize not in (None, "none", "nf4", "int8"):
        raise InputError(f"quantize is {quantize!r}, but should be 'none', 'nf4' or 'int8'.")
    if kernels not in ("auto", "reference"):
        raise InputError(f"kernels is {kernels!r}, but should be 'auto' or 'reference'.")
    try:
        scaling = None if rope_scaling is None else rope.or_none(rope_scaling)
    except ValueError as error:
        raise InputError(f"rope_scaling is {rope_scaling!r}, but {error}.") from error
    if is_deepspeed_zero3_enabled():
        raise InputError(
            "A ZeRO-3 config is in force, under which transformers partitions each model as it builds it. Call "
            "anytune.load before TrainingArguments, or load the model with from_pretrained and call add_lora."
        )
    record = choose_device(device)
    chosen, opened, base = choose_precision(record, precision), open_adapter(name, revision), name
    folder, adapter = opened.folder, opened.adapter
    is_base_chosen = opened.has_own_base or (revision is not None and not opened.is_on_hub)
    if adapter is not None:
        if adapter.base_model is None:
            raise InputError(f"Adapter '{name}' does not name its base. Load the base, then call load_adapter.")
        # A Hub repository's revision has chosen the adapter, which names its base's.
        base, revision = adapter.base_model, adapter.revision if opened.is_on_hub else revision or adapter.revision
        quantize, scaling = quantize or adapter.quantize, adapter.rope_scaling if scaling is None else scaling
    with quiet_transformers():
        source = with_rope_scaling(find_model(base, revision, trust_remote_code), scaling or None)
        has_own_tokenizer = adapter is not None or (folder.is_dir() and not opened.is_on_hub)
        meta_model, tokenizer = (
            source.meta_model(),
            source.tokenizer(run_folder_of(folder) if has_own_tokenizer else None),
        )
        # The caller writes the prompts, so a system prompt is not needed.
        if (settings := detached_settings(folder, ["system"])).get("chat_template") or settings.get("template_args"):
            set_template(tokenizer, settings["chat_template"], settings["template_args"])
        if adapter is not None:
            adapter = adapter.fitted_to(meta_model, name)
            way_on = "Load the base that you want, and call load_adapter"
            check_base_is_same(folder, source, is_base_chosen, way_on)
        storage = choose_storage(source, meta_model, record.torch_device, chosen.compute, quantize or "none")
        model = load_model(source, storage, chosen.may_upcast, reference=kernels == "reference")
    speed_up(model, None)
    keep_towers_when_saved(model, source)
    extend(model, SavesAdapter)
    if adapter is not None:
        put_adapter(model, adapter, folder)
    if adapter is not None or run_folder_of(folder) != folder:
        _add_stop_tokens(model, run_folder_of(folder) / GENERATION_FILE)
    return model, tokenizer


def _add_stop_tokens(model: Any, file: Path) -> None:
    """A run may have learned to end its answers with a token that does not stop its base."""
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
