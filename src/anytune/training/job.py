"""A run's recipe with all that it names, read, checked and planned before any weights load."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from anytune.data.audit import Audit
from anytune.data.readers.sources import pinned
from anytune.data.splits import Splits, encoder_for, inputs_of, read_splits
from anytune.data.store import StoredExamples
from anytune.distributed.world import ConnectedWorld, World
from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, check_tf32
from anytune.hardware.selection import choose_device
from anytune.inference.teacher import Teacher
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.loading.source import ModelSource
from anytune.notices import count, notify
from anytune.objectives.choice import with_objective
from anytune.planner.fitting import planner_for, require_fit
from anytune.planner.search import Planner
from anytune.recipe.files import require_to_start
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import StoredAdapter
from anytune.runs.checkpoints import Checkpoint
from anytune.runs.claim import EarlierRun, check_usable, rollouts_file
from anytune.runs.folder import read_digests
from anytune.runs.opening import record_of
from anytune.runs.record import run_folder_of
from anytune.runs.saved_recipe import began_in_format_1
from anytune.runs.trained_recipe import read_classes
from anytune.training.identity import Identity, format_1_advice, identify, read_as_in_format_1
from anytune.training.new_tokens import SpecialTokens, special_tokens, with_room_for_new_tokens
from anytune.training.precision import precision_of_run
from anytune.training.ranks import agree_on_hardware, share_recipe
from anytune.training.start import find_start, note_inherited


@dataclass(frozen=True)
class Inputs:
    """A recipe with its model's description, its data and its starting adapter. Only rank 0 reads these."""

    # The recipe as the user gave it, and with its commits, paths and inherited keys resolved.
    asked: Recipe
    recipe: Recipe
    out: Path
    # The run that is in `out` already.
    earlier: EarlierRun | None
    # The time that the chat template sees.
    started: datetime
    source: ModelSource
    splits: Splits
    audit: Audit
    special: SpecialTokens
    # The adapter before step 1. A new one has only its shapes; a stored one was read from `start_folder`.
    start: Lora
    stored: StoredAdapter | None
    start_folder: Path | None
    # For the run's identity: the keys that it inherits, and the commits of its Hub data sets.
    implied: Mapping[str, Any]
    data_commits: dict[str, str]
    teacher: Teacher | None

    @property
    def meta_model(self) -> CausalLM:
        return self.source.meta_model()

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that the run resumes from."""
        return self.earlier.checkpoint if self.earlier and self.recipe.resume else None

    @property
    def stored_plan(self) -> dict[str, Any] | None:
        """That checkpoint's memory plan, with the conditions that it was made for."""
        return self.checkpoint.state()["plan"] if self.checkpoint else None

    @functools.cached_property
    def identity(self) -> Identity:
        """What a resume must keep. Fingerprinting the model downloads its weights."""
        identity = identify(self.asked, self.recipe, self.source, self.splits, self.start, self.started)
        prints = identity.fingerprints | ({"teacher": self.teacher.digest()} if self.teacher else {})
        return dataclasses.replace(
            identity, fingerprints=prints, implied=dict(self.implied), data_commits=self.data_commits
        )


@dataclass(frozen=True)
class Job(Inputs):
    """The inputs, with a precision and a planner that has found the run to fit on its device."""

    precision: Precision
    planner: Planner

    @property
    def device(self) -> Device:
        return self.planner.device


def check(recipe: Recipe) -> Job:
    """The job of a new run in one process."""
    return plan_job(read_inputs(recipe, None), World())


def read_inputs(asked: Recipe, earlier: EarlierRun | None) -> Inputs:
    require_to_start(asked, "data", "out")
    out = check_usable(asked)
    before = Identity.of_run(out, earlier.record) if earlier and asked.resume else None
    start = find_start(asked, before, out)
    source, tokenizer = start.source, start.tokenizer()
    origin = Path(start.recipe.init_adapter or source.name)
    # Rows are held out by their tokens, so a run that starts from another takes the date that its template wrote.
    date = before.started if before else record_of(origin).get("identity", {}).get("started")
    started = datetime.fromisoformat(date) if date else datetime.now().replace(microsecond=0)
    # The base may have been named only now.
    check_usable(start.recipe)
    known, commits = len(tokenizer), dict(before.data_commits) if before else {}
    resolved: dict[str, Any] = {"model": source.name, "revision": source.commit, "out": str(out)}
    resolved |= {key: pinned(entries, commits) for key in ("data", "eval_data") if (entries := getattr(asked, key))}
    if rollouts := rollouts_file(asked, earlier):
        resolved["save_rollouts"] = str(rollouts)
    if asked.teacher and (folder := Path(asked.teacher).expanduser()).exists():
        resolved["teacher"] = str(folder.resolve())
    recipe = start.recipe.model_copy(update=resolved)
    encoder = encoder_for(recipe, tokenizer, started, is_resumed=before is not None, model=source)
    if teacher := Teacher.of(recipe):
        teacher.check_vocabulary(tokenizer)
    read = functools.partial(read_splits, source=source, encoder=encoder, offered_columns=start.offered_columns)
    # A resumed run's start may be gone, and the run has its classes already.
    read = functools.partial(read, earlier_classes=read_classes(out if before else origin))
    way_on = format_1_advice(out, earlier) if before and earlier else ""
    try:
        if before and began_in_format_1(before.implied):
            recipe, splits, audit = read_as_in_format_1(recipe, before.fingerprints, read)
        else:
            splits, audit = read(recipe)
    except InputError as error:
        if not way_on or (earlier and earlier.is_finished) or isinstance(error.__cause__, OSError):
            raise
        # Data that is not found was not misread, and this raises its error as it is.
        inputs_of(recipe, source)
        raise InputError(f"The run in '{out}' cannot be resumed: {error} {way_on}") from error
    source = start.source_for(splits)
    encoder.match_generation_prompt(audit.datasets[0].share_with)
    recipe, implied = recipe.model_copy(update={"columns": splits.columns}), start.implied_for(splits)
    recipe = with_objective(recipe, splits, source)
    if before is None:
        note_inherited(recipe, implied)
        _note_held_out_rows_seen(splits, origin)
    if asked.lr == "auto" and before is None:
        # A later release may choose another rate, and must resume with this one.
        implied = {**implied, "lr": recipe.lr}
    special = special_tokens(source.meta_model(), tokenizer, known, splits, start.lora, recipe.init_adapter)
    inputs = Inputs(
        asked=asked,
        recipe=recipe,
        out=out,
        earlier=earlier,
        started=started,
        source=source,
        splits=splits,
        audit=audit,
        special=special,
        start=start.lora,
        stored=start.stored,
        start_folder=start.folder,
        implied=implied,
        data_commits=commits,
        teacher=teacher,
    )
    if before is not None:
        before.refuse_changes(inputs.identity, out, way_on)
    return inputs


def _note_held_out_rows_seen(splits: Splits, origin: Path) -> None:
    if (
        isinstance(rows := splits.held_out, StoredExamples)
        and (trained := read_digests(run_folder_of(origin))) is not None
    ):
        seen = rows.store.count_rows(rows.records[np.isin(rows.column("content_digest"), trained)])
        if seen:
            notify(f"'{origin}' was trained on {count(seen, 'held-out row')}, so the figures will look too good.")


def plan_job(inputs: Inputs, world: World) -> Job:
    """This comes after the inputs are read, since a device's first self-tests take seconds."""
    recipe = inputs.recipe
    if recipe.max_steps is not None and recipe.epochs != 1:
        notify(f"max_steps {recipe.max_steps} wins over epochs {recipe.epochs}.")
    if isinstance(world, ConnectedWorld):
        device, precision, free_memory = agree_on_hardware(world, share_recipe(world, recipe), inputs.stored_plan)
    else:
        device, free_memory = choose_device(recipe.device), None
        precision = precision_of_run(device, recipe, inputs.stored_plan)
    if recipe.tf32:
        check_tf32(device, precision)
    lora = with_room_for_new_tokens(inputs.meta_model, inputs.start, inputs.splits.added_ids)
    teacher = inputs.teacher.size(device, precision) if inputs.teacher else None
    planner = planner_for(recipe, inputs.source, device, precision, lora, inputs.splits, free_memory, teacher)
    if inputs.teacher:
        inputs.teacher.check_context(planner.sizing.longest_row)
    require_fit(planner, inputs.splits)
    read = {field.name: getattr(inputs, field.name) for field in dataclasses.fields(inputs)}
    return Job(**read, precision=precision, planner=planner)
