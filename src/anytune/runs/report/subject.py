"""One run as the page tells of it: its state, its figures and its recipe."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anytune.errors import InputError
from anytune.notices import count, in_units, printable
from anytune.recipe.files import read_yaml
from anytune.recipe.schema import Recipe
from anytune.runs.record import METRICS_FILE, RECIPE_FILE
from anytune.runs.report.curves import smoothed, window_for
from anytune.runs.report.described import Summary, described
from anytune.runs.report.history import History, Values
from anytune.runs.report.numbers import duration, figure

_LISTED = 5


@dataclass(frozen=True)
class Figure:
    label: str
    # Empty where the run has no such figure.
    value: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Setting:
    key: str
    value: str
    is_default: bool


class Subject:
    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.record, self.history = name, described(folder), History(folder)
        self.summary = self.record.summary or Summary(status="unfinished")
        # What is wrong with the run's files.
        self.faults: list[str] = []
        if lines := self.history.unreadable_lines:
            self.faults.append(f"{count(lines, 'line')} of '{folder / METRICS_FILE}' could not be read.")
        try:
            self.settings = [_setting(key, value) for key, value in read_yaml(folder / RECIPE_FILE).items()]
        except InputError as error:
            self.settings = []
            self.faults.append(str(error))

    def curve(self, name: str) -> tuple[Values, Values]:
        steps, values = self.history.column(name)
        firsts = (self.summary.first_eval_loss, self.record.first_eval_loss) if name == "eval_loss" else ()
        if (first := next((x for x in firsts if x is not None), None)) is None or 0 in steps[:1]:
            return steps, values
        return np.insert(steps, 0, 0), np.insert(values, 0, first)

    @property
    def earlier_result(self) -> int | None:
        """The step whose weights were kept, if it is not the last."""
        step = self.summary.result_step
        return None if step is None or step >= self.history.last_step else step

    @property
    def result_evaluation(self) -> int | None:
        """Which held-out loss is that earlier step's. It may have been measured in a skipped step after it."""
        steps, step = self.curve("eval_loss")[0], self.earlier_result
        return None if step is None or not (steps >= step).any() else int(np.argmax(steps >= step))

    def figures(self) -> list[Figure]:
        history = self.history
        tokens, seconds = history.total("tokens"), history.total("seconds")
        peak = int(max(self.summary.peak_bytes or 0, self.curve("peak_bytes")[1].max(initial=0)))
        skipped = f"{len(history.skipped):,} skipped" * bool(len(history.skipped))
        in_all = max(self.summary.seconds or 0, seconds)
        in_steps = f"{duration(seconds)} in steps" * (in_all > seconds > 0)
        return [
            self._loss(),
            self._held_out_loss(),
            Figure("Steps", f"{history.last_step:,}", skipped or count(int(tokens), "token")),
            Figure("Speed", figure(tokens / seconds), "tokens/s") if seconds > 0 else Figure("Speed"),
            Figure("Time", duration(in_all), in_steps) if in_all > 0 else Figure("Time"),
            Figure("Peak memory", in_units(peak) if peak else ""),
        ]

    def _loss(self) -> Figure:
        """One step's loss is mostly noise, so this is where the smoothed curve ends."""
        losses = self.curve("loss")[1]
        if not len(losses):
            return Figure("Loss")
        last = window_for(len(losses)) // 2 + 1
        detail = f"from {figure(losses[0])}" + f"\nmean of last {last:,}" * (last > 1)
        return Figure("Loss", figure(smoothed(losses)[-1]), detail * (len(losses) > 1))

    def _held_out_loss(self) -> Figure:
        steps, losses = self.curve("eval_loss")
        if not len(steps):
            return Figure("Held-out loss")
        at = len(steps) - 1 if self.result_evaluation is None else self.result_evaluation
        details = [f"from {figure(losses[0])}"] * bool(at and steps[0] == 0)
        details += [f"at step {steps[at]:,.0f}"] * int(steps[at] != self.history.last_step)
        return Figure("Held-out loss", figure(losses[at]), "\n".join(details))

    def remarks(self) -> Iterator[str]:
        """What a reader should know before trusting the figures."""
        if self.record.summary is None:
            yield "The run has not ended: it is still training, or it was killed."
        if self.summary.reason:
            yield self.summary.reason
        if self.earlier_result is not None:
            yield f"The result has the weights of step {self.earlier_result}, not those of the last step."
        if self.record.resumed_at:
            yield f"Resumed from {_steps(self.record.resumed_at)}."
        if len(skipped := self.history.skipped):
            reasons = "; ".join(reason for reason, _ in self.history.skip_reasons.most_common(_LISTED))
            yield f"Skipped {_steps(skipped.astype(int).tolist())}: {reasons}."
        yield from self.faults


def _steps(steps: Sequence[int]) -> str:
    more = f" and {len(steps) - _LISTED:,} more" * (len(steps) > _LISTED)
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:_LISTED]))}{more}"


def _setting(key: str, value: Any) -> Setting:
    field = Recipe.model_fields.get(key)
    return Setting(key, _as_text(value), field is not None and value == field.default)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if value is None or isinstance(value, bool):
        return {None: "none", True: "true", False: "false"}[value]
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True) if isinstance(value, dict) else str(value)


def subjects_of(folders: Sequence[Path]) -> list[Subject]:
    """Each is named by as much of its path as tells it from the others."""
    paths = {folder.resolve(): folder for folder in folders}
    subjects = []
    for path, folder in paths.items():
        others = [other.parts for other in paths if other != path]
        sizes = (n for n in range(1, len(path.parts)) if all(other[-n:] != path.parts[-n:] for other in others))
        subjects.append(Subject(folder, printable(Path(*path.parts[-next(sizes, 0) :]).as_posix())))
    return subjects


def differences(subjects: Sequence[Subject]) -> dict[str, list[str]]:
    """Each recipe key in which the runs differ, with every run's value. Their folders always do."""
    recipes = [{setting.key: setting.value for setting in subject.settings} for subject in subjects]
    table = {key: [recipe.get(key, "") for recipe in recipes] for one in recipes for key in one if key != "out"}
    is_read = [bool(recipe) for recipe in recipes]
    return {
        key: row for key, row in table.items() if len({x for x, read in zip(row, is_read, strict=True) if read}) > 1
    }
