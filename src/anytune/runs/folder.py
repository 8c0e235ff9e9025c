"""The run folder: claiming it, and the files that describe the run."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from anytune.data.chat.choice import portable_template
from anytune.data.encoder import Encoder
from anytune.data.readers.rows import Item
from anytune.data.readers.sources import portable
from anytune.errors import InputError
from anytune.recipe.files import to_yaml
from anytune.recipe.schema import Recipe
from anytune.runs import adapter_files, atomic
from anytune.runs.record import FORMAT_VERSION, GENERATION_FILE, METRICS_FILE, RECIPE_FILE, RECORD_FILE, read_record
from anytune.runs.saved_rows import json_lines, must_be_saved
from anytune.version import __version__

# The adapter's config comes first, so that an interrupted clearing leaves no adapter that seems whole.
_FIXED_FILES = (adapter_files.CONFIG_FILE, adapter_files.WEIGHTS_FILE, METRICS_FILE, RECIPE_FILE)


def check_usable(recipe: Recipe) -> Path:
    """The absolute path of `recipe.out`, if a run may be written there. Nothing on disk changes."""
    assert recipe.out is not None
    path = Path(recipe.out).expanduser().resolve()
    try:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        used = nearest == path and path.is_dir() and any(path.iterdir())
    except OSError as error:
        raise InputError(f"out '{recipe.out}' cannot be used: {error.strerror}.") from error
    if not nearest.is_dir():
        raise InputError(f"out '{recipe.out}' cannot be a folder, since '{nearest}' is a file. Choose another.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"out '{recipe.out}' cannot be written: no permission for '{nearest}'. Choose another.")
    if used and not recipe.overwrite:
        raise InputError(f"out '{recipe.out}' is already in use. Choose a new folder, or pass --overwrite.")
    if (path / "config.json").exists():
        raise InputError(f"out '{recipe.out}' holds a model, whose files a run would replace. Choose another.")
    if recipe.init_adapter is not None and Path(recipe.init_adapter).expanduser().resolve() == path:
        raise InputError(f"out '{recipe.out}' is also init_adapter, which a failed run would lose. Choose another.")
    return path


class RunFolder:
    """Writes one run. Creating it clears the files of any run before it, and no others."""

    def __init__(
        self,
        path: Path,
        recipe: Recipe,
        encoder: Encoder,
        rows: Mapping[str, Iterable[Item]],
        details: Mapping[str, Any],
    ) -> None:
        """`rows` gives those of `data` and `eval_data` again, in case they must be saved."""
        self.path = path
        recipe, files = self._repeatable(recipe, rows)
        files |= _tokenizer_files(encoder.tokenizer) | {RECIPE_FILE: to_yaml(recipe).encode("utf-8")}
        files[GENERATION_FILE] = json.dumps({"eos_token_id": encoder.stop_ids()}).encode("ascii") + b"\n"
        self._clear(keep={Path(str(file)) for file in (*(recipe.data or ()), *(recipe.eval_data or ()))})
        packages = {name: version(name) for name in ("torch", "transformers")}
        self._record = {
            "format_version": FORMAT_VERSION,
            "versions": {"anytune": __version__, **packages},
            **details,
            "files": sorted({*files, *_FIXED_FILES}),
            "summary": None,
        }
        path.mkdir(parents=True, exist_ok=True)
        atomic.write_json(path / RECORD_FILE, self._record)
        for name, content in files.items():
            (path / name).parent.mkdir(exist_ok=True)
            atomic.write_bytes(path / name, content)

    def log_step(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / METRICS_FILE).open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def finish(self, details: Mapping[str, Any], summary: Mapping[str, Any]) -> None:
        atomic.write_json(self.path / RECORD_FILE, {**self._record, **details, "summary": summary})

    def _repeatable(self, recipe: Recipe, rows: Mapping[str, Iterable[Item]]) -> tuple[Recipe, dict[str, bytes]]:
        """Rows from Python or a pipe are saved and paths made absolute, so that the recipe repeats the run anywhere."""
        files: dict[str, bytes] = {}
        changes: dict[str, Any] = {"chat_template": recipe.chat_template and portable_template(recipe.chat_template)}
        for key in ("data", "eval_data"):
            entries = getattr(recipe, key)
            if entries and must_be_saved(entries):
                files[f"saved_{key}.jsonl"] = json_lines(rows[key])
                entries = [str(self.path / f"saved_{key}.jsonl")]
                # The saved rows are that split alone.
                changes |= {"split": "train", "subset": None} if key == "data" else {}
            if entries:
                changes[key] = tuple(map(portable, entries))
        return recipe.model_copy(update=changes), files

    def _clear(self, keep: set[Path]) -> None:
        listed = (read_record(self.path) or {}).get("files")
        for name in (*_FIXED_FILES, *(listed if isinstance(listed, list) else ())):
            file = self.path / str(name)
            if file.parent.resolve().is_relative_to(self.path) and file not in keep and not file.is_dir():
                file.unlink(missing_ok=True)


def _tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = [file for file in Path(scratch).rglob("*") if file.is_file()]
        return {file.relative_to(scratch).as_posix(): file.read_bytes() for file in files}
