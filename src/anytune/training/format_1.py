"""What a resume does only for a run that began in format 1."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from anytune.data.audit import Audit
from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.recipe.schema import Recipe
from anytune.runs import atomic
from anytune.runs.claim import EarlierRun
from anytune.runs.format_1 import candidate_recipes
from anytune.runs.record import RECORD_FILE, ignore_private_files
from anytune.runs.saved_recipe import read_run_recipe
from anytune.runs.trained_recipe import prompt_files, prompt_keys, read_system


def read_as_then(
    recipe: Recipe, fingerprints: Mapping[str, str | None], read: Callable[[Recipe], tuple[Splits, Audit]]
) -> tuple[Recipe, Splits, Audit]:
    """The recipe that gives rows with the run's `fingerprints`, and those rows. If none does, `recipe` as it is."""
    for candidate in (recipe, *candidate_recipes(recipe)):
        with suppress(InputError):
            splits, audit = read(candidate)
            if splits.fingerprints.items() <= fingerprints.items():
                return candidate, splits, audit
    return recipe, *read(recipe)


def if_misread(out: Path, resumed: EarlierRun) -> str:
    """The way on for a run of format 1, some of whose rows would have been misread. Empty for any other."""
    if resumed.record["format_version"] > 1:
        return ""
    cause = (
        "If its data has changed, put that back. If not, this release "
        "reads that data differently from the one that began the run"
    )
    if (weights := out if resumed.is_finished else resumed.checkpoint and resumed.checkpoint.path) is None:
        return f"{cause}. It has saved nothing yet, so start it again with --overwrite."
    result, flag = ("model", "--model") if resumed.record.get("result") == "model" else ("adapter", "--init-adapter")
    return f"{cause}. Its {result} still opens, and a new run with another --out goes on from it: {flag} '{weights}'."


def complete(out: Path, finished: EarlierRun) -> None:
    """Gives a finished run of format 1 the files with which it can be uploaded, and asked without its data."""
    if (record := finished.record)["format_version"] > 1:
        return
    ignore_private_files(out)
    files = prompt_files(read_system(out), prompt_keys(read_run_recipe(out), record))
    # A file of such a name that is there already may be the user's.
    if lacking := [name for name in files if not (out / name).exists()]:
        for name in lacking:
            atomic.write_bytes(out / name, files[name])
        atomic.write_json(out / RECORD_FILE, record | {"files": sorted({*record["files"], *lacking})})
