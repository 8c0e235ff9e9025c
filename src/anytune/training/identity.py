"""What makes a run the run that it is, so that `--resume` goes on only with that one."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import xxhash

from anytune.errors import InputError
from anytune.models.checkpoint import weight_files
from anytune.models.lora import Lora
from anytune.models.source import ModelSource
from anytune.recipe.schema import Recipe
from anytune.training.inputs import Splits

# Where and how it runs, and what it reports. Every key that is in none of these three must stay as it was.
_FREE = {
    *("trust_remote_code", "precision", "device", "kernels", "tf32", "memory_limit", "recompute", "share_prefix"),
    *("out", "overwrite", "resume", "save_every", "keep_checkpoints", "eval_every", "samples", "log_to"),
}
# These name things that may move, so their contents are compared.
_BY_CONTENT = {"model", "revision", "init_adapter", "targets", "data", "eval_data"}
# These matter only where they change a token or a label.
_OF_DATA = {
    *("split", "subset", "max_rows", "columns", "skip_bad_rows", "eval_split"),
    *("system", "train_on", "chat_template", "template_args", "max_length"),
}
_PIECES, _PIECE_BYTES = 64, 1 << 14
_LONGEST_SHOWN = 60


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    fingerprints: dict[str, str | None]
    started: datetime
    # The model's name, the revision that was asked for, and the commit that this was then.
    base: tuple[str, str | None, str | None]

    @classmethod
    def of_run(cls, out: Path, record: dict[str, Any]) -> "Identity":
        try:
            own, base = record["identity"], record["base"]
            started, names = (
                datetime.fromisoformat(record["started"]),
                (base["model"], own["revision"], base["revision"]),
            )
            return cls(dict(own["settings"]), dict(own["fingerprints"]), started, names)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"The run.json of '{out}' is damaged. Pass --overwrite instead to start again.") from None

    def record(self) -> dict[str, Any]:
        own = {"settings": self.settings, "fingerprints": self.fingerprints, "revision": self.base[1]}
        return {"started": self.started.isoformat(), "identity": own}

    def pinned(self, model: str, revision: str | None) -> str | None:
        """A branch may have moved since the run began."""
        return self.base[2] if model == self.base[0] and revision in (None, self.base[1]) else revision

    def refuse_changes(self, now: "Identity", out: Path) -> None:
        # A key that is newer than the run had its default.
        before = {key: self.settings.get(key, Recipe.model_fields[key].default) for key in now.settings}
        keys = {
            key: f"{key} was {_shown(before[key])} and is now {_shown(value)}"
            for key, value in now.settings.items()
            if value != before[key]
        }
        differs = {name for name, value in now.fingerprints.items() if value != self.fingerprints.get(name)}
        changes = [change for key, change in keys.items() if key not in _OF_DATA]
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
            changes += [change for key, change in keys.items() if key in _OF_DATA] or [vague]
        if changes:
            raise InputError(
                f"The run in '{out}' cannot be resumed: {'; '.join(changes)}. Put that back, or start a new run. "
                "With another --out, --init-adapter starts it from one of this run's checkpoints."
            )


def identify(
    recipe: Recipe, source: ModelSource, splits: Splits, start: Lora, started: datetime, revision: str | None
) -> Identity:
    settings = {key: getattr(recipe, key) for key in Recipe.model_fields if key not in _FREE | _BY_CONTENT}
    fingerprints = {
        "model": _of_model(source),
        "init_adapter": recipe.init_adapter and _of_adapter(start),
        "targets": xxhash.xxh3_64_hexdigest(" ".join(sorted(start.modules)).encode()),
        **splits.fingerprints,
    }
    as_stored = json.loads(json.dumps(settings, default=str))
    return Identity(as_stored, fingerprints, started, (source.name, revision, source.commit))


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def _of_model(source: ModelSource) -> str:
    """From pieces of each file, since reading all of a large model again would take minutes."""
    file = source.file("config.json")
    config = json.loads(file.read_bytes()) if file else {}
    meaning = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    digest = xxhash.xxh3_128(json.dumps(meaning, sort_keys=True).encode())
    for path in weight_files(source):
        size = path.stat().st_size
        with path.open("rb") as weights:
            for start in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                weights.seek(start)
                digest.update(weights.read(_PIECE_BYTES))
    return digest.hexdigest()


def _of_adapter(lora: Lora) -> str:
    digest = xxhash.xxh3_128(repr(sorted((name, lora.scale(x)) for name, x in lora.modules.items())).encode())
    for _, tensor in sorted(lora.trained_tensors().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
