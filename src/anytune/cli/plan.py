"""The plan command: what `train` would do, from the model's config alone."""

import json

from anytune.data.examples import IGNORED, Example, Task
from anytune.data.splits import Splits, encoder_for, max_length_for, read_splits
from anytune.hardware.precision import check_tf32
from anytune.hardware.selection import choose_device, named_device
from anytune.images.files import generated_image
from anytune.images.spans import ImageLoad
from anytune.inference.teacher import Teacher
from anytune.model_types import Tokenizer
from anytune.models.loading.source import ModelSource, quiet_transformers
from anytune.notices import in_units, printable
from anytune.objectives.choice import with_objective
from anytune.planner.brief import describe_time
from anytune.planner.decisions import Decision, as_json, lines_of
from anytune.planner.description import UntrainedTokens, describe_plan, sent_bytes
from anytune.planner.fitting import planner_for, why_it_does_not_fit
from anytune.planner.schedule import Schedule, advise_on_lr
from anytune.planner.search import Planner
from anytune.recipe.objectives import OBJECTIVES, rows_in_a_unit
from anytune.recipe.schema import Recipe
from anytune.training.new_tokens import special_tokens, with_room_for_new_tokens
from anytune.training.precision import precision_of_run
from anytune.training.start import Start, find_start, note_inherited

_ASSUMED_SIZE = 1024, 1024


def show_plan(recipe: Recipe, profile: str | None, wants_json: bool) -> None:
    named = None if profile is None else named_device(profile)
    with quiet_transformers():
        start = find_start(recipe)
        recipe, source = start.recipe, start.source
        if recipe.data:
            splits, tokenizer, untrained = _read_rows(start)
            source = start.source_for(splits)
        else:
            splits, tokenizer, untrained = _worst_case_rows(recipe, source), None, UntrainedTokens()
        if (teacher := Teacher.of(recipe)) and tokenizer:
            teacher.check_vocabulary(tokenizer)
    recipe = with_objective(recipe, splits, source)
    note_inherited(recipe, start.implied_for(splits))
    device = named or choose_device(recipe.device)
    precision = precision_of_run(device, recipe)
    if recipe.tf32:
        check_tf32(device, precision)
    lora = with_room_for_new_tokens(source.meta_model(), start.lora, splits.added_ids)
    planner = planner_for(
        recipe, source, device, precision, lora, splits, None, teacher.size(device, precision) if teacher else None
    )
    memory, longest = planner.plan(), planner.longest_row_that_fits()
    schedule = Schedule.of(recipe, len(splits.training_units)) if recipe.data else None
    plan = describe_plan(recipe, source, precision, splits, schedule, tokenizer, untrained, planner)
    if schedule is not None and device.present and memory.fits and not wants_json:
        # Processes on a CPU will share out the cores that this one has to itself.
        share = 1 / recipe.processes if device.is_cpu else 1
        plan["time"] = describe_time(planner, memory, schedule.steps, precision.compute, share)
    plan["longest"] = _describe_longest_row(planner, longest, source)
    plan["fits"] = Decision("yes") if memory.fits else Decision("no", why_it_does_not_fit(planner, splits))
    advise_on_lr(recipe, source)
    if not wants_json:
        print(printable("\n".join(["Plan", *lines_of(plan)])))
        return
    figures = {
        "peak_bytes": memory.peak_bytes,
        "fits": memory.fits,
        "limit_bytes": planner.free_memory.limit_bytes,
        "processes": recipe.processes,
        "shard": "fsdp" if planner.sizing.parallelism.is_sharded else "none",
        "longest_row": longest,
        "sent_bytes": sent_bytes(planner, memory),
    }
    print(json.dumps(as_json(device, plan) | figures))


def _read_rows(start: Start) -> tuple[Splits, Tokenizer, UntrainedTokens]:
    """The rows, their tokenizer and their new tokens. Finding never-trained tokens would need the weights."""
    recipe, source, tokenizer = start.recipe, start.source, start.tokenizer()
    known = len(tokenizer)
    splits, audit = read_splits(
        recipe, source, encoder_for(recipe, tokenizer, model=source), offered_columns=start.offered_columns
    )
    special = special_tokens(source.meta_model(), tokenizer, known, splits, start.lora, recipe.init_adapter)
    audit.report()
    return splits, tokenizer, UntrainedTokens(dict.fromkeys(special.new, "new"))


def _worst_case_rows(recipe: Recipe, source: ModelSource) -> Splits:
    """Rows of `max_length` tokens that are all trained and share no prefix."""
    length = max_length_for(recipe, source)
    # More rows than the largest micro-batch holds would change no choice.
    count = min(recipe.batch_size, (1 << 17) // length + 2)
    if recipe.objective == "grpo":
        size, task = max(length - recipe.max_new_tokens, 1), Task(prompt="", answer=None, columns={})
        prompts = [Example("", [index] * size, [IGNORED] * size, extras={"task": task}) for index in range(count)]
        return Splits(prompts, cut_at=length, task_columns=frozenset({"prompt"}))
    feedback = OBJECTIVES[recipe.objective].feedback[0]
    rows = [Example("", tokens := [index] * length, tokens) for index in range(count * rows_in_a_unit(feedback))]
    return Splits(rows, feedback=feedback, images=_assumed_images(source) if source.sees else None)


def _assumed_images(source: ModelSource) -> ImageLoad:
    """As many images of one size as a row can hold."""
    _, span = source.processor.expansion(generated_image(*_ASSUMED_SIZE), "an image")
    return ImageLoad(span.patches, span.patches / span.length)


def _describe_longest_row(planner: Planner, tokens: int, source: ModelSource) -> Decision:
    notes = ["a prediction"]
    if tokens and (offloaded := planner.smallest(tokens).offloaded_bytes):
        notes.append(f"it needs {in_units(offloaded)} in the host")
    if source.context_length:
        notes.append(f"the model's context is {source.context_length:,}")
    return Decision(f"a row of {tokens:,} tokens would fit" if tokens else "no row fits", "; ".join(notes))
