"""Writes report.html: one page about a run, or comparing several, that loads nothing and runs no script."""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from anytune.errors import InputError
from anytune.notices import count, in_units, notify, printable
from anytune.recipe.files import read_yaml
from anytune.recipe.schema import Recipe
from anytune.runs import atomic
from anytune.runs.record import METRICS_FILE, RECIPE_FILE, RECORD_FILE, REPORT_FILE
from anytune.runs.report.classes import ClassTables
from anytune.runs.report.collapse import collapse_warning
from anytune.runs.report.inputs import History
from anytune.runs.report.plots import Plots, format_number, histogram_axes, smoothed, smoothing_window
from anytune.runs.report.verdict import verdict_on
from anytune.version import __version__

# A page that starts with this tag is a report, and may be replaced.
_GENERATOR_TAG = '<meta name="generator" content="anytune'

_MOST_LISTED = 5


def report_command(runs: Sequence[Path], out: Path | None) -> Path:
    """Does `anytune report`, and returns the file. It refuses to replace anything but an earlier report."""
    only = runs[0] if len({run.resolve() for run in runs}) == 1 else None
    file = out or (only or Path()) / REPORT_FILE
    advice = "Name another file with --out."
    try:
        target = file.resolve()
        is_run_report = target.name == REPORT_FILE and (target.parent / RECORD_FILE).exists()
        if is_run_report and (only is None or only.resolve() != target.parent):
            raise InputError(f"'{file}' is the report of the run in that folder. {advice}")
        if target.exists() and not _is_replaceable(target):
            raise InputError(f"'{file}' exists, and is not a report of anytune's. {advice}")
        write_report(runs, target)
    except OSError as error:
        raise InputError(f"'{file}' cannot be written: {error.strerror}. {advice}") from error
    return file


def write_report(runs: Sequence[Path], file: Path, reload_seconds: int | None = None) -> None:
    """Writes the report of one run, or a comparison of several. A browser reloads it every `reload_seconds`."""
    summaries = _summaries(runs)
    for summary in summaries:
        for problem in summary.problems:
            notify(problem)
    atomic.write_bytes(file, _page(summaries, reload_seconds=reload_seconds).encode("utf-8"))


def is_live(file: Path) -> bool:
    """Whether a report was written while its run trained, and so reloads itself."""
    return b'<meta http-equiv="refresh"' in file.read_bytes()


def notebook_output(run: Path) -> str:
    """The top of a run's report, in a frame that keeps its style from the notebook's."""
    page = _page(_summaries([run]), is_brief=True).replace("&", "&amp;").replace('"', "&quot;")
    return f'<iframe sandbox title="anytune" width="100%" height="820" style="border: 0" srcdoc="{page}"></iframe>'


def _page(summaries: Sequence["_RunSummary"], reload_seconds: int | None = None, is_brief: bool = False) -> str:
    style = (files("anytune.runs.report") / "templates" / "page.css").read_text("utf-8")
    return _template().render(
        reload_seconds=reload_seconds,
        is_brief=is_brief,
        runs=summaries,
        plots=Plots([summary.history for summary in summaries]),
        differences=_differences(summaries),
        version=__version__,
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode("utf-8")).digest()).decode("ascii")),
    )


def _printable(value: Any) -> Any:
    """Spells out characters that are invisible or reorder text. Jinja's escaping deals with markup."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("anytune.runs.report"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"count": count, "histogram_axes": histogram_axes, "ClassTables": ClassTables}
    return environment.get_template("page.html")


def _is_replaceable(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(512)
    return not start or _GENERATOR_TAG.encode("ascii") in start


@dataclass(frozen=True)
class _Figure:
    label: str
    # Empty if the run did not measure it.
    value: str = ""
    detail: str = ""


@dataclass(frozen=True)
class _Setting:
    key: str
    value: str
    is_default: bool


class _RunSummary:
    """What the page says of one run: its headline figures, its warnings and its recipe."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.history = name, History(folder)
        self.record, self.summary = self.history.record, self.history.summary
        # What is wrong with the run's files.
        self.problems: list[str] = []
        # Compared runs all have the same figures, so `_summaries` may add to these.
        self.shows_accuracy, self.goals = self.history.has_feedback, [self.history.goal]
        self.metrics, self.verdict = self.record.metrics, verdict_on(self.history)
        if lines := self.history.unreadable_lines:
            self.problems.append(f"{count(lines, 'line')} of '{folder / METRICS_FILE}' could not be read.")
        try:
            self.settings = [_setting(key, value) for key, value in read_yaml(folder / RECIPE_FILE).items()]
        except InputError as error:
            self.settings = []
            self.problems.append(str(error))

    def figures(self) -> list[_Figure]:
        history = self.history
        tokens, seconds = history.total("tokens"), history.total("seconds")
        peak = int(max(self.summary.peak_bytes or 0, history.curve("peak_bytes")[1].max(initial=0)))
        skipped = f"{len(history.skipped):,} skipped" if len(history.skipped) else ""
        in_all = max(self.summary.seconds or 0, seconds)
        in_steps = f"{_duration(seconds)} in steps" if in_all > seconds > 0 else ""
        return [
            *(self._held_out(name) for name in self.metrics if name != "accuracy" or not self.shows_accuracy),
            *(figure for goal in self.goals for figure in (self._trained(goal), self._held_out(goal))),
            *([self._accuracy()] if self.shows_accuracy else []),
            _Figure("Steps", f"{history.last_step:,}", skipped or count(int(tokens), "token")),
            _Figure("Speed", format_number(tokens / seconds), "tokens/s") if seconds > 0 else _Figure("Speed"),
            _Figure("Time", _duration(in_all), in_steps) if in_all > 0 else _Figure("Time"),
            _Figure("Peak memory", in_units(peak) if peak else ""),
        ]

    def _trained(self, goal: str) -> _Figure:
        """One step's loss or reward is mostly noise, so this is where the smoothed curve ends."""
        values = self.history.curve(goal)[1]
        if not len(values) or goal != self.history.goal:
            return _Figure(goal.title())
        detail = f"from {format_number(values[0])}" if len(values) > 1 else ""
        if (averaged := smoothing_window(len(values)) // 2 + 1) > 1:
            detail += f"\nmean of last {averaged:,}"
        return _Figure(goal.title(), format_number(smoothed(values)[-1]), detail)

    def _held_out(self, goal: str) -> _Figure:
        steps, values = self.history.curve(f"eval_{goal}")
        if not len(steps):
            return _Figure(f"Held-out {goal}")
        at, shown = self.history.result_in(steps), "{:.0%}".format if goal == "accuracy" else format_number
        details = [f"from {shown(values[0])}"] if at and steps[0] == 0 else []
        if steps[at] != self.history.last_step:
            details.append(f"at step {steps[at]:,.0f}")
        return _Figure(f"Held-out {goal}", shown(values[at]), "\n".join(details))

    def _accuracy(self) -> _Figure:
        steps, held_out = self.history.curve("eval_accuracy")
        if steps.any():
            return _Figure("Accuracy", f"{held_out[self.history.result_in(steps)]:.0%}", "held out")
        trained = self.history.curve("accuracy")[1]
        return _Figure("Accuracy", f"{smoothed(trained)[-1]:.0%}" if len(trained) else "", "")

    def remarks(self) -> Iterator[str]:
        """What a reader should know before trusting the figures."""
        if self.record.summary is None:
            yield "The run has not ended: it is still training, or it was killed."
        if self.summary.reason:
            yield self.summary.reason
        if self.history.earlier_result is not None:
            yield f"The result has the weights of step {self.history.earlier_result}, not those of the last step."
        if warning := collapse_warning(self.history):
            yield warning
        if self.record.resumed_at:
            yield f"Resumed from {_steps(self.record.resumed_at)}."
        if len(skipped := self.history.skipped):
            reasons = "; ".join(reason for reason, _ in self.history.skip_reasons.most_common(_MOST_LISTED))
            yield f"Skipped {_steps(skipped.astype(int).tolist())}: {reasons}."
        yield from self.problems


def _steps(steps: Sequence[int]) -> str:
    more = f" and {len(steps) - _MOST_LISTED:,} more" if len(steps) > _MOST_LISTED else ""
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(map(str, steps[:_MOST_LISTED]))}{more}"


def _setting(key: str, value: Any) -> _Setting:
    field = Recipe.model_fields.get(key)
    return _Setting(key, _as_text(value), field is not None and value == field.default)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(_as_text(x) if isinstance(x, dict) else str(x) for x in value)
    if value is None or isinstance(value, bool):
        return {None: "none", True: "true", False: "false"}[value]
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True) if isinstance(value, dict) else str(value)


def _summaries(folders: Sequence[Path]) -> list[_RunSummary]:
    """Names each run by the shortest end of its path that tells it from the others."""
    paths = {folder.resolve(): folder for folder in folders}
    summaries = []
    for path, folder in paths.items():
        others = [other.parts for other in paths if other != path]
        sizes = (n for n in range(1, len(path.parts)) if all(other[-n:] != path.parts[-n:] for other in others))
        summaries.append(_RunSummary(folder, printable(Path(*path.parts[-next(sizes, 0) :]).as_posix())))
    for summary in summaries:
        summary.shows_accuracy = any(other.history.has_feedback for other in summaries)
        summary.metrics = list(dict.fromkeys(name for other in summaries for name in other.record.metrics))
        summary.goals = sorted({other.history.goal for other in summaries}, reverse=True)
    return summaries


def _differences(summaries: Sequence[_RunSummary]) -> dict[str, list[str]]:
    """Each recipe key but `out` in which the runs differ, with every run's value."""
    recipes = [{setting.key: setting.value for setting in summary.settings} for summary in summaries]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "out")
    # A recipe that could not be read is empty, and differs from none.
    differing = [key for key in keys if len({recipe.get(key, "") for recipe in recipes if recipe}) > 1]
    return {key: [recipe.get(key, "") for recipe in recipes] for key in differing}


def _duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60:,} h {minutes % 60} min"
