"""A run's identity: the settings and inputs that must be unchanged for `--resume` to continue the run.

The last three functions serve runs that began in format 1 of the run folder, whose release read some data differently.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import xxhash

from anytune.data.audit import Audit
from anytune.data.readers.sources import portable
from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.models.adapters.lora import Lora
from anytune.models.loading.checkpoint import computation_fingerprint, fingerprint, vision_fingerprint
from anytune.models.loading.source import ModelSource
from anytune.notices import abridged
from anytune.recipe import CODE_KEYS, COMPARED_BY_CONTENT, DATA_KEYS, MIGRATED_KEYS, RUNTIME_KEYS
from anytune.recipe.functions import as_saved, names_in
from anytune.recipe.mixing import as_written
from anytune.recipe.schema import Recipe
from anytune.runs import atomic
from anytune.runs.claim import EarlierRun
from anytune.runs.format_1 import candidate_recipes
from anytune.runs.record import RECORD_FILE, ignore_private_files
from anytune.runs.saved_recipe import EARLIER_DEFAULTS, implied_keys, read_run_recipe
from anytune.runs.trained_recipe import prompt_files, prompt_keys, read_system

_LONGEST_SHOWN = 60


class ChangedError(InputError):
    """A resume was refused, since the recipe or its inputs differ from the run's."""


@dataclass(frozen=True)
class Identity:
    """run.json stores these fields by name."""

    # The recipe keys that decide what is learned.
    settings: dict[str, Any]
    # Digests of the model, the starting adapter, the adapted modules and the tokenised rows.
    fingerprints: dict[str, str | None]
    # The date that a chat template writes: when the run started, or the first that it goes on from.
    started: str
    # Where the base model and the starting adapter were found.
    model: str
    commit: str | None
    init_adapter: str | None
    asked_revision: str | None
    # Digests of the recipe, as it was given and as it was resolved.
    recipes: list[str | None]
    # Values for keys that the run's command did not set: inherited ones, or those that format 1 implied.
    implied: dict[str, Any] = field(default_factory=dict)
    # The commit that each branch of the run's Hub data was at.
    data_commits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_run(cls, out: Path, record: dict[str, Any]) -> "Identity":
        try:
            return replace(cls(**record["identity"]), implied=implied_keys(out, record))
        except TypeError:
            raise InputError(f"The run.json of '{out}' is damaged. Remove it, to resume from a checkpoint.") from None

    def pinned(self, model: str, revision: str | None) -> str | None:
        """The revision to resume with: the run's commit, since a branch may have moved, unless another is given."""
        return self.commit if model == self.model and revision in (None, self.asked_revision) else revision

    def began_at(self, init_adapter: str | None) -> bool:
        return init_adapter is not None and str(Path(init_adapter).expanduser().resolve()) == self.init_adapter

    def was_given(self, recipe: Recipe) -> bool:
        """Whether the recipe names the same inputs as the run's did, even if those have since changed or gone."""
        return (digest := _recipe_digest(recipe)) is not None and digest in self.recipes

    def refuse_changes(self, now: "Identity", out: Path, advice: str) -> None:
        """Raise ChangedError, naming each difference from `now`. `advice` is the run's `format_1_advice`."""
        # A key that is newer than the run had its default, unless its migration says otherwise.
        before = {key: Recipe.model_fields[key].default for key in now.settings} | self.implied | self.settings
        keys = {
            key: f"{key} was {_shown(before[key])} and is now {_shown(value)}"
            for key, value in now.settings.items()
            if value != before[key]
        }
        differs = {name for name, value in now.fingerprints.items() if value != self.fingerprints.get(name)}
        # A config also has keys that change nothing, such as use_cache.
        if "computation" not in differs:
            differs.discard("model")
        changes = [change for key, change in keys.items() if key not in DATA_KEYS]
        if "model" in differs:
            changes.append("model has other weights or another config")
        elif "vision" in differs and "vision" in self.fingerprints:
            changes.append(keys.get("processor_args") or "model has another vision tower or image processor")
        if "init_adapter" in differs:
            changes.append("init_adapter is not what the run started from")
        if "teacher" in differs:
            changes.append("teacher has other weights or another config")
        if "targets" in differs and not differs & {"model", "init_adapter"}:
            changes.append("targets names other layers")
        if rows := [name for name in ("data", "eval_data") if name in differs]:
            # Rows that are held out of `data` change with it.
            rows = ["data"] if now.settings["eval_split"] else rows
            what = "tokens, labels or images" if "vision" in now.fingerprints else "tokens or labels"
            vague = f"{' and '.join(rows)} now {'gives' if len(rows) == 1 else 'give'} other rows, {what}"
            changes += [change for key, change in keys.items() if key in DATA_KEYS] or [vague]
        if not (rows and advice):
            flag = "--model" if self.settings.get("method") == "full" else "--init-adapter"
            advice = (
                "Put that back, or start a new run with --overwrite or another --out. "
                f"In another, {flag} can start from a checkpoint of this one."
            )
        if changes:
            raise ChangedError(f"The run in '{out}' cannot be resumed: {'; '.join(dict.fromkeys(changes))}. {advice}")


def identify(
    asked: Recipe, recipe: Recipe, source: ModelSource, splits: Splits, start: Lora, started: datetime
) -> Identity:
    """`asked` is the recipe as the user gave it, and `recipe` the resolved one."""
    settings = {
        key: getattr(recipe, key) for key in Recipe.model_fields if key not in RUNTIME_KEYS | COMPARED_BY_CONTENT
    }
    # Functions are compared by name, so that a run can go on once one has been mended.
    settings |= {key: names_in(entries) for key in CODE_KEYS if (entries := settings[key])}
    # With keep_best, eval_every decides which steps could be the best, and metrics which of them is.
    settings |= {"eval_every": recipe.eval_every} if recipe.keep_best else {"eval_every": None, "metrics": None}
    fingerprints = {
        "model": fingerprint(source),
        "computation": computation_fingerprint(source),
        "init_adapter": recipe.init_adapter and _adapter_digest(start),
        "targets": xxhash.xxh3_64_hexdigest(" ".join(sorted(start.modules)).encode()),
        **splits.fingerprints,
        **({"vision": vision_fingerprint(source)} if splits.images else {}),
    }
    return Identity(
        # Through JSON, so that they compare equal with the stored settings.
        settings=json.loads(json.dumps(settings, default=str)),
        fingerprints=fingerprints,
        started=started.isoformat(),
        model=source.name,
        commit=source.commit,
        init_adapter=recipe.init_adapter,
        asked_revision=asked.revision,
        recipes=[_recipe_digest(asked), _recipe_digest(recipe)],
    )


def _recipe_digest(recipe: Recipe) -> str | None:
    """None if the recipe holds rows themselves, and not just the names of files."""
    # The digests of format 1 were made without the migrated keys.
    values = {key: getattr(recipe, key) for key in recipe.model_fields_set - RUNTIME_KEYS - MIGRATED_KEYS}
    for key in {"data", "eval_data"} & values.keys():
        if not all(isinstance(entry, str) for entry in values[key] or ()):
            return None
        values[key] = values[key] and [as_written(portable(entry)) for entry in values[key]]
    values |= {key: list(map(as_saved, entries)) for key in CODE_KEYS if (entries := values.get(key))}
    defaults = {key: field.default for key, field in Recipe.model_fields.items()}
    changed = {key: x for key, x in values.items() if x not in (defaults[key], (defaults | EARLIER_DEFAULTS)[key])}
    return xxhash.xxh3_64_hexdigest(json.dumps(changed, sort_keys=True, default=str).encode())


def _shown(value: Any) -> str:
    return "not set" if value is None else abridged(json.dumps(value, ensure_ascii=False), _LONGEST_SHOWN)


def _adapter_digest(lora: Lora) -> str:
    digest = xxhash.xxh3_128(repr(sorted((name, lora.scale(x)) for name, x in lora.modules.items())).encode())
    for _, tensor in sorted(lora.trained_tensors().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_as_in_format_1(
    recipe: Recipe, fingerprints: Mapping[str, str | None], read: Callable[[Recipe], tuple[Splits, Audit]]
) -> tuple[Recipe, Splits, Audit]:
    """The recipe whose rows have the run's `fingerprints`, and those rows. If there is none, `recipe` and its rows.

    Format 1 chose more files from a folder or a glob, so the candidates list those files by name.
    """
    for candidate in (recipe, *candidate_recipes(recipe)):
        with suppress(InputError):
            splits, audit = read(candidate)
            if splits.fingerprints.items() <= fingerprints.items():
                return candidate, splits, audit
    return recipe, *read(recipe)


def format_1_advice(out: Path, resumed: EarlierRun) -> str:
    """What to do if a run of format 1 cannot be resumed since its rows read differently; "" for any other run."""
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


def upgrade_finished_run(out: Path, finished: EarlierRun) -> None:
    """Give a finished run of format 1 the files that let it be uploaded, and be prompted without its data."""
    if (record := finished.record)["format_version"] > 1:
        return
    ignore_private_files(out)
    files = prompt_files(read_system(out), prompt_keys(read_run_recipe(out), record))
    # A file of such a name that is there already may be the user's.
    if lacking := [name for name in files if not (out / name).exists()]:
        for name in lacking:
            atomic.write_bytes(out / name, files[name])
        atomic.write_json(out / RECORD_FILE, record | {"files": sorted({*record["files"], *lacking})})
