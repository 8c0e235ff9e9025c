"""Writes the files that describe a run, in a folder that has been claimed."""

import itertools
import json
import math
import tempfile
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.data.chat.choice import portable_template
from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.data.readers.rows import Item, Passage, Row, WrittenFloat
from anytune.data.readers.sources import is_pipe, portable
from anytune.data.store import StoredExamples
from anytune.models.adapters.lora import Lora
from anytune.models.loading.companion_files import code_and_processors, generation_values, licence_files
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, complete_checkpoint
from anytune.notices import notify
from anytune.recipe.files import to_yaml
from anytune.recipe.schema import Recipe
from anytune.runs import atomic
from anytune.runs.adapter_files import write_adapter
from anytune.runs.checkpoints import Checkpoints
from anytune.runs.claim import FIXED_FILES, EarlierRun, refuse_to_replace
from anytune.runs.record import (
    ADAPTER_FILES,
    FORMAT_VERSION,
    GENERATION_FILE,
    INIT_ADAPTER_FOLDER,
    MODEL_FILES,
    RECIPE_FILE,
    RECORD_FILE,
    REPORT_FILE,
    ignore_private_files,
    result_files_of,
    run_folder_of,
)
from anytune.runs.saved_recipe import saved_rows_name
from anytune.runs.tensor_files import write_model
from anytune.version import __version__


class RunFolder:
    def __init__(
        self,
        path: Path,
        recipe: Recipe,
        source: ModelSource,
        encoder: Encoder,
        rows: Mapping[str, Iterable[Item]],
        has_chats: bool,
        files: Mapping[str, bytes],
    ) -> None:
        """Nothing is written yet. `rows` gives those of `data` and `eval_data` again, in case they must be saved.

        `files` are further ones to write, by name.
        """
        self.path, self.checkpoints, self._source = path, Checkpoints(path), source
        # What the run's result is, as run.json and messages call it.
        self.result, self._result_files = (
            ("model", MODEL_FILES) if recipe.method == "full" else ("adapter", ADAPTER_FILES)
        )
        self._recipe, self._files = self._repeatable(recipe, rows)
        self._files |= _tokenizer_files(encoder.tokenizer) | {RECIPE_FILE: to_yaml(self._recipe).encode("utf-8")}
        if not (has_chats or encoder.has_own_template):
            # The model has learned nothing of the default.
            self._files.pop("chat_template.jinja", None)
        generation = {"eos_token_id": encoder.stop_ids()}
        # Now, since its towers may have to be downloaded.
        self._base = complete_checkpoint(source) if self.result == "model" else None
        if self.result == "model":
            generation = generation_values(source, encoder.stop_ids())
            beside = licence_files(source) | code_and_processors(source, encoder.own_template)
            self._files = {name: file.read_bytes() for name, file in beside.items()} | self._files
        self._files[GENERATION_FILE] = json.dumps(generation).encode("ascii") + b"\n"
        self._files |= files
        self.record: dict[str, Any] = {}

    def start(
        self,
        details: Mapping[str, Any],
        earlier: EarlierRun | None,
        logs: Iterable[Path],
        read: Collection[Path],
        init_adapter: Path | None,
    ) -> None:
        """In place of the earlier run, whose files and `logs` go, and no others. Those that this one `read` stay."""
        if init_adapter is not None:
            # It may be gone by the time of a resume, as another run's checkpoints are. The config comes last.
            own = (init_adapter / name for name in ("adapter_model.bin", *ADAPTER_FILES[::-1]))
            self._files |= {f"{INIT_ADAPTER_FOLDER}/{file.name}": file.read_bytes() for file in own if file.is_file()}
        refuse_to_replace(self.path, (*self._files, *self._result_files), earlier)
        kept: list[str] = []
        if earlier is not None:
            # run.json goes last, so after a kill it still tells whose the files that are left are.
            self._remove(result_files_of(earlier.record))
            self.checkpoints.remove_all()
            kept = [name for name in earlier.files if (self.path / name).resolve() in read]
            self._remove([*logs, *(name for name in earlier.files if name not in kept)])
        self._write({"id": uuid.uuid4().hex, "resumed_at": [], **details}, kept)

    def resume(self, details: Mapping[str, Any], earlier: EarlierRun) -> None:
        assert earlier.checkpoint is not None
        refuse_to_replace(self.path, self._files, earlier)
        self.checkpoints.remove_unfinished()
        for checkpoint in earlier.damaged:
            checkpoint.set_aside("damaged")
        if earlier.has_damaged_result:
            self.set_result_aside()
        # It tells of a run that has ended.
        with suppress(OSError):
            self._remove([REPORT_FILE])
        resumed_at = [*earlier.record["resumed_at"], earlier.checkpoint.step]
        self._write({"id": earlier.record["id"], "resumed_at": resumed_at, **details}, earlier.files)

    def update(self, **fields: Any) -> None:
        self.record |= fields
        atomic.write_json(self.path / RECORD_FILE, self.record)

    def write_result(self, folder: Path, model: Any, lora: Lora, sharded: Mapping[str, Blockwise]) -> None:
        """`folder` is the run's, or a checkpoint's. `sharded` reads the weights of which `lora` has only a piece."""
        if self._base is not None:
            write_model(folder, model, self._source, sharded, self._base)
        else:
            gathered = {name: read() for name, read in sharded.items()}
            write_adapter(folder, model, lora.holding(lora.trained_tensors() | gathered))

    def remove_result(self) -> None:
        self._remove(self._result_files)

    def set_result_aside(self) -> None:
        """It is about to be replaced, and is not known to be worse."""
        if files := [self.path / name for name in self._result_files if (self.path / name).exists()]:
            folders = (self.path / f"earlier-{self.result}-{number}" for number in itertools.count(1))
            (aside := next(folder for folder in folders if not folder.exists())).mkdir()
            for file in files:
                file.rename(aside / file.name)
            notify(f"the {self.result} that it had saved is now in '{aside}'.")

    def _write(self, details: Mapping[str, Any], other_files: Iterable[str]) -> None:
        versions = {"anytune": __version__, **{name: version(name) for name in ("torch", "transformers")}}
        files = sorted({*self._files, *self._result_files, *FIXED_FILES, *other_files})
        self.path.mkdir(parents=True, exist_ok=True)
        self.record |= {"format_version": FORMAT_VERSION, "versions": versions, "result": self.result}
        self.update(**details, files=files, summary=None)
        ignore_private_files(self.path)
        for name, content in self._files.items():
            # A disk that is nearly full has no room for a second copy.
            if not ((file := self.path / name).is_file() and file.read_bytes() == content):
                file.parent.mkdir(exist_ok=True)
                atomic.write_bytes(file, content)
        self._files.clear()

    def _remove(self, names: Iterable[str | Path]) -> None:
        for file in (self.path / name for name in names):
            if file.parent.resolve().is_relative_to(self.path) and (file.is_symlink() or not file.is_dir()):
                file.unlink(missing_ok=True)
                atomic.partial_of(file).unlink(missing_ok=True)
                with suppress(OSError):
                    for folder in file.relative_to(self.path).parents[:-1]:
                        (self.path / folder).rmdir()

    def _repeatable(self, recipe: Recipe, rows: Mapping[str, Iterable[Item]]) -> tuple[Recipe, dict[str, bytes]]:
        """Rows from Python or a pipe are saved and paths made absolute, so that the recipe repeats the run anywhere."""
        files: dict[str, bytes] = {}
        changes: dict[str, Any] = {"chat_template": recipe.chat_template and portable_template(recipe.chat_template)}
        for key in ("data", "eval_data"):
            entries = getattr(recipe, key)
            if entries and must_be_saved(entries):
                files[saved_rows_name(key)] = json_lines(rows[key], recipe.encoding)
                entries = [str(self.path / saved_rows_name(key))]
                # The saved rows are that split alone.
                changes |= {"split": "train", "subset": None} if key == "data" else {}
            if entries:
                changes[key] = tuple(map(portable, entries))
        return recipe.model_copy(update=changes), files


def _tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = [file for file in Path(scratch).rglob("*") if file.is_file()]
        return {file.relative_to(scratch).as_posix(): file.read_bytes() for file in files}


def must_be_saved(data: Sequence[Any]) -> bool:
    return not isinstance(data[0], str) or any(map(is_pipe, data))


def json_lines(items: Iterable[Item], encoding: str | None = None) -> bytes:
    """`encoding` is the recipe's, in which the rows will be read back."""
    return "".join(_written(_fields(item)) + "\n" for item in items).encode(encoding or "ascii")


def _fields(item: Item) -> Mapping[str, Any] | None:
    """A row that could not be read stays one, so that the others keep their numbers."""
    return item.fields if isinstance(item, Row) else {"text": item.text} if isinstance(item, Passage) else None


def _written(value: Any) -> str:
    """As `json.dumps`, but a number keeps its spelling."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_written(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, WrittenFloat):
        return value.written if math.isfinite(value) else json.dumps(value.written)
    return json.dumps(value)


TRAINED_ROWS_FILE = "trained_rows.bin"
_DIGEST = "<u8"
# Among the digests, it stands for the rows of an earlier run that left none.
UNKNOWN_ROWS = np.zeros(1, np.uint64)


def digests_file(training: Sequence[Example], earlier: Iterable[Path]) -> bytes:
    """The file's content, which takes in the rows of the `earlier` runs from which this one goes on."""
    assert isinstance(training, StoredExamples)
    inherited = [UNKNOWN_ROWS if (x := read_digests(run_folder_of(folder))) is None else x for folder in earlier]
    return np.unique(np.concatenate([training.column("content_digest"), *inherited])).astype(_DIGEST).tobytes()


def read_digests(run: Path) -> NDArray[np.uint64] | None:
    """None if the folder has no such file that can be read."""
    try:
        return np.frombuffer((run / TRAINED_ROWS_FILE).read_bytes(), _DIGEST)
    except (OSError, ValueError):
        return None
