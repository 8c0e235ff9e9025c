"""The files that go with the weights: the tokenizer, the stop tokens, and the base's licence and code."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from anytune.errors import InputError, first_line
from anytune.exports.comparison import failure
from anytune.exports.reference import PROBE_TURNS
from anytune.exports.subject import Subject
from anytune.models.source import ModelSource
from anytune.notices import notify
from anytune.runs import atomic
from anytune.runs.record import GENERATION_FILE, SYSTEM_FILE

_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Where tokenizers of one vocabulary part ways.
_AWKWARD_TEXT = "  Two  spaces,\ta tab\n\nand 12345 naïve 東京 🙂 don't."


def copy_licence(source: ModelSource, folder: Path) -> None:
    _copy(source, _LICENCE_FILES, folder)


def write_system_prompt(subject: Subject, folder: Path) -> None:
    if subject.recipe.system is not None:
        # Readers drop the last line break.
        (folder / SYSTEM_FILE).write_bytes(subject.recipe.system.encode("utf-8") + b"\n")


def copy_code_and_processors(source: ModelSource, folder: Path) -> None:
    """Nothing is imported."""
    present = _copy(source, _PROCESSOR_FILES, folder)
    configs = [source.read_json(name) for name in ("config.json", "tokenizer_config.json", *present)]
    waiting, seen = {module for config in configs for module in _own_modules(config)}, set()
    while waiting:
        seen |= waiting
        copied = _copy(source, tuple(f"{module}.py" for module in waiting if module.isidentifier()), folder)
        waiting = {module for name in copied for module in get_relative_imports(folder / name)} - seen


def _own_modules(config: dict[str, Any]) -> Iterator[str]:
    classes = config.get("auto_map") or {}
    for entry in classes.values() if isinstance(classes, dict) else [classes]:
        # "owner/name--module.Class" lies in another repository, and is fetched from there.
        yield from (x.rpartition(".")[0] for x in ([entry] if isinstance(entry, str) else entry) if x and "--" not in x)


def _copy(source: ModelSource, names: tuple[str, ...], folder: Path) -> list[str]:
    found = {name: file for name in names if (file := source.file(name))}
    for name, file in found.items():
        shutil.copyfile(file, folder / name)
    return list(found)


def as_ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def trained_stop_ids(subject: Subject) -> list[int]:
    encoder = subject.encoder
    ids = encoder.stop_ids() if subject.encoder.has_own_template else as_ids(encoder.tokenizer.eos_token_id)
    return [token for token in ids if token < subject.vocabulary]


def write_generation_config(subject: Subject, folder: Path) -> None:
    """The base's, which also stops where training taught the model to."""
    base = subject.generation_config
    values = subject.source.read_json(GENERATION_FILE) or base.to_diff_dict()
    # With this mark, transformers would take the model's config over the file.
    values.pop("_from_model_config", None)
    if stops := list(dict.fromkeys([*trained_stop_ids(subject), *as_ids(base.eos_token_id)])):
        values["eos_token_id"] = stops
    atomic.write_json(folder / GENERATION_FILE, values)


def write_tokenizer(subject: Subject, folder: Path) -> None:
    """Write it, read it back and compare. Any config must be there already, since it can choose the class."""
    tokenizer = (
        subject.encoder.tokenizer if subject.encoder.has_own_template else subject.source.tokenizer(subject.home)
    )
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # tokenizers reports a full disk with a plain Exception.
        raise OSError(f"the tokenizer was not saved: {first_line(error)}") from error
    try:
        reloaded = replace(subject.source, name=str(folder), commit=None, meta=None).tokenizer()
    except InputError as error:
        raise failure(f"its tokenizer does not load: {first_line(error.__cause__ or error)}") from error
    text = " ".join([*(x.content for x in PROBE_TURNS), _AWKWARD_TEXT, *tokenizer.get_added_vocab()])
    traits = {
        "vocabulary": lambda x: x.get_vocab(),
        "chat template": lambda x: x.chat_template or None,
        "special tokens": lambda x: (x.bos_token_id, x.eos_token_id, x.pad_token_id, x.unk_token_id),
        "ids for a text": lambda x: x(text)["input_ids"],
    }
    for trait, read in traits.items():
        if read(reloaded) != read(tokenizer):
            raise failure(f"its tokenizer differs in its {trait}")
    _tell_what_callers_must_add(subject)


def _tell_what_callers_must_add(subject: Subject) -> None:
    encoder = subject.encoder
    if not subject.encoder.has_own_template:
        notify("neither the adapter nor its base has a chat template of its own, so the export has none.")
    elif texts := [x for x in encoder.stops() if x not in encoder.tokenizer.convert_ids_to_tokens(encoder.stop_ids())]:
        notify(
            f"answers end with the text {' or '.join(map(repr, texts))}, which is no token. Pass it as a stop string."
        )
    if subject.recipe.system is not None:
        notify(f"the run was trained with a system prompt, which callers must send. {SYSTEM_FILE} has it.")
