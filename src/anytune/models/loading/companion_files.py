"""Finds the files that an export copies from its base besides weights and tokenizer: licence, code and settings."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.dynamic_module_utils import get_relative_imports

from anytune.errors import InputError
from anytune.models.loading.source import PROCESSOR_TEMPLATE_FILE, ModelSource
from anytune.notices import notify, notify_once

CARD_FILE = "README.md"
_GENERATION_FILE = "generation_config.json"
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def fetch_companions(source: ModelSource) -> None:
    """Cache a Hub model's small files, so that a later export works offline. The export reports any failure."""
    if source.commit is not None:
        with suppress(InputError):
            _existing(source, (*_LICENCE_FILES, PROCESSOR_TEMPLATE_FILE))
            _with_code(source, _existing(source, _PROCESSOR_FILES))
            source.file(CARD_FILE)


def licence_files(source: ModelSource, holds_base: bool = True) -> dict[str, Path]:
    """The base's licence files by name. A failed download is an error only if the export `holds_base` weights."""
    files: dict[str, Path] = {}
    missed = []
    for name in _LICENCE_FILES:
        try:
            files |= _existing(source, [name])
        except InputError:
            if holds_base:
                raise
            missed.append(name)
    if missed:
        notify(f"the Hub did not give the base's licence files, so the adapter may lack some, such as {missed[0]}.")
    return files


def code_and_processors(source: ModelSource, template: Any) -> dict[str, Path]:
    """The base's processor configs and remote code by file name. None of the code is imported.

    `template` is the chat template that the model was trained with.
    """
    files = _existing(source, _PROCESSOR_FILES)
    if files and template != source.tokenizer().chat_template:
        notify_once("the processor gets the chat template that training used, which may have no place for images.")
    elif files:
        # A processor prefers this template to the tokenizer's.
        files |= _existing(source, [PROCESSOR_TEMPLATE_FILE])
    return _with_code(source, files)


def processor_files_with(source: ModelSource, args: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """The values of whichever files hold the image processor's settings, with these `processor_args` put in."""
    if not args:
        return {}
    # In Qwen's files these would win over `size`, which won in training.
    outdated, files = ("min_pixels", "max_pixels") if "size" in args else (), {}

    def changed(values: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in {**values, **args}.items() if key not in outdated}

    if values := source.read_json(name := "preprocessor_config.json"):
        files[name] = changed(values)
    if "image_processor" in (values := source.read_json(name := "processor_config.json")):
        files[name] = values | {"image_processor": changed(values["image_processor"])}
    return files


def _with_code(source: ModelSource, files: dict[str, Path]) -> dict[str, Path]:
    """The files, and the Python modules that any of the model's configs name, with all that those import."""
    configs = [source.read_json(name) for name in ("config.json", "tokenizer_config.json", *files)]
    waiting, seen = {module for config in configs for module in _remote_modules(config)}, set()
    while waiting:
        seen |= waiting
        code = _existing(source, (f"{module}.py" for module in waiting if module.isidentifier()))
        files |= code
        waiting = {module for file in code.values() for module in get_relative_imports(file)} - seen
    return files


def _remote_modules(config: dict[str, Any]) -> Iterator[str]:
    classes = config.get("auto_map") or {}
    for entry in classes.values() if isinstance(classes, dict) else [classes]:
        # "owner/name--module.Class" lies in another repository, and is fetched from there.
        yield from (x.rpartition(".")[0] for x in ([entry] if isinstance(entry, str) else entry) if x and "--" not in x)


def _existing(source: ModelSource, names: Iterable[str]) -> dict[str, Path]:
    return {name: file for name in names if (file := source.file(name))}


def as_ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def generation_config_of(source: ModelSource) -> Any:
    if file := source.file(_GENERATION_FILE, trusts_cache=True):
        return GenerationConfig.from_pretrained(file.parent)
    return GenerationConfig.from_model_config(source.config)


def generation_values(source: ModelSource, stop_ids: Iterable[int]) -> dict[str, Any]:
    """The base's generation_config.json, with the tokens added at which training taught the model to stop."""
    base = generation_config_of(source)
    values = source.read_json(_GENERATION_FILE, trusts_cache=True) or base.to_diff_dict()
    # With this mark, transformers would take the model's config over the file.
    values.pop("_from_model_config", None)
    if stops := list(dict.fromkeys([*stop_ids, *as_ids(base.eos_token_id)])):
        values["eos_token_id"] = stops
    return values
