"""Says why the Hub did not give a model, and what to do about it."""

from contextlib import suppress

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from anytune.errors import InputError, first_line
from anytune.models.quantization import refusal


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
        return refusal(name, "gguf")
    start, fetch = f"Model '{name}' has no config.json", f"Run '{download} --local-dir DIR'"
    if "params.json" in files:
        return InputError(f"{start}, since it is in Meta's format. {fetch}, and give DIR as the model.")
    if "adapter_config.json" in files:
        return InputError(f"{start}, since it is an adapter. {fetch}, and pass DIR as --init-adapter.")
    return InputError(f"{start}. Give a repository that transformers can load.")
