"""Data sets on the Hugging Face Hub. Their files are read like any others, so no type is inferred and no null added."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from anytune.data.readers.files import FORMATS, FileSource, digest_of
from anytune.data.readers.layouts import Choice, choose_files
from anytune.data.readers.splits import Request
from anytune.errors import InputError, first_line

_PREFIX = "hf://datasets/"
_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)", re.ASCII)


def hub_id(entry: str) -> str | None:
    """None for whatever is, or looks meant to be, a local path."""
    if entry.startswith(_PREFIX):
        return entry.removeprefix(_PREFIX)
    parts = _ID.fullmatch(entry)
    if parts is None or os.path.lexists(parts[1]) or parts[1] in ("data", "dataset", "datasets"):
        return None
    ending = PurePosixPath(entry.lower()).suffix
    return None if difflib.get_close_matches(ending, [*FORMATS, ".gz", ".zip"], cutoff=0.75) else entry


@dataclass(frozen=True)
class HubFile(FileSource):
    """Downloaded when it is first read, so a few rows of a large data set cost one file."""

    repository: str
    commit: str
    path: str

    def digest(self) -> str:
        return digest_of(self.name, self.request, self.commit)

    def locate(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, self.path, repo_type="dataset", revision=self.commit))
        except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
            raise _refusal(self.repository, f"Data file '{self.name}' did not download", error) from error


def find_on_hub(repository: str, request: Request) -> tuple[str, Choice]:
    """The newest commit, and the wanted files in it."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().dataset_info(repository, timeout=30)
    except Exception as error:  # The Hub's client raises its own errors and its HTTP library's.
        what = f"Data '{repository}' is not a file or folder, and the Hugging Face Hub did not give it"
        raise _refusal(repository, what, error) from error
    paths = [sibling.rfilename for sibling in info.siblings or ()]
    configs = info.card_data.get("configs") if info.card_data else None
    return str(info.sha), choose_files(repository, paths, configs, request)


def _refusal(repository: str, what: str, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return InputError(
            f"Data set '{repository}' is gated. Accept its terms at https://huggingface.co/datasets/{repository}, "
            "then run 'hf auth login'."
        )
    return InputError(
        f"{what}: {first_line(error)}. Check the name and the connection; a private data set needs 'hf auth login'. "
        f"To work offline, give the folder that 'hf download --repo-type dataset {repository}' fills."
    )
