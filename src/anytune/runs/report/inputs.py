"""What a report is made from: a run's run.json, validated, and its metrics.jsonl as columns.

Any part may be missing, since a run may be old, under way or killed.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from anytune.errors import InputError
from anytune.notices import printable
from anytune.runs.record import METRICS_FILE, RECORD_FILE, check_format, parse_step, read_record
from anytune.runs.report.thumbnails import MOST_CHARACTERS, MOST_THUMBNAILS, THUMBNAIL_PATTERN

Text = Annotated[str, BeforeValidator(lambda value: printable(value) if isinstance(value, str) else value)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Thumbnail = Annotated[str, Field(pattern=THUMBNAIL_PATTERN, max_length=MOST_CHARACTERS)]
Values = NDArray[np.float64]

_COLUMNS = ("step", "loss", "eval_loss", "grad_norm", "lr", "tokens", "seconds", "peak_bytes")
_OF_ANSWERS = ("margin", "accuracy", "chosen_logprob", "rejected_logprob", "chosen_reference_logprob")
# A run on feedback has these too.
_PREFERENCE_COLUMNS = (*_OF_ANSWERS, *(f"eval_{name}" for name in _OF_ANSWERS))
# And a run that samples has these.
_OF_ROLLOUTS = (
    "reward",
    "eval_reward",
    "reward_std",
    "flat_groups",
    "completion_tokens",
    "cut_off",
    "tool_calls",
    "kl",
)
_BLOCK_BYTES = 1 << 20
# A larger value is no measurement, and sums and axes would overflow with it.
_LARGEST = 1e100


class _Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Base(_Section):
    model: Text | None = None
    revision: Text | None = None
    quantize: Text | None = None


class Decision(_Section):
    value: Text = ""
    reason: Text = ""


class Summary(_Section):
    status: Text = "finished"
    reason: Text | None = None
    result_step: Count | None = None
    first_eval_loss: float | None = None
    seconds: Annotated[float, Field(ge=0)] | None = None
    peak_bytes: Count | None = None


class Source(_Section):
    name: Text
    weight: float
    rows: Count
    rows_in_epoch: Count
    rows_held_out: Count
    target_tokens: Count


class Images(_Section):
    """The training rows' distinct images."""

    count: Count
    rows: Count
    # The fewest and the most in one image.
    tokens: tuple[Count, Count]
    largest: Text


class Data(_Section):
    fingerprint: Text | None = None
    rows: Count | None = None
    rows_held_out: Count | None = None
    rows_cut: Count | None = None
    rows_dropped: Count | None = None
    rows_skipped: Count | None = None
    rows_duplicate: Count | None = None
    shapes: dict[Text, Count] = {}
    feedback: Text = "none"
    sources: list[Source] = []
    held_out_sources: list[str] = []
    images: Images | None = None


class Template(_Section):
    name: Text | None = None
    stop: list[Text] = []


class Piece(_Section):
    trained: bool
    text: Text


class ExampleRow(_Section):
    origin: Text = ""
    verdict: Text = ""
    pieces: list[Piece] = []
    goes_on: bool = False


class Listing(_Section):
    heading: Text
    rows: Count
    first: list[Text]


class Audit(_Section):
    tokens: Count | None = None
    target_tokens: Count | None = None
    lengths: dict[Text, Count] = {}
    # Each bin's shortest length, longest length and number of rows.
    histogram: list[tuple[Count, Count, Count]] = []
    example: ExampleRow | None = None
    rejected_example: ExampleRow | None = None
    remarks: list[Text] = []
    remarks_left_out: Count = 0
    listings: list[Listing] = []


class Answer(_Section):
    text: Text
    finished: bool = True


class _WithImages(_Section):
    """A prompt's number of images, and thumbnails of the first few."""

    images: Count = 0
    thumbnails: list[Thumbnail] = Field([], max_length=MOST_THUMBNAILS)


class Sample(_WithImages):
    origin: Text = ""
    held_out: bool = False
    kind: Text = "answer"
    prompt: Text = ""
    expected: Text = ""
    before: Answer | None = None
    after: Answer | None = None


class Rewarded(Answer):
    reward: float


class Extremes(_WithImages):
    """The best and the worst completion of one prompt in one step."""

    step: Count
    origin: Text = ""
    prompt: Text = ""
    best: Rewarded
    worst: Rewarded


class Rollouts(_Section):
    rewards: list[str] = []
    shown: list[Extremes] = []


class Mistake(_WithImages):
    origin: Text
    prompt: Text
    expected: Text
    predicted: Text
    confidence: float


class Classifier(_Section):
    """A classifier's results on the held-out rows."""

    step: Count
    confusion: list[tuple[Text, Text, Count]]
    mistakes: list[Mistake]


class ForVerdict(_Section):
    """What the verdict needs to know of the recipe, to suggest a command."""

    # The run's rate, over that of `lr: auto`.
    lr_ratio: float = 1.0
    keeps_best: bool = False
    saves_rollouts: bool = False
    # The flags that name the run's functions, which a recipe file alone may not.
    code: list[str] = []


class Fingerprints(_Section):
    eval_data: Text | None = None


class Identity(_Section):
    fingerprints: Fingerprints = Fingerprints()


class Record(_Section):
    """The parts of run.json that a report shows."""

    versions: dict[Text, Text] = {}
    base: Base = Base()
    plan: dict[Text, Decision] = {}
    data: Data = Data()
    template: Template = Template()
    audit: Audit = Audit()
    identity: Identity = Identity()
    samples: list[Sample] = []
    rollouts: Rollouts | None = None
    metrics: list[str] = []
    classifier: Classifier | None = None
    for_verdict: ForVerdict = ForVerdict()
    resumed_at: list[Count] = []
    first_eval_loss: float | None = None
    first_eval: dict[str, float | None] = {}
    summary: Summary | None = None


def _validated_record(folder: Path) -> Record:
    record = read_record(folder)
    if record is None and (folder / RECORD_FILE).exists():
        raise InputError(f"'{folder / RECORD_FILE}' is damaged, or is not anytune's. Restore it from a copy.")
    if record is None:
        cause = f"it has no {RECORD_FILE}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"'{folder}' is not a run: {cause}. Name the folder that train's --out named.")
    check_format(folder, record)
    try:
        return Record.model_validate({key: value for key, value in record.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        field, cause = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Input ")
        raise InputError(f"'{folder / RECORD_FILE}' is damaged at {field}: {cause}. Restore it from a copy.") from None


class History:
    """A run's record and metrics. The metrics are read a block at a time, so a million steps take little memory."""

    def __init__(self, folder: Path) -> None:
        self.record, self.folder = _validated_record(folder), folder.absolute()
        self.summary = self.record.summary or Summary(status="unfinished")
        self.unreadable_lines = 0
        self.skip_reasons: Counter[str] = Counter()
        self.has_feedback = self.record.data.feedback != "none"
        self.rewards = self.record.rollouts.rewards if self.record.rollouts else []
        self._names = _COLUMNS + _PREFERENCE_COLUMNS * self.has_feedback
        if self.record.rollouts:
            self._names += (*_OF_ROLLOUTS, *(f"rewards/{name}" for name in self.rewards))
        by_source = (f"{self.goal}/{name}" for name in self.record.data.held_out_sources)
        self._names = tuple(dict.fromkeys([*self._names, *(f"eval_{x}" for x in (*self.record.metrics, *by_source))]))
        blocks = [np.empty((len(self._names) + 1, 0))]
        try:
            with (folder / METRICS_FILE).open("rb") as file:
                while lines := file.readlines(_BLOCK_BYTES):
                    blocks.append(self._block(lines))
        except FileNotFoundError:
            # The first step has not ended.
            pass
        except OSError as error:
            raise InputError(f"'{folder / METRICS_FILE}' cannot be read: {error.strerror}.") from error
        table = np.concatenate(blocks, axis=1)
        table[~(np.abs(table) < _LARGEST)] = np.nan
        # If a step has two lines, the later one counts.
        steps, from_end = np.unique(table[0, ::-1], return_index=True)
        *columns, is_skipped = table[:, (table.shape[1] - 1 - from_end)[steps >= 0]]
        self._columns: dict[str, Values] = dict(zip(self._names, columns, strict=True))
        self.steps = self._columns["step"]
        self.last_step = int(self.steps.max(initial=0))
        self.skipped: Values = self.steps[is_skipped > 0]
        seconds = self._columns["seconds"]
        self._columns["speed"] = self._columns["tokens"] / np.where(seconds > 1e-9, seconds, np.nan)

    def _block(self, lines: list[bytes]) -> Values:
        parsed: list[Any]
        try:
            # Twice as fast as a line at a time.
            parsed = json.loads(b"[%b]" % b",".join(lines))
        except (ValueError, RecursionError):
            lines = b"".join(lines).splitlines(keepends=True)
            # A last line with no line break is still being written, or was when the run was killed.
            parsed = [x for line in lines if line.strip() and ((x := parse_step(line)) or line.endswith(b"\n"))]
        steps = [x for x in parsed if type(x) is dict and type(x.get("step")) is int]
        self.unreadable_lines += len(parsed) - len(steps)
        self.skip_reasons.update(str(x["skipped"]) for x in steps if "skipped" in x)
        columns = [_numbers([x.get(name) for x in steps]) for name in self._names]
        return np.array([*columns, ["skipped" in x for x in steps]], np.float64)

    def curve(self, name: str) -> tuple[Values, Values]:
        """The steps that have this metric, and its values. A held-out figure before training is given as step 0."""
        column = self._columns.get(name, np.full_like(self.steps, np.nan))
        steps, values = self.steps[known := ~np.isnan(column)], column[known]
        loss = self.record.first_eval_loss if self.summary.first_eval_loss is None else self.summary.first_eval_loss
        if (first := (self.record.first_eval | {"eval_loss": loss}).get(name)) is None or 0 in steps[:1]:
            return steps, values
        return np.insert(steps, 0, 0), np.insert(values, 0, first)

    def result_in(self, steps: Values) -> int:
        """Among a curve's steps, the index of the first that includes all of the result's updates."""
        earlier = len(steps) if self.earlier_result is None else int((steps < self.earlier_result).sum())
        return min(earlier, len(steps) - 1)

    def total(self, name: str) -> float:
        return float(np.nansum(self._columns[name]))

    @property
    def goal(self) -> str:
        return "reward" if self.rewards else "loss"

    @property
    def earlier_result(self) -> int | None:
        """The step whose weights are the run's result, or None if that is the last step."""
        step = self.summary.result_step
        return None if step is None or step >= self.last_step else step

    @property
    def result_evaluation(self) -> int | None:
        """The index of `earlier_result` in the held-out `goal`. It may have been evaluated in a later, skipped step."""
        steps, step = self.curve(f"eval_{self.goal}")[0], self.earlier_result
        return None if step is None or not (steps >= step).any() else self.result_in(steps)


def _numbers(values: list[Any]) -> Values:
    """The values as floats, with NaN for each that is not a number."""
    try:
        return np.array(values, np.float64).reshape(len(values))
    except (ValueError, TypeError, OverflowError):
        return np.array([x if type(x) in (int, float) and abs(x) < _LARGEST else np.nan for x in values], np.float64)
