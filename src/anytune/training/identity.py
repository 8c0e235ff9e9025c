"""What makes a run the run that it is, so that `--resume` goes on only with that one."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import xxhash

from anytune.data.readers.sources import portable
from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.models.adapters.lora import Lora
from anytune.models.loading.checkpoint import computation_fingerprint, fingerprint
from anytune.models.loading.source import ModelSource
from anytune.recipe import COMPARED_BY_CONTENT, DATA_KEYS, MIGRATED_KEYS, RUNTIME_KEYS
from anytune.recipe.schema import Recipe
from anytune.runs.saved_recipe import implied_keys

_LONGEST_SHOWN = 60


class ChangedError(InputError):
    pass


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    fingerprints: dict[str, str | None]
    # A template that writes the date writes this one.
    started: str
    # Where its inputs were found.
    model: str
    commit: str | None
    init_adapter: str | None
    asked_revision: str | None
    # Digests of the recipe, as it was given and as it was resolved.
    recipes: list[str | None]
    # The values that it took for keys which its command did not set: inherited ones, or those that format 1 meant.
    implied: dict[str, Any] = field(default_factory=dict)
    # The commit that each branch of its Hub data was at.
    data_commits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_run(cls, out: Path, record: dict[str, Any]) -> "Identity":
        try:
            return replace(cls(**record["identity"]), implied=implied_keys(out, record))
        except TypeError:
            raise InputError(f"The run.json of '{out}' is damaged. Remove it, to resume from a checkpoint.") from None

    def pinned(self, model: str, revision: str | None) -> str | None:
        """A branch may have moved since the run began."""
        return self.commit if model == self.model and revision in (None, self.asked_revision) else revision

    def began_at(self, init_adapter: str | None) -> bool:
        return init_adapter is not None and str(Path(init_adapter).expanduser().resolve()) == self.init_adapter

    def was_given(self, recipe: Recipe) -> bool:
        """Whether the recipe names the same things as before, whatever has become of them."""
        return (digest := _of_recipe(recipe)) is not None and digest in self.recipes

    def refuse_changes(self, now: "Identity", out: Path, if_misread: str) -> None:
        """`if_misread` is the way on for a run whose rows this release may read differently, and else empty."""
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
        if "init_adapter" in differs:
            changes.append("init_adapter is not what the run started from")
        if "targets" in differs and not differs & {"model", "init_adapter"}:
            changes.append("targets names other layers")
        if rows := [name for name in ("data", "eval_data") if name in differs]:
            # Rows that are held out of `data` change with it.
            rows = ["data"] if now.settings["eval_split"] else rows
            vague = f"{' and '.join(rows)} now give{'s' * (len(rows) == 1)} other rows, tokens or labels"
            changes += [change for key, change in keys.items() if key in DATA_KEYS] or [vague]
        if rows and if_misread:
            raise ChangedError(f"The run in '{out}' cannot be resumed: {'; '.join(changes)}. {if_misread}")
        if changes:
            flag = "--model" if self.settings.get("method") == "full" else "--init-adapter"
            raise ChangedError(
                f"The run in '{out}' cannot be resumed: {'; '.join(changes)}. Put that back, or start a new run with "
                f"--overwrite or another --out. In another, {flag} can start from a checkpoint of this one."
            )


def identify(
    asked: Recipe, recipe: Recipe, source: ModelSource, splits: Splits, start: Lora, started: datetime
) -> Identity:
    settings = {
        key: getattr(recipe, key) for key in Recipe.model_fields if key not in RUNTIME_KEYS | COMPARED_BY_CONTENT
    }
    # It decides which states could be the best.
    settings["eval_every"] = recipe.eval_every if recipe.keep_best else None
    fingerprints = {
        "model": fingerprint(source),
        "computation": computation_fingerprint(source),
        "init_adapter": recipe.init_adapter and _of_adapter(start),
        "targets": xxhash.xxh3_64_hexdigest(" ".join(sorted(start.modules)).encode()),
        **splits.fingerprints,
    }
    as_stored = json.loads(json.dumps(settings, default=str))
    places = source.name, source.commit, recipe.init_adapter, asked.revision
    return Identity(as_stored, fingerprints, started.isoformat(), *places, [_of_recipe(asked), _of_recipe(recipe)])


def _of_recipe(recipe: Recipe) -> str | None:
    """None if it holds rows, and not just their names."""
    # The digests of format 1 were made without the migrated keys.
    values = {key: getattr(recipe, key) for key in recipe.model_fields_set - RUNTIME_KEYS - MIGRATED_KEYS}
    for key in {"data", "eval_data"} & values.keys():
        if not all(isinstance(entry, str) for entry in values[key] or ()):
            return None
        values[key] = values[key] and list(map(portable, values[key]))
    changed = {key: value for key, value in values.items() if value != Recipe.model_fields[key].default}
    return xxhash.xxh3_64_hexdigest(json.dumps(changed, sort_keys=True, default=str).encode())


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def _of_adapter(lora: Lora) -> str:
    digest = xxhash.xxh3_128(repr(sorted((name, lora.scale(x)) for name, x in lora.modules.items())).encode())
    for _, tensor in sorted(lora.trained_tensors().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
