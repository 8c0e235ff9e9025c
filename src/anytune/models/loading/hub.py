"""Fetches a Hub model's files. A file counts as absent only if the Hub has said so, now or earlier."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import httpx

from anytune.errors import InputError, first_line
from anytune.hardware.host import cache_folder
from anytune.models.loading.quantization import unsupported_quantization


def is_offline(name: str) -> bool:
    """Whether only the cache can give a model's files. The Hub's client would retry each for half a minute."""
    return constants.HF_HUB_OFFLINE or _cannot_connect(name)


@functools.cache
def _cannot_connect(name: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        return isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError))
    return False


def newest_file(name: str, revision: str | None, *filenames: str) -> Path:
    """The first of these files that the repository has. Its folder in the Hub's cache is named by the commit."""
    # Each opening of a model starts here, and the connection may have come or gone since the last.
    _cannot_connect.cache_clear()
    with suppress(HFValidationError):
        # Without a connection, only a cached file can tell the commit.
        filenames = tuple(sorted(filenames, key=lambda x: not _is_cached(name, revision, x)))
    errors: list[Exception] = []
    for filename in filenames:
        try:
            return Path(hf_hub_download(name, filename, revision=revision))
        except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
            if not _says_absent(error):
                raise explained(name, revision, filename, error) from error
            errors.append(error)
    raise explained(name, revision, filenames[0], errors[0]) from errors[0]


def hub_file(name: str, commit: str, filename: str, trusts_cache: bool = False) -> Path | None:
    """The file, downloaded if need be; None if the commit has no such file.

    With `trusts_cache` and no connection, a cache counts as complete unless it is known not to be, as in transformers.
    """
    if (cached := try_to_load_from_cache(name, filename, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    listed = listed_files(name, commit)
    if filename not in listed and (listed or (trusts_cache and is_offline(name))):
        return None
    try:
        return Path(hf_hub_download(name, filename, revision=commit, local_files_only=is_offline(name)))
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        if _says_absent(error):
            return None
        raise explained(name, commit, filename, error, is_offline(name)) from error


def listed_files(name: str, commit: str) -> list[str]:
    """Every file of a commit; empty if that is not known. The list is kept beside the files, for use offline."""
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    kept = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), ".anytune", f"{commit}.json")
    with suppress(OSError, ValueError, TypeError):
        return list(json.loads(kept.read_bytes()))
    files: list[str] = []
    if is_offline(name):
        return files
    # Without the list, each file is asked for by name, and a failure is reported there.
    with suppress(Exception):
        files = [file.rfilename for file in HfApi().model_info(name, revision=commit, timeout=5).siblings or ()]
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(files), encoding="ascii")
    return files


def _is_cached(name: str, revision: str | None, filename: str) -> bool:
    return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)


def _says_absent(error: Exception) -> bool:
    """A mirror may answer 404 without the Hub's error code, which the client wraps in an error about its cache."""
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if not isinstance(answer, HfHubHTTPError) or isinstance(answer, (RepositoryNotFoundError, RevisionNotFoundError)):
        return False
    return answer.response.status_code == 404


# MERGED from anytune.models.loading.hub: Says why the Hub did not give a model, and what to do about it.
def explained(name: str, revision: str | None, filename: str, error: Exception, is_offline: bool = False) -> InputError:
    # The client wraps what it could not fetch in an error about its cache.
    cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
    download = f"hf download {name}" + (f" --revision {revision}" if revision else "")
    if isinstance(cause, GatedRepoError):
        return InputError(
            f"Model '{name}' is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run 'hf auth login' or set HF_TOKEN."
        )
    if isinstance(cause, RevisionNotFoundError):
        return InputError(f"Model '{name}' has no revision '{revision}'. Give a branch, tag or commit of it.")
    if isinstance(cause, (RepositoryNotFoundError, HFValidationError)):
        return InputError(
            f"Model '{name}' is not a folder, and the Hugging Face Hub shows no model of that name. "
            "Check the spelling of 'owner/name'; a private model needs 'hf auth login'."
        )
    if isinstance(cause, RemoteEntryNotFoundError):
        return _without_config(name, revision, download)
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
        return InputError(
            f"The Hugging Face Hub refused access to model '{name}': {first_line(cause)}. "
            "Run 'hf auth login' with a token that may read it; for a gated model, one that may read gated models."
        )
    start = f"Model '{name}' is not a folder, its {filename} is not in the cache, and"
    elsewhere = f"give the folder that '{download} --local-dir DIR' fills on another machine"
    if filename != "config.json":
        start = f"The cache lacks the {filename} that model '{name}' may have, and"
        elsewhere = f"name as the model, or as --base, the folder that '{download} --local-dir DIR' fills elsewhere"
    if constants.HF_HUB_OFFLINE:
        return InputError(f"{start} HF_HUB_OFFLINE is set. Unset that, run '{download}' while online, or {elsewhere}.")
    why = "it cannot be reached" if is_offline else first_line(error.__cause__ or error)
    return InputError(f"{start} the Hugging Face Hub did not give it: {why}. Check the connection, or {elsewhere}.")


def _without_config(name: str, revision: str | None, download: str) -> InputError:
    files = []
    # The list only makes the message more exact.
    with suppress(Exception):
        files = [file.rfilename for file in HfApi().model_info(name, revision=revision, timeout=10).siblings or ()]
    if any(file.lower().endswith(".gguf") for file in files):
        return unsupported_quantization(name, "gguf")
    start, fetch = f"Model '{name}' has no config.json", f"Run '{download} --local-dir DIR'"
    if "params.json" in files:
        return InputError(f"{start}, since it is in Meta's format. {fetch}, and give DIR as the model.")
    if "adapter_config.json" in files:
        return InputError(f"{start}, since it is an adapter. {fetch}, and pass DIR as --init-adapter.")
    return InputError(f"{start}. Give a repository that transformers can load.")


# MERGED from anytune.models.loading.hub: Remembers that the Hub's cache holds all of a commit's tokenizer. transformers asks the Hub about each file that a tokenizer might have, at every start. A commit never changes, so once its list of files has been compared with the cache, those questions can be left out.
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
