"""Remembers that the Hub's cache holds all of a commit's tokenizer.

transformers asks the Hub about each file that a tokenizer might have, at every start. A commit never changes, so
once its list of files has been compared with the cache, those questions can be left out.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from anytune.hardware.host import cache_folder
from anytune.models.hub_files import listed_files

USUAL_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
TEMPLATE_FOLDER = "additional_chat_templates/"


def _note(name: str, commit: str) -> Path:
    return cache_folder() / "tokenizers" / f"{hashlib.sha256(f'{name}@{commit}'.encode()).hexdigest()[:24]}.json"


def _are_cached(name: str, commit: str, files: list[str]) -> bool:
    return bool(files) and all(isinstance(try_to_load_from_cache(name, x, revision=commit), str) for x in files)


def is_complete(name: str, commit: str) -> bool:
    try:
        return _are_cached(name, commit, json.loads(_note(name, commit).read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def note_if_complete(name: str, commit: str, tokenizer: Any) -> None:
    """That it loaded is not enough: without a connection, transformers passes over a chat template that it lacks."""
    wanted = {*USUAL_FILES, *tokenizer.vocab_files_names.values()}
    # Without a note the next start only asks the Hub again, so no failure here is worth a word.
    with suppress(OSError):
        files = [file for file in listed_files(name, commit) if file in wanted or file.startswith(TEMPLATE_FOLDER)]
        # Vocabularies under other names are found by listing the Hub's files, so those tokenizers keep asking.
        if "tokenizer.json" in files and _are_cached(name, commit, files):
            _note(name, commit).parent.mkdir(parents=True, exist_ok=True)
            _note(name, commit).write_text(json.dumps(files), encoding="ascii")
