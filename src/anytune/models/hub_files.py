"""Fetches a Hub model's files. A file counts as absent only if the Hub has said so, now or earlier."""

import functools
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
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import httpx

from anytune.models.hub_errors import explained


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
