"""The system prompt that the chats of a format-1 run shared, which that format did not save."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from anytune.data.conversations import Conversation, Turn
from anytune.data.readers.hub import hub_id
from anytune.data.readers.rows import Reading, Row
from anytune.data.readers.sources import find_sources
from anytune.data.shapes.interpreter import Interpreter
from anytune.errors import InputError
from anytune.runs.migration import saved_entries

# The audit keeps at least this much of the start of its example, after what a template puts before it.
_CHARACTERS_RECORDED = 60
# It has so many characters of a text whole, and of a longer one half as many from each end.
_WHOLE = 600
_MARK = "QZ7"
# What a damaged record, or data that is gone, raises.
_NOT_AT_HAND = (LookupError, TypeError, ValueError, OSError, InputError)


def system_of_format_1(folder: Path, record: dict[str, Any]) -> str | None:
    """The shared prompt, from the run's data or else its record. If its chats shared none, the one it was given."""
    with suppress(*_NOT_AT_HAND):
        settings, audit = record["identity"]["settings"], record["audit"]
        if not audit["has_one_system"]:
            return settings["system"]
        shown = audit["example"]["pieces"][0]["text"]
        for system in _candidates(folder, settings, audit["example"]["origin"]):
            if system is not None and system.strip()[:_CHARACTERS_RECORDED] in shown:
                return system
        return _in_example(folder, shown)
    return None


def _candidates(folder: Path, settings: dict[str, Any], origin: str) -> Iterator[str | None]:
    with suppress(*_NOT_AT_HAND):
        entry, choice = saved_entries(folder, "data")[0], (settings["split"], settings["subset"])
        if hub_id(entry) is not None:
            entry, choice = _cached_file(origin), ("train", None)
        interpreter = Interpreter(settings["columns"], settings["system"])
        reading = Reading(lambda remark: None, frozenset(interpreter.known_columns))
        row = next(find_sources([entry], *choice)[0].read(reading), None)
        chat = interpreter.interpret(row.fields).item if isinstance(row, Row) else None
        if isinstance(chat, Conversation) and chat.turns[0].role == "system":
            yield chat.turns[0].content
    yield settings["system"]


def _cached_file(origin: str) -> str:
    """The newest copy of the Hub file that a row came from. Opening a run downloads no data set."""
    from huggingface_hub.constants import HF_HUB_CACHE

    owner, name, path = origin.rpartition(", ")[0].split("/", 2)
    snapshots = Path(HF_HUB_CACHE, f"datasets--{owner}--{name}", "snapshots").iterdir()
    return str(max((x / path for x in snapshots if (x / path).is_file()), key=lambda file: file.lstat().st_mtime))


def _in_example(folder: Path, shown: str) -> str | None:
    """What stands in the audit's one row where the run's template puts a system prompt."""
    # Start-up need not wait for these.
    from transformers import PreTrainedTokenizerFast

    from anytune.data.encoder import Encoder

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    ids = Encoder(tokenizer).prompt_ids(Conversation((Turn("system", _MARK), Turn("user", _MARK))), set())
    before, between, _ = str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).split(_MARK)
    kept = shown if len(shown) <= _WHOLE else shown[: _WHOLE // 2]
    # What comes earlier in a template may hold the date.
    system, end, _ = kept[kept.index(before[-8:], max(len(before) - 16, 0)) + len(before[-8:]) :].partition(between)
    return system if end.strip() else None
