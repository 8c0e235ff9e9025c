"""Uploads an export to the Hugging Face Hub."""

import glob
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from anytune.errors import InputError, TrainingError, first_line
from anytune.exports.destination import files_in
from anytune.exports.shell import shell_line
from anytune.notices import count, notify, say
from anytune.runs.record import ADAPTER_FILES

# Left in the repository, an earlier model's weights or an adapter could be loaded with or in place of the new ones.
_STALE_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", *ADAPTER_FILES]


def check_repo(repo: str, to: str) -> str:
    """The repository's whole id, if the user may write there. Nothing is created."""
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
    if to == "peft" and _holds_a_model(repo):
        raise InputError(f"--push '{repo}' holds a whole model, which would load in place of the base. Choose another.")
    return repo


def _holds_a_model(repo: str) -> bool:
    try:
        return HfApi().file_exists(repo, "config.json")
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        raise InputError(f"--push could not look at '{repo}': {first_line(error)}. Check the connection.") from error


def push(repo: str, folder: Path, files: list[str]) -> str:
    """Upload these files and no others. Returns the repository's address."""
    api, patterns = HfApi(), [glob.escape(name) for name in files]
    stale = _STALE_WEIGHTS if "config.json" in files else []
    try:
        is_new = not api.repo_exists(repo)
        address = api.create_repo(repo, private=True, exist_ok=True)
        if is_new:
            notify(f"'{repo}' was created private. Its settings on the Hub can make it public.")
        else:
            notify(f"'{repo}' exists and keeps its visibility. This export replaces its card, and any of its kind.")
        say(f"uploading {count(len(files), 'file')}")
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            allow_patterns=patterns,
            delete_patterns=stale or None,
            commit_message="Upload an anytune export",
        )
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        retry = ["hf", "upload", repo, str(folder), ".", "--private", *(x for y in stale for x in ("--delete", y))]
        if files_in(folder) != sorted(files):
            retry += [x for pattern in patterns for x in ("--include", pattern)]
        raise TrainingError(
            f"The upload to '{repo}' failed: {first_line(error)}. The export is whole in '{folder}'. "
            f"To try again, run: {shell_line(retry)}"
        ) from error
    return str(address)
