"""The recipe keys with which a trained model is used again: its base, its system prompt and how it is prompted.

A run has them in its recipe. An export or an uploaded run has only those that hold no rows and no paths.
"""

import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from anytune.data.classes import Classes
from anytune.errors import InputError, first_line
from anytune.models.loading.config import with_rope_scaling
from anytune.models.loading.folders import ADAPTER_CONFIG_FILE, holds_model, json_values
from anytune.models.loading.source import ModelSource, find_model
from anytune.recipe import BASE_MODEL_KEYS, BASE_VARIANT_KEYS, LABELLING_KEYS, PUBLISHED_KEYS, TOKENIZER_KEYS
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import read_adapter
from anytune.runs.format_1 import system_of_format_1
from anytune.runs.opening import Opened, detached_settings, is_detached_checkpoint, open_adapter
from anytune.runs.record import (
    ADAPTER_FILES,
    CLASSES_FILE,
    EXPORT_FILE,
    PROMPT_KEYS_FILE,
    RECIPE_FILE,
    SYSTEM_FILE,
    is_anytune_output,
    read_record,
    run_folder_of,
)
from anytune.runs.saved_recipe import alpaca_share, implied_keys, read_run_recipe

LOST_SYSTEM = (
    "was trained on chats that shared a system prompt, which it did not save and its data no longer gives. "
    'Pass --system with that prompt, or --system "" for none.'
)


def trained_values(name: str, opened: Opened, record: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """The recipe's values for using the run, adapter or model `name`.

    `record` is its run.json, or empty. `given` are the keys that the caller will override.
    """
    values: dict[str, Any] = {"model": name}
    inherited = LABELLING_KEYS
    # A full fine-tune is its own base.
    if (adapter := opened.adapter) is not None:
        values = {"model": adapter.base_model, "revision": adapter.revision}
        values |= {"quantize": adapter.quantize or "none", "rope_scaling": adapter.rope_scaling}
        inherited |= (
            BASE_VARIANT_KEYS if opened.has_own_base or opened.is_on_hub else BASE_VARIANT_KEYS | BASE_MODEL_KEYS
        )
    saved = saved_values(opened.folder, record, given)
    values |= {key: value for key, value in saved.items() if key in inherited | TOKENIZER_KEYS}
    return values | {"revision": None} if "model" in given else values


def saved_values(folder: Path, record: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """What a run, a checkpoint or an export records of its recipe, without the keys that its tokenizer holds."""
    if is_detached_checkpoint(home := run_folder_of(folder)):
        return implied_keys(home, record) | detached_settings(home, given)
    if record and (home / RECIPE_FILE).is_file():
        saved = read_run_recipe(home)
    elif record:
        saved = implied_keys(home, record) | record.get("identity", {}).get("settings", {})
    else:
        saved = read_prompt_keys(home)
    return {key: value for key, value in saved.items() if key not in TOKENIZER_KEYS}


def trained_system(folder: Path, saved: Mapping[str, Any]) -> str | None:
    """The system prompt to use with a run. It is "" only if the run's chats opened with an empty system turn."""
    if (system := read_system(folder)) is not None or is_system_lost(folder):
        return system
    return saved.get("system") or ("" if saved.get("empty_system_turn") and saved.get("system") == "" else None)


def read_system(folder: Path) -> str | None:
    """The system prompt of a run, a checkpoint, an export or an adapter; None if it has none, and for other folders."""
    file, record = (home := run_folder_of(folder)) / SYSTEM_FILE, read_record(home)
    # A system.txt that the run does not list is the user's own file.
    is_unlisted = record is not None and SYSTEM_FILE not in str(record.get("files"))
    if record is not None and record["format_version"] == 1 and is_unlisted:
        return system_of_format_1(home, record)
    if is_unlisted or not (os.path.isfile(file) and (is_anytune_output(home) or (home / ADAPTER_FILES[0]).is_file())):  # noqa: PTH113
        return None
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"'{file}' cannot be read as UTF-8 text: {first_line(error)}.") from error
    # The file was written with a bare line feed at its end. If that has changed, an editor or git changed all of them.
    return (text.replace("\r\n", "\n") if text.endswith("\r\n") else text).removesuffix("\n")


def is_system_lost(folder: Path) -> bool:
    """Where `read_system` gives None: whether the folder is a format-1 run whose chats did share a system prompt."""
    record = read_record(run_folder_of(folder)) or {}
    return record.get("format_version") == 1 and bool((record.get("audit") or {}).get("has_one_system"))


def prompt_keys(values: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """The keys among a recipe's `values` that shape a prompt. Alpaca's preamble counts if most of the rows had it."""
    has_preamble = values.get("alpaca_preamble") and (not record or alpaca_share(record) > 0.5)
    return {key: x for key, x in {**values, "alpaca_preamble": has_preamble}.items() if key in PUBLISHED_KEYS and x}


def prompt_files(system: str | None, keys: Mapping[str, Any]) -> dict[str, bytes]:
    """The content of system.txt and asking.json, by name. They hold no rows and no paths, so an upload sends them."""
    files = {} if system is None else {SYSTEM_FILE: system.encode("utf-8") + b"\n"}
    return files | ({PROMPT_KEYS_FILE: json.dumps(keys).encode("ascii") + b"\n"} if keys else {})


def read_prompt_keys(folder: Path) -> dict[str, Any]:
    """The `prompt_keys` of an export or an uploaded run; empty for any other folder."""
    found = (
        json_values(folder / PROMPT_KEYS_FILE) | json_values(folder / EXPORT_FILE) if is_anytune_output(folder) else {}
    )
    return prompt_keys(found, {})


def class_files(classes: Classes | None) -> dict[str, bytes]:
    return {CLASSES_FILE: json.dumps(asdict(classes)).encode("ascii") + b"\n"} if classes else {}


def read_classes(folder: Path) -> Classes | None:
    """The classes of a run, a checkpoint or an export; None if it is no classifier."""
    file, record = (home := run_folder_of(folder)) / CLASSES_FILE, read_record(home)
    # A file of that name which the run does not list is the user's own.
    if not (CLASSES_FILE in str(record.get("files")) if record else is_anytune_output(home)) or not file.is_file():
        return None
    try:
        classes = TypeAdapter(Classes).validate_json(file.read_bytes())
        if not (classes.labels and all(classes.labels.values()) and 0 < (classes.temperature or 1) < math.inf):
            raise ValueError("it has no labels, or a temperature that is not positive")
    except (OSError, ValueError) as error:
        raise InputError(
            f"'{file}' is damaged: {first_line(error)}. Restore it, or remove it to generate answers."
        ) from error
    # The temperature was fitted to the run's result, and not to a checkpoint.
    return classes if home == folder else replace(classes, temperature=None)


def with_adapter_of_model(recipe: Recipe) -> Recipe:
    """If `recipe.model` comes with an adapter, makes that adapter the `init_adapter` and its base the model."""
    if (name := recipe.model) is None:
        return recipe
    if (path := Path(name).expanduser()).exists() and not (holds_model(path) and (path / ADAPTER_CONFIG_FILE).exists()):
        return recipe
    if (opened := open_adapter(name, recipe.revision)).adapter is None:
        return recipe
    if recipe.method == "full":
        raise InputError(
            f"Model '{name}' comes with an adapter, from which method 'full' cannot start. Merge the two with "
            "'anytune export --to merged', and give the result as the model."
        )
    if recipe.init_adapter is not None:
        start = Path(recipe.init_adapter).expanduser().resolve()
        # As an adapter's base, a model means its weights without the adapter, as it does to transformers.
        if start == opened.folder.resolve() or read_adapter(start).base_model in (name, str(path.resolve())):
            return recipe
        raise InputError(
            f"Model '{name}' comes with an adapter, and init_adapter '{recipe.init_adapter}' is another. Leave out "
            "init_adapter to train the model's, or give a copy of the model without its adapter's files."
        )
    if opened.adapter.base_model is None:
        raise InputError(
            f"'{name}' holds an adapter that does not name its base. "
            f"Pass '{opened.folder}' as --init-adapter, and the base as --model."
        )
    base = {"model": opened.adapter.base_model, "revision": opened.adapter.revision}
    return recipe.model_copy(update={**base, "init_adapter": str(opened.folder)})


def source_of(recipe: Recipe, revision: str | None = None) -> ModelSource:
    """The recipe's model, with the recipe's RoPE scaling and processor. `revision` overrides the recipe's."""
    assert recipe.model is not None
    source = find_model(recipe.model, revision or recipe.revision, recipe.trust_remote_code)
    return with_rope_scaling(replace(source, processor_args=recipe.processor_args), recipe.rope_scaling or None)
