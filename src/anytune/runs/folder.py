"""Writes a run's files in the folder that `claim_folder` has locked: its recipe, tokenizer, result and rows."""

import codecs
import hashlib
import io
import itertools
import json
import math
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from anytune.data.chat.choice import portable_template
from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.data.readers.rows import Item, Passage, Row, WrittenFloat
from anytune.data.readers.sources import is_pipe, portable
from anytune.data.store import StoredExamples
from anytune.model_types import CausalLM, Tokenizer
from anytune.models.adapters.lora import Lora
from anytune.models.loading.companion_files import (
    code_and_processors,
    generation_values,
    licence_files,
    processor_files_with,
)
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, complete_checkpoint
from anytune.notices import notify
from anytune.recipe import CODE_KEYS
from anytune.recipe.files import to_yaml
from anytune.recipe.functions import as_saved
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

TRAINED_ROWS_FILE = "trained_rows.bin"
_DIGEST_DTYPE = "<u8"
# This digest stands for the rows of an earlier run that saved no digests.
UNKNOWN_ROWS = np.zeros(1, np.uint64)

_MOST_ROW_BYTES_HELD = 64 << 20


class RunFolder:
    """The folder of the run that is training. `record` is its run.json as last written."""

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
        """Gathers the run's small files in memory, and writes nothing yet.

        `rows` gives the rows of `data` and `eval_data`, in case they must be saved. `files` are more files, by name.
        """
        self.path, self.checkpoints, self._source = path, Checkpoints(path), source
        # `result` is what run.json and messages call the trained weights.
        self.result = "model" if recipe.method == "full" else "adapter"
        self._result_files = result_files_of({"result": self.result})
        repeatable, self._files = self._repeatable(recipe, rows)
        self._files |= _tokenizer_files(encoder.tokenizer) | {RECIPE_FILE: to_yaml(repeatable).encode("utf-8")}
        if not (has_chats or encoder.has_own_template):
            # No chat was trained, so the model has not learned the default template.
            self._files.pop("chat_template.jinja", None)
        generation = {"eos_token_id": encoder.stop_ids()}
        # A multimodal model's towers may have to be downloaded, which should fail before training.
        self._base = complete_checkpoint(source) if self.result == "model" else None
        if self.result == "model":
            generation = generation_values(source, encoder.stop_ids())
            beside = licence_files(source) | code_and_processors(source, encoder.own_template)
            self._files = {name: file.read_bytes() for name, file in beside.items()} | self._files
            changed = processor_files_with(source, source.processor_args)
            self._files |= {name: json.dumps(values, indent=2).encode("ascii") for name, values in changed.items()}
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
        """Starts a new run in place of `earlier`, whose files and `logs` are removed, except those in `read`."""
        if init_adapter is not None:
            # A resume needs a copy, since the original may be a checkpoint that is pruned. The config comes last.
            own = (init_adapter / name for name in ("adapter_model.bin", *ADAPTER_FILES[::-1]))
            self._files |= {f"{INIT_ADAPTER_FOLDER}/{file.name}": file.read_bytes() for file in own if file.is_file()}
        refuse_to_replace(self.path, (*self._files, *self._result_files), earlier)
        kept: list[str] = []
        if earlier is not None:
            # run.json is replaced last, so after a kill it still lists the files that are left.
            self._remove(result_files_of(earlier.record))
            self.checkpoints.remove_all()
            kept = [name for name in earlier.files if (self.path / name).resolve() in read]
            self._remove([*logs, *(name for name in earlier.files if name not in kept)])
        self._write({"id": uuid.uuid4().hex, "resumed_at": [], **details}, kept)

    def resume(self, details: Mapping[str, Any], earlier: EarlierRun) -> None:
        """Continues `earlier` from its checkpoint, and sets aside whatever of it is damaged."""
        assert earlier.checkpoint is not None
        refuse_to_replace(self.path, self._files, earlier)
        self.checkpoints.remove_unfinished()
        for checkpoint in earlier.damaged:
            checkpoint.set_aside("damaged")
        if earlier.has_damaged_result:
            self.set_result_aside()
        # The report describes a run that had ended.
        with suppress(OSError):
            self._remove([REPORT_FILE])
        resumed_at = [*earlier.record["resumed_at"], earlier.checkpoint.step]
        self._write({"id": earlier.record["id"], "resumed_at": resumed_at, **details}, earlier.files)

    def update(self, **fields: Any) -> None:
        self.record |= fields
        atomic.write_json(self.path / RECORD_FILE, self.record)

    def write_result(self, folder: Path, model: CausalLM, lora: Lora, sharded: Mapping[str, Blockwise]) -> None:
        """Writes the adapter or the model into the run's folder or a checkpoint's.

        `sharded` has a reader for each weight of which `lora` holds only this rank's shard.
        """
        if self._base is not None:
            write_model(folder, model, self._source, sharded, self._base)
        else:
            gathered = {name: read() for name, read in sharded.items()}
            write_adapter(folder, model, lora.with_tensors(lora.trained_tensors() | gathered))

    def remove_result(self) -> None:
        self._remove(self._result_files)

    def set_result_aside(self) -> None:
        """Moves the saved result to a subfolder, since it is about to be replaced and may be the better one."""
        if files := [self.path / name for name in self._result_files if (self.path / name).exists()]:
            folders = (self.path / f"earlier-{self.result}-{number}" for number in itertools.count(1))
            (aside := next(folder for folder in folders if not folder.exists())).mkdir()
            for file in files:
                file.rename(aside / file.name)
            notify(f"the {self.result} that the run had saved is now in '{aside}'.")

    def _write(self, details: Mapping[str, Any], other_files: Iterable[str]) -> None:
        versions = {"anytune": __version__, **{name: version(name) for name in ("torch", "transformers")}}
        files = sorted({*self._files, *self._result_files, *FIXED_FILES, *other_files})
        self.path.mkdir(parents=True, exist_ok=True)
        self.record |= {"format_version": FORMAT_VERSION, "versions": versions, "result": self.result}
        self.update(**details, files=files, summary=None)
        ignore_private_files(self.path)
        for name, content in self._files.items():
            with io.BytesIO(content) if isinstance(content, bytes) else content as stream:
                _write_if_changed(self.path / name, stream)
        self._files.clear()

    def _remove(self, names: Iterable[str | Path]) -> None:
        """Removes these files, and any folders that this leaves empty. It never reaches outside the run."""
        for file in (self.path / name for name in names):
            if file.parent.resolve().is_relative_to(self.path) and (file.is_symlink() or not file.is_dir()):
                file.unlink(missing_ok=True)
                atomic.partial_of(file).unlink(missing_ok=True)
                atomic.remove_empty(self.path / folder for folder in file.relative_to(self.path).parents[:-1])

    def _repeatable(
        self, recipe: Recipe, rows: Mapping[str, Iterable[Item]]
    ) -> tuple[Recipe, dict[str, bytes | IO[bytes]]]:
        """The recipe with absolute paths, and files for rows from Python or a pipe, so that it repeats the run."""
        files: dict[str, bytes | IO[bytes]] = {}
        changes: dict[str, Any] = {"chat_template": recipe.chat_template and portable_template(recipe.chat_template)}
        changes |= {key: tuple(map(as_saved, entries)) for key in CODE_KEYS if (entries := getattr(recipe, key))}
        for key in ("data", "eval_data"):
            entries = getattr(recipe, key)
            if entries and (not isinstance(entries[0], str) or any(map(is_pipe, entries))):
                # Rows with images may not fit in memory.
                files[saved_rows_name(key)] = spool = tempfile.SpooledTemporaryFile(_MOST_ROW_BYTES_HELD)  # noqa: SIM115
                for line in json_lines(rows[key], recipe.encoding):
                    spool.write(line)
                entries = [str(self.path / saved_rows_name(key))]
                # The saved rows are that split alone.
                changes |= {"split": "train", "subset": None} if key == "data" else {}
            if entries:
                changes[key] = tuple(map(portable, entries))
        return recipe.model_copy(update=changes), files


def _write_if_changed(file: Path, content: IO[bytes]) -> None:
    """A disk that is nearly full has no room for a second copy."""

    def digest(stream: Any) -> bytes:
        stream.seek(0)
        return hashlib.file_digest(stream, xxhash.xxh3_128).digest()

    with suppress(OSError), file.open("rb") as present:
        if digest(present) == digest(content):
            return
    content.seek(0)
    file.parent.mkdir(exist_ok=True)
    with atomic.writing(file) as written:
        shutil.copyfileobj(content, written)


def _tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = [file for file in Path(scratch).rglob("*") if file.is_file()]
        return {file.relative_to(scratch).as_posix(): file.read_bytes() for file in files}


def json_lines(items: Iterable[Item], encoding: str | None = None) -> Iterator[bytes]:
    """The rows as JSON Lines. `encoding` is the recipe's, in which they will be read back."""
    return codecs.iterencode((_as_json(_fields_of(item)) + "\n" for item in items), encoding or "ascii")


def _fields_of(item: Item) -> Mapping[str, Any] | None:
    """None for a row that could not be read, which is saved as null so that later rows keep their numbers."""
    return item.fields if isinstance(item, Row) else {"text": item.text} if isinstance(item, Passage) else None


def _as_json(value: Any) -> str:
    """Like `json.dumps`, but a number keeps the spelling that it had in the data."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_as_json(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, WrittenFloat):
        return value.written if math.isfinite(value) else json.dumps(value.written)
    return json.dumps(value)


def digests_file(training: Sequence[Example], earlier: Iterable[Path]) -> bytes:
    """The content of trained_rows.bin: a digest of each training row, by which `eval` recognises those rows.

    The digests of the `earlier` runs that this run continues are included.
    """
    assert isinstance(training, StoredExamples)
    inherited = [UNKNOWN_ROWS if (x := read_digests(run_folder_of(folder))) is None else x for folder in earlier]
    return np.unique(np.concatenate([training.column("content_digest"), *inherited])).astype(_DIGEST_DTYPE).tobytes()


def read_digests(run: Path) -> NDArray[np.uint64] | None:
    """The digests of a run's training rows, or None if its trained_rows.bin cannot be read."""
    try:
        return np.frombuffer((run / TRAINED_ROWS_FILE).read_bytes(), _DIGEST_DTYPE)
    except (OSError, ValueError):
        return None
