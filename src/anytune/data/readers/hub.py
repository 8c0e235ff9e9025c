"""Finds data sets on the Hugging Face Hub. Their files are read like local ones, so no type or null is inferred."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from anytune.data.readers import layouts
from anytune.data.readers.file_names import FORMATS, SplitRequest
from anytune.data.readers.files import FileSource, digest_of
from anytune.data.readers.layouts import CARD_FILE, FileSelection
from anytune.errors import InputError, did_you_mean, first_line

if TYPE_CHECKING:
    from huggingface_hub.utils import HfUri

_PREFIX = "hf://datasets/"
_ID = re.compile(r"((\w[\w.-]*)/\w[\w.-]*)(@.+)?", re.ASCII)


def hub_id(entry: str) -> str | None:
    """The `owner/name[@revision][/path]` of an entry of `data`, or None if it is or looks like a local path."""
    if entry.startswith(_PREFIX):
        return entry.removeprefix(_PREFIX)
    parts = _ID.fullmatch(entry)
    if parts is None or os.path.lexists(parts[2]) or parts[2] in ("data", "dataset", "datasets"):
        return None
    ending = PurePosixPath(parts[1].lower()).suffix
    return None if difflib.get_close_matches(ending, [*FORMATS, ".gz", ".zip"], cutoff=0.75) else entry


@dataclass(frozen=True)
class HubFile(FileSource):
    """A file of a Hub data set. It is downloaded when first read, so a few rows of a large data set cost one file."""

    repository: str
    commit: str
    path: str

    def content_digest(self) -> str:
        return digest_of(self.commit)

    def locate(self) -> Path:
        from huggingface_hub import hf_hub_download

        with _asking_the_hub(self.repository, self.commit, f"Data file '{self.name}'"):
            return Path(hf_hub_download(self.repository, self.path, repo_type="dataset", revision=self.commit))


def pinned_entry(entry: str, commits: dict[str, str]) -> str:
    """The entry with its commit written out. A commit that `commits` lacks is asked of the Hub, and added."""
    address, commit = _resolved(entry, commits)
    return f"{_PREFIX}{address.id}@{commit}/{address.path_in_repo}".removesuffix("/")


def find_on_hub(entry: str, request: SplitRequest) -> tuple[str, str, FileSelection]:
    """Returns a Hub entry's repository, its commit, and the wanted files in that commit."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    address, commit = _resolved(entry, {})
    name, inner = address.id, address.path_in_repo.strip("/")
    with _asking_the_hub(name, commit, f"The list of files of data '{name}'"), disable_progress_bars():
        # This pages through the commit's files and caches the list, so a later call needs no connection.
        wanted = [CARD_FILE, ".gitattributes"]
        folder = snapshot_download(name, repo_type="dataset", revision=commit, allow_patterns=wanted)
        paths = [file.path for file in get_cached_repo_tree(name, repo_type="dataset", revision=commit)]
    card = layouts.read_card(Path(folder, CARD_FILE), name)
    if not inner:
        return name, commit, layouts.choose_files(name, paths, card, request)
    if inner in paths:
        selection = FileSelection([inner])
    elif any(path.startswith(f"{inner}/") for path in paths):
        selection = layouts.choose_files(f"{name}/{inner}", paths, layouts.Card(), request, inner)
    elif matches := layouts.matching(paths, inner):
        selection = layouts.choose_matches(f"{name}/{inner}", matches, request)
    else:
        raise InputError(f"Data '{name}' has no file '{inner}'.{did_you_mean(inner, paths) or ' Check its path.'}")
    selection.classes = card.classes_of_file(selection.files[0])
    return name, commit, selection


def _resolved(entry: str, commits: dict[str, str]) -> tuple["HfUri", str]:
    from huggingface_hub import HfApi, constants, parse_hf_uri

    try:
        address = parse_hf_uri(f"{_PREFIX}{hub_id(entry)}")
    except ValueError as error:
        raise InputError(
            f"Data '{entry}' does not name a Hub data set. Write {_PREFIX}OWNER/NAME, and then any @REVISION or /PATH."
        ) from error
    revision = address.revision or "main"
    if (key := f"{address.id}@{revision}") not in commits:
        with _asking_the_hub(address.id, revision, f"Data '{entry}' is not a file or folder. It"):
            resolved = HfApi().resolve_revision(
                address.id, repo_type="dataset", revision=address.revision, local_files_only=constants.HF_HUB_OFFLINE
            )
        commits[key] = resolved.resolved
    return address, commits[key]


@contextlib.contextmanager
def _asking_the_hub(repository: str, revision: str, what: str) -> Iterator[None]:
    """Turns any failure of the Hub's client into an InputError about `what`."""
    try:
        yield
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        raise InputError(_why_not_given(repository, revision, what, error)) from error


def _why_not_given(repository: str, revision: str, what: str, error: Exception) -> str:
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    # The client wraps what it could not fetch in an error about its cache.
    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        terms = f"https://huggingface.co/datasets/{repository}"
        return f"Data set '{repository}' is gated. Accept its terms at {terms}, then run 'hf auth login'."
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"Data set '{repository}' has no revision '{revision}'. Give a branch, tag or commit of it."
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return (
            f"Data '{repository}' is not a file or folder, and the Hugging Face Hub did not give it: it shows no data "
            "set of that name. Check the spelling; a private data set needs 'hf auth login'."
        )
    download = f"hf download --repo-type dataset {repository} --revision {revision}"
    if constants.HF_HUB_OFFLINE:
        return f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or run '{download}' while online."
    return (
        f"{what} is not in the cache, and asking the Hugging Face Hub failed: {first_line(error.__cause__ or error)}. "
        f"Check the connection and try again, or give the folder that '{download} --local-dir DIR' fills elsewhere."
    )
