"""The files that go with the weights: the tokenizer, the stop tokens, and the base's licence and code."""

import copy
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from anytune.data.chat.named import as_chat_template
from anytune.data.conversations import Conversation, RowError
from anytune.data.encoder import Encoder
from anytune.errors import InputError, first_line
from anytune.exports.comparison import failure
from anytune.exports.reference import PROBE_TURNS
from anytune.exports.subject import Subject
from anytune.exports.templates import as_trained, exported_templates
from anytune.models.loading.companion_files import as_ids, code_and_processors, generation_values
from anytune.models.loading.source import PROCESSOR_TEMPLATE_FILE
from anytune.runs import atomic
from anytune.runs.record import GENERATION_FILE, SYSTEM_FILE

# Where tokenizers of one vocabulary part ways.
_AWKWARD_TEXT = "  Two  spaces,\ta tab\n\nand 12345 naïve 東京 🙂 don't."


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, file in files.items():
        shutil.copyfile(file, folder / name)


def write_system_prompt(subject: Subject, folder: Path) -> None:
    if subject.recipe.system is not None:
        # Readers drop the last line break.
        (folder / SYSTEM_FILE).write_bytes(subject.recipe.system.encode("utf-8") + b"\n")


def trained_stop_ids(subject: Subject) -> list[int]:
    encoder = subject.encoder
    ids = encoder.stop_ids() if subject.encoder.has_own_template else as_ids(encoder.tokenizer.eos_token_id)
    return [token for token in ids if token < subject.vocabulary]


def write_generation_config(subject: Subject, folder: Path) -> None:
    atomic.write_json(folder / GENERATION_FILE, generation_values(subject.companions, trained_stop_ids(subject)))


def processor_files(subject: Subject) -> dict[str, Path]:
    return code_and_processors(subject.companions, subject.encoder.own_template)


def write_code_and_processors(subject: Subject, folder: Path) -> None:
    copy_files(files := processor_files(subject), folder)
    values = subject.companions.read_json(PROCESSOR_TEMPLATE_FILE) if PROCESSOR_TEMPLATE_FILE in files else {}
    if source := values.get("chat_template"):
        # A processor takes this template over the tokenizer's.
        template = as_trained(subject.encoder.tokenizer, source, subject.recipe.system)
        if template != source:
            atomic.write_json(folder / PROCESSOR_TEMPLATE_FILE, values | {"chat_template": template})


def write_tokenizer(subject: Subject, folder: Path) -> None:
    """Write it, read it back and compare. Any config must be there already, since it can choose the class."""
    if subject.encoder.has_own_template:
        tokenizer = copy.copy(subject.encoder.tokenizer)
        tokenizer.chat_template = as_chat_template(exported_templates(subject.encoder, subject.recipe.system))
    else:
        tokenizer = subject.source.tokenizer(subject.home)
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
    if subject.encoder.has_own_template and subject.recipe.system is not None:
        _require_default_system(subject, reloaded)


def _require_default_system(subject: Subject, exported: Any) -> None:
    asked = Conversation(PROBE_TURNS[:1])
    try:
        expected = subject.encoder.prompt_ids(Conversation((*subject.trained.opening(), *asked.turns)), set())
    except RowError as error:
        raise InputError(f"The system prompt cannot go in the export: {error}. Leave out --system.") from error
    encoder = Encoder(exported)
    # As text, since training spells out a control token that is typed in a turn, and other programs do not.
    if exported.decode(encoder.prompt_ids(asked, set())) != exported.decode(expected):
        raise failure("its chat template does not write the system prompt as training did")


def limits(subject: Subject) -> list[str]:
    """What callers must add, since a transformers folder cannot hold it."""
    encoder = subject.encoder
    if not encoder.has_own_template:
        return ["neither the adapter nor its base has a chat template of its own, so the export has none."]
    if texts := [x for x in encoder.stops() if x not in encoder.tokenizer.convert_ids_to_tokens(encoder.stop_ids())]:
        endings = " or ".join(map(repr, texts))
        return [f"answers end with the text {endings}, which is no token. Pass it as a stop string."]
    return []
