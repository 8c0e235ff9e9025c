"""Writes report.html: one page that loads nothing and runs no script."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from anytune.errors import InputError
from anytune.notices import count, notify, printable
from anytune.runs import atomic
from anytune.runs.record import RECORD_FILE, REPORT_FILE
from anytune.runs.report.plots import Plots, histogram
from anytune.runs.report.subject import differences, subjects_of
from anytune.version import __version__

# By this, a page is known to be ours.
_MARK = '<meta name="generator" content="anytune'


def _as_text(value: Any) -> Any:
    """Escaping deals with markup, and this with characters that would be unseen or reorder the text."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("anytune.runs.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"count": count, "histogram": histogram}
    return environment.get_template("page.html")


def write_report(runs: Sequence[Path], file: Path) -> None:
    """Of one run, or a comparison of several."""
    subjects = subjects_of(runs)
    for subject in subjects:
        for fault in subject.faults:
            notify(fault)
    style = (files("anytune.runs.report") / "templates" / "page.css").read_text("utf-8")
    page = _template().render(
        subjects=subjects,
        plots=Plots(subjects),
        differences=differences(subjects),
        version=__version__,
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode("utf-8")).digest()).decode("ascii")),
    )
    atomic.write_bytes(file, page.encode("utf-8"))


def report_on(runs: Sequence[Path], out: Path | None) -> Path:
    """Writes the report where it replaces nothing but an earlier one of its kind, and returns that file."""
    only = runs[0] if len({run.resolve() for run in runs}) == 1 else None
    file = out or (only or Path()) / REPORT_FILE
    advice = "Name another file with --out."
    try:
        target = file.resolve()
        is_a_runs = target.name == REPORT_FILE and (target.parent / RECORD_FILE).exists()
        if is_a_runs and (only is None or only.resolve() != target.parent):
            raise InputError(f"'{file}' is the report of the run in that folder. {advice}")
        if target.exists() and not _is_replaceable(target):
            raise InputError(f"'{file}' exists, and is not a report of anytune's. {advice}")
        write_report(runs, target)
    except OSError as error:
        raise InputError(f"'{file}' cannot be written: {error.strerror}. {advice}") from error
    return file


def _is_replaceable(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(512)
    return not start or _MARK.encode("ascii") in start
