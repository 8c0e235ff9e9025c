"""Uploads an export to the Hugging Face Hub."""

import glob
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from anytune.errors import InputError, TrainingError, first_line
from anytune.exports.destination import files_in
from anytune.hardware.host import shell_line
from anytune.notices import count, notify, say
from anytune.runs.record import ADAPTER_FILES, CLASSES_FILE, PROMPT_KEYS_FILE, RECIPE_FILE, RECORD_FILE, SYSTEM_FILE

# The Hub puts this file in every new repository.
_IN_AN_EMPTY_REPOSITORY = {".gitattributes"}
_WEIGHT_FILES = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", *ADAPTER_FILES]
_TOKENIZER_FILES = ["chat_template.*", "additional_chat_templates/*", "special_tokens_map.json", "added_tokens.json"]
_RUN_FILES = [SYSTEM_FILE, RECORD_FILE, RECIPE_FILE, PROMPT_KEYS_FILE, CLASSES_FILE]
# By the kind of export: the files of an earlier model that would be loaded with, or in place of, the new ones.
_STALE = {
    "merged": [*_WEIGHT_FILES, *_TOKENIZER_FILES, *_RUN_FILES],
    "peft": [*_TOKENIZER_FILES, *_RUN_FILES],
    "gguf": ["template", "system", "params", SYSTEM_FILE],
    "gguf-adapter": [SYSTEM_FILE],
}


def check_repo(repo: str, to: str, overwrite: bool) -> str:
    """The repository's full id, if the user may upload there. Nothing is created."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"--push '{repo}' is not a repository's id, such as 'owner/name'.") from error
    try:
        user = HfApi().whoami()
    except LocalTokenNotFoundError as error:
        raise InputError("--push needs a login. Run 'hf auth login', or set HF_TOKEN.") from error
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        raise InputError(
            f"--push could not check your login: {first_line(error)}. Check the connection, or run 'hf auth login'."
        ) from error
    if ((user.get("auth") or {}).get("accessToken") or {}).get("role") == "read":
        raise InputError(
            "--push needs a token that may write, and yours may only read. Run 'hf auth login' with another."
        )
    owners = [user["name"], *(organisation["name"] for organisation in user.get("orgs") or ())]
    owner, _, name = repo.rpartition("/")
    if owner and owner.lower() not in map(str.lower, owners):
        raise InputError(f"--push '{repo}' belongs to '{owner}', and your login is for {', '.join(owners)}.")
    repo = f"{owner or user['name']}/{name}"
    try:
        held, holds_a_model = _files_of(repo), to == "peft" and HfApi().file_exists(repo, "config.json")
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        raise InputError(f"--push could not look at '{repo}': {first_line(error)}. Check the connection.") from error
    if holds_a_model:
        raise InputError(f"--push '{repo}' holds a full model, which would load in place of the base. Choose another.")
    if held and not overwrite:
        raise InputError(
            f"--push '{repo}' already holds {count(len(held), 'file')}, such as '{held[0]}'. "
            "Choose a new repository, or pass --overwrite to replace its card and what else the export has."
        )
    return repo


def _files_of(repo: str) -> list[str] | None:
    """The repository's files, or None if there is no such repository."""
    api = HfApi()
    return sorted(set(api.list_repo_files(repo)) - _IN_AN_EMPTY_REPOSITORY) if api.repo_exists(repo) else None


def push(repo: str, to: str, folder: Path, files: list[str], overwrite: bool) -> str:
    """Uploads these files and no others, and returns the repository's address."""
    api, patterns, stale = HfApi(), [glob.escape(name) for name in files], _STALE[to]
    try:
        held = _files_of(repo)
        if held and not overwrite:
            raise FileExistsError(f"it has gained '{held[0]}' since the export began, and uploading may replace that")
        address = api.create_repo(repo, private=True, exist_ok=True)
        if held is None:
            notify(f"'{repo}' was created private. Its settings on the Hub can make it public.")
        else:
            notify(f"'{repo}' exists and keeps its visibility.")
        if others := [name for name in held or () if name.endswith(".gguf") and name not in files]:
            notify(f"'{repo}' keeps {', '.join(others)}. Delete any that is of an earlier model.")
        say(f"uploading {count(len(files), 'file')}")
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            allow_patterns=patterns,
            delete_patterns=stale,
            commit_message="Upload an anytune export",
        )
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        retry = ["hf", "upload", repo, str(folder), ".", "--private"]
        retry += [x for pattern in stale for x in ("--delete", pattern)]
        if files_in(folder) != sorted(files):
            retry += [x for pattern in patterns for x in ("--include", pattern)]
        raise TrainingError(
            f"The upload to '{repo}' failed: {first_line(error)}. The complete export is in '{folder}'. "
            f"To try again, run: {shell_line(retry)}"
        ) from error
    return str(address)
