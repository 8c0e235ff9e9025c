"""The files that go with the weights: the tokenizer, the stop tokens, and the base's licence and code."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from anytune.errors import InputError, first_line
from anytune.exports.comparison import failure
from anytune.exports.reference import PROBE_TURNS
from anytune.exports.subject import Subject
from anytune.models.companion_files import as_ids, generation_values
from anytune.notices import notify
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
    atomic.write_json(folder / GENERATION_FILE, generation_values(subject.source, trained_stop_ids(subject)))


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
