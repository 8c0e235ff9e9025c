"""What a run tells its user beside its progress: the report, while it trains and afterwards, and its closing words.

Start-up need not wait for the report's modules, so each function imports them.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from anytune.errors import AnytuneError
from anytune.models.loading.source import ModelSource
from anytune.notices import collecting_notes, notify, say
from anytune.planner.schedule import auto_lr
from anytune.recipe import CODE_KEYS
from anytune.recipe.functions import as_saved, names_file
from anytune.recipe.schema import Recipe, flag
from anytune.runs.atomic import partial_of
from anytune.runs.record import REPORT_FILE

# A page is written this often, or less often if that would take over a fiftieth of the run's time.
_REFRESH_SECONDS, _RUN_TO_REPORT = 10, 50


def write_report(out: Path, reload_seconds: int | None = None) -> None:
    from anytune.runs.report import page

    try:
        page.write_report([out], out / REPORT_FILE, reload_seconds)
    except (OSError, AnytuneError) as error:
        notify(f"{REPORT_FILE} could not be written: {error}. 'anytune report' tries again.")


def finish_report(out: Path) -> None:
    """Writes a finished run's report, if a kill came before the last one was in place."""
    from anytune.runs.report import page

    file = out / REPORT_FILE
    if not file.exists() or partial_of(file).exists() or page.is_live(file):
        write_report(out)


class LiveReport:
    def __init__(self, out: Path) -> None:
        self._out, self._due = out, 0.0

    def refresh(self) -> None:
        if (started := time.monotonic()) >= self._due:
            # The last report tells of whatever is still wrong by then.
            with collecting_notes(quiet=True):
                write_report(self._out, _REFRESH_SECONDS)
            self._due = started + max(_REFRESH_SECONDS, _RUN_TO_REPORT * (time.monotonic() - started))


def warn_of_collapse(out: Path) -> None:
    from anytune.runs.report.collapse import collapse_warning
    from anytune.runs.report.inputs import History

    # Writing the report tells of files that cannot be read.
    with suppress(AnytuneError):
        if warning := collapse_warning(History(out)):
            notify(warning[0].lower() + warning[1:])


def for_verdict(recipe: Recipe, source: ModelSource) -> dict[str, Any]:
    named = {key: getattr(recipe, key) for key in CODE_KEYS if any(map(names_file, getattr(recipe, key) or ()))}
    return {
        "lr_ratio": recipe.peak_lr / auto_lr(recipe, source),
        "keeps_best": recipe.keep_best,
        "saves_rollouts": recipe.save_rollouts is not None,
        "code": [word for key, entries in named.items() for entry in entries for word in (flag(key), as_saved(entry))],
    }


def say_verdict(out: Path) -> None:
    from anytune.runs.report.inputs import History
    from anytune.runs.report.verdict import verdict_on

    with suppress(AnytuneError):
        if verdict := verdict_on(History(out)):
            say(str(verdict))
