"""The parts of run.json that a report shows. Any may be missing, since a run may be old, under way or killed."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from anytune.errors import InputError
from anytune.notices import printable
from anytune.runs.record import RECORD_FILE, check_format, read_record

Text = Annotated[str, BeforeValidator(lambda value: printable(value) if isinstance(value, str) else value)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Base(_Part):
    model: Text | None = None
    revision: Text | None = None
    quantize: Text | None = None


class Decision(_Part):
    value: Text = ""
    reason: Text = ""


class Summary(_Part):
    status: Text = "finished"
    reason: Text | None = None
    result_step: Count | None = None
    first_eval_loss: float | None = None
    seconds: Annotated[float, Field(ge=0)] | None = None
    peak_bytes: Count | None = None


class Data(_Part):
    fingerprint: Text | None = None
    rows: Count | None = None
    rows_held_out: Count | None = None
    rows_cut: Count | None = None
    rows_dropped: Count | None = None
    rows_skipped: Count | None = None
    rows_duplicate: Count | None = None
    shapes: dict[Text, Count] = {}


class Template(_Part):
    name: Text | None = None
    stop: list[Text] = []


class Piece(_Part):
    trained: bool
    text: Text


class ExampleRow(_Part):
    origin: Text = ""
    pieces: list[Piece] = []
    goes_on: bool = False


class Listing(_Part):
    heading: Text
    rows: Count
    first: list[Text]


class Audit(_Part):
    tokens: Count | None = None
    target_tokens: Count | None = None
    lengths: dict[Text, Count] = {}
    # Each bin's least and greatest length, and its rows.
    histogram: list[tuple[Count, Count, Count]] = []
    example: ExampleRow | None = None
    remarks: list[Text] = []
    remarks_left_out: Count = 0
    listings: list[Listing] = []


class Answer(_Part):
    text: Text
    finished: bool = True


class Sample(_Part):
    origin: Text = ""
    held_out: bool = False
    kind: Text = "answer"
    prompt: Text = ""
    expected: Text = ""
    before: Answer | None = None
    after: Answer | None = None


class Fingerprints(_Part):
    eval_data: Text | None = None


class Identity(_Part):
    fingerprints: Fingerprints = Fingerprints()


class Record(_Part):
    versions: dict[Text, Text] = {}
    base: Base = Base()
    plan: dict[Text, Decision] = {}
    data: Data = Data()
    template: Template = Template()
    audit: Audit = Audit()
    identity: Identity = Identity()
    samples: list[Sample] = []
    resumed_at: list[Count] = []
    first_eval_loss: float | None = None
    summary: Summary | None = None


def described(folder: Path) -> Record:
    record: dict[str, Any] | None = read_record(folder)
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
