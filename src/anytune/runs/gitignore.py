"""Keeps a run's rows and this machine's paths out of what git and `hf upload` send. Both read a .gitignore."""

from pathlib import Path

from anytune.runs import atomic

_FILE = ".gitignore"
_HEADING = b"# anytune: these hold training rows, or paths of the machine that trained."
_PRIVATE = b"""
recipe.yaml
run.json
report.html
trained_rows.bin
saved_data.jsonl
saved_eval_data.jsonl
saved_init_adapter/
checkpoints/
earlier-adapter-*/
earlier-model-*/
tensorboard/
wandb/
.anytune.lock
*.partial
"""


def ignore_private_files(folder: Path) -> None:
    """A .gitignore of the user's own keeps its lines, and so does one that they have edited."""
    if not has_runs_gitignore(folder):
        own = file.read_bytes() + b"\n" if (file := folder / _FILE).exists() else b""
        atomic.write_bytes(file, own + _HEADING + _PRIVATE)


def has_runs_gitignore(folder: Path) -> bool:
    """An uploaded run has no run.json, and is known by this."""
    try:
        return _HEADING in (folder / _FILE).read_bytes()
    except (OSError, ValueError):
        return False
