"""Fetches a model's files from the Hugging Face Hub, and explains failures.

A file counts as absent only if the Hub has said so, now or on an earlier start. Otherwise a dropped connection could
train a model without its chat template, or export it without its licence.
"""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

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
from anytune.model_types import Tokenizer
from anytune.models.loading.quantization import unsupported_quantization

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_TEMPLATE_FOLDER = "additional_chat_templates/"


def is_offline(name: str) -> bool:
    """Whether the Hub is switched off or unreachable. The Hub's client would retry each file for half a minute."""
    return constants.HF_HUB_OFFLINE or _cannot_connect(name)


@functools.cache
def _cannot_connect(name: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        return isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError))
    return False


def newest_file(name: str, revision: str | None, *filenames: str) -> Path:
    """Download the first of these files that the repository has. The file's folder is named by the commit."""
    # Every look-up of a model starts here, and the connection may have come or gone since the last one.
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
                raise _download_error(name, revision, filename, error) from error
            errors.append(error)
    raise _download_error(name, revision, filenames[0], errors[0]) from errors[0]


def hub_file(name: str, commit: str, filename: str, trusts_cache: bool = False) -> Path | None:
    """The path of a file of a commit, downloaded if need be; None if the commit has no such file.

    Offline and without the commit's list of files, nothing says whether an uncached file exists. That is an error,
    unless `trusts_cache` says to take the file as absent, as transformers does.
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
        raise _download_error(name, commit, filename, error, is_offline(name)) from error


def listed_files(name: str, commit: str) -> list[str]:
    """The names of a commit's files; empty if unknown. The list is stored in the Hub's cache, for use offline."""
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    list_file = repository / ".anytune" / f"{commit}.json"
    with suppress(OSError, ValueError, TypeError):
        return list(json.loads(list_file.read_bytes()))
    files: list[str] = []
    if is_offline(name):
        return files
    # Without the list, each file is asked for by name, and a failure is reported there.
    with suppress(Exception):
        files = [file.rfilename for file in HfApi().model_info(name, revision=commit, timeout=5).siblings or ()]
        list_file.parent.mkdir(exist_ok=True)
        list_file.write_text(json.dumps(files), encoding="ascii")
    return files


def fetch_tokenizer_files(name: str, commit: str) -> None:
    """Download a tokenizer's files or raise. transformers would skip a failed download, even the chat template's."""
    templates = [file for file in listed_files(name, commit) if file.startswith(_TEMPLATE_FOLDER)]
    for filename in (*_TOKENIZER_FILES, *templates):
        hub_file(name, commit, filename, trusts_cache=True)


def is_tokenizer_cached(name: str, commit: str) -> bool:
    """Whether an earlier start recorded this commit's tokenizer files, and all are still cached.

    The tokenizer can then load offline. transformers would otherwise send the Hub several requests at every start, for
    files that a tokenizer might have.
    """
    try:
        return _are_cached(name, commit, json.loads(_tokenizer_record(name, commit).read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def remember_cached_tokenizer(name: str, commit: str, tokenizer: Tokenizer) -> None:
    """Record the tokenizer's files, if the cache has all that the commit lists.

    A successful load does not prove that: offline, transformers skips a chat template that is not cached.
    """
    wanted = {*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}
    # Without the record, the next start only asks the Hub again, so a failure needs no message.
    with suppress(OSError):
        files = [file for file in listed_files(name, commit) if file in wanted or file.startswith(_TEMPLATE_FOLDER)]
        # Vocabularies under other names are found by listing the Hub's files, so those tokenizers keep asking.
        if "tokenizer.json" in files and _are_cached(name, commit, files):
            _tokenizer_record(name, commit).parent.mkdir(parents=True, exist_ok=True)
            _tokenizer_record(name, commit).write_text(json.dumps(files), encoding="ascii")


def _tokenizer_record(name: str, commit: str) -> Path:
    return cache_folder() / "tokenizers" / f"{hashlib.sha256(f'{name}@{commit}'.encode()).hexdigest()[:24]}.json"


def _are_cached(name: str, commit: str, files: list[str]) -> bool:
    return bool(files) and all(_is_cached(name, commit, file) for file in files)


def _is_cached(name: str, revision: str | None, filename: str) -> bool:
    return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)


def _says_absent(error: Exception) -> bool:
    """Whether the Hub answered that the file does not exist, as opposed to the repository or the revision."""
    # A mirror may answer 404 without the Hub's error code, which the client wraps in an error about its cache.
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if not isinstance(answer, HfHubHTTPError) or isinstance(answer, (RepositoryNotFoundError, RevisionNotFoundError)):
        return False
    return answer.response.status_code == 404


def _download_error(
    name: str, revision: str | None, filename: str, error: Exception, is_offline: bool = False
) -> InputError:
    """The error that says why a download failed, and what to do about it."""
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
        return _no_config_error(name, revision, download)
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


def _no_config_error(name: str, revision: str | None, download: str) -> InputError:
    """The error for a repository without a config.json, which says what the repository holds instead."""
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
