"""Reads a recipe's training and held-out data, and checks that it fits the model, before any weights load."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from anytune.data.audit import Audit
from anytune.data.chat.choice import set_end_token, set_template
from anytune.data.chat.named import without_default_system
from anytune.data.classes import Classes, find_classes
from anytune.data.conversations import Conversation, RowError
from anytune.data.dataset import Dataset, build_dataset, count_shared, hold_out, image_load
from anytune.data.encoder import Encoder, Entry, ImageModel
from anytune.data.entries import USUAL_LENGTH, DataSettings, EntryStream
from anytune.data.examples import Example, Units, lengths_of
from anytune.data.local_images import with_absolute_paths
from anytune.data.mixing import by_part, find_parts, weighted
from anytune.data.readers.files import FileSource
from anytune.data.readers.rows import Item, ReadOptions, Row, Source, normalised
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.pairs import find_pair
from anytune.data.shapes.values import normalise_keys
from anytune.data.store import StoredExamples
from anytune.data.tools import tool_definitions
from anytune.errors import InputError
from anytune.images.spans import ImageLoad
from anytune.model_types import ModelConfig, Tokenizer
from anytune.progress import RowProgress
from anytune.recipe.functions import FunctionEntry
from anytune.recipe.objectives import OBJECTIVES, Feedback, rows_in_a_unit
from anytune.recipe.schema import Recipe


class ModelLimits(Protocol):
    """What the data is checked against. `ModelSource` provides it."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def text_config(self) -> ModelConfig: ...

    @property
    def context_length(self) -> int | None: ...

    @property
    def max_row_tokens(self) -> int | None: ...


def max_length_for(recipe: Recipe, source: ModelLimits) -> int:
    """The row length that a plan assumes when it has no data. No row is cut at this length."""
    return recipe.max_length or min(USUAL_LENGTH, source.context_length or USUAL_LENGTH)


def encoder_for(
    recipe: Recipe,
    tokenizer: Tokenizer,
    now: datetime | None = None,
    is_resumed: bool = False,
    model: ImageModel | None = None,
) -> Encoder:
    """Gives the tokenizer the recipe's template and any tokens that the template needs, and wraps it."""
    if recipe.system == "":
        # An exported template gives its system prompt to chats that have none, and the recipe asks for none.
        without_default_system(tokenizer)
    template = set_template(tokenizer, recipe.chat_template, recipe.template_args, were_trained=is_resumed)
    set_end_token(tokenizer, recipe.eos_token)
    return Encoder(tokenizer, template, now, model)


@dataclass(frozen=True)
class DataInput:
    """The recipe's `data` or `eval_data`: its sources, and the settings with which to read them."""

    sources: list[Source]
    settings: DataSettings

    @classmethod
    def of(cls, recipe: Recipe, source: ModelLimits, held_out: bool = False, needs_columns: bool = True) -> "DataInput":
        data = recipe.eval_data if held_out else recipe.data
        assert data is not None
        sources, parts = find_parts(data, recipe.split, recipe.subset, held_out)
        settings = DataSettings(
            max_length=recipe.max_length,
            system=recipe.system_prompt,
            train_on=recipe.train_on,
            columns=recipe.columns,
            needs_columns=needs_columns and not held_out,
            max_rows=None if held_out else recipe.max_rows,
            skip_bad_rows=recipe.skip_bad_rows,
            encoding=recipe.encoding,
            fetch_images=recipe.fetch_images,
            long_text=recipe.long_text,
            blank_answers=recipe.blank_answers,
            alpaca_preamble=recipe.alpaca_preamble,
            classify=recipe.classify,
            long_rows=recipe.long_rows,
            context=source.max_row_tokens,
            feedback=OBJECTIVES[recipe.objective].feedback,
            prompts=OBJECTIVES[recipe.objective].prompts,
            tools=tool_definitions(recipe),
            parts=parts,
        )
        return cls(sources, settings)

    def with_settings(self, **changes: Any) -> "DataInput":
        return replace(self, settings=replace(self.settings, **changes))

    def has_columns(self, columns: Mapping[str, str]) -> bool:
        """Whether the first row of any file has everything that `columns` names, keys of turns included.

        Columns that name one answer do not suit a row of two, or an earlier run's would turn pairs into SFT.
        """
        hides_pairs = "pairs" in self.settings.feedback and "rejected" not in columns
        hides_pairs &= not columns.keys().isdisjoint({"response", "messages"})
        named = Columns(columns)
        options = ReadOptions(known_columns=frozenset(map(normalised, named.names)), encoding=self.settings.encoding)
        in_turns = [rf"""['"]{re.escape(columns[part])}['"]\s*:""" for part in ("role", "content") if part in columns]
        # A file beyond max_rows might have to be downloaded.
        for source in self.sources[: 1 if self.settings.max_rows else None]:
            row = next((item.fields for item in source.read(options) if isinstance(item, Row)), None)
            if not row or (hides_pairs and find_pair(normalise_keys(row))):
                continue
            if named.has_all(normalise_keys(row)) and all(re.search(key, str(row)) for key in in_turns):
                return True
        return False

    def read(self, source: ModelLimits, encoder: Encoder) -> Dataset:
        """Tokenises the rows, and refuses any that the model cannot take."""
        with RowProgress(self.settings.max_rows) as progress:
            dataset = build_dataset(self.sources, encoder, self.settings, progress.advance)
        _check_fits_model(dataset, source, encoder.tokenizer)
        return dataset

    def as_prompts(self, dataset: Dataset, examples: StoredExamples, encoder: Encoder) -> list[Example]:
        """The rows of these examples as GRPO would read them, but for any that cannot be asked.

        Each has as "expected" the answer that the run trains the model to give.
        """
        wanted = set(zip(examples.column("part").tolist(), map(examples.store.origin, examples.records), strict=True))
        columns = self.settings.columns or dataset.class_columns
        changes = {"prompts": "always", "feedback": ("none",), "needs_columns": False, "skip_bad_rows": True}
        prompts = []
        for row in EntryStream(self.sources, encoder, self.with_settings(**changes, columns=columns).settings):
            if isinstance(row, Entry) and (row.part, row.origin) in wanted and isinstance(row.item, Conversation):
                taught = "" if self.settings.prompts == "always" else row.taught
                extras = {"task": row.task, "expected": taught or (row.task and row.task["answer"])}
                with suppress(RowError):
                    prompts.append(encoder.prompt(row.item, set(), str(row.origin)).with_extras(**extras))
        return [prompt for prompt in prompts if len(prompt) < self.settings.longest_allowed]


def _check_fits_model(dataset: Dataset, source: ModelLimits, tokenizer: Tokenizer) -> None:
    context, examples = source.max_row_tokens, dataset.examples
    if context and (too_long := examples.where(examples.lengths() > context)):
        raise InputError(
            f"{too_long[0].origin}: {len(too_long[0]):,} tokens, but the model's context is {context:,}. "
            f"Pass --max-length {context}."
        )
    _refuse_placeholders(dataset, source, tokenizer)
    vocabulary = getattr(source.text_config, "vocab_size", None) or len(tokenizer)
    # The embedding can grow to take added tokens. Any other token beyond it means that the tokenizer is wrong.
    if unknown := set(range(vocabulary, len(tokenizer))) - set(tokenizer.added_tokens_decoder):
        for example in examples:
            if found := unknown.intersection(example.text_ids()):
                raise InputError(
                    f"{example.origin}: token {tokenizer.convert_ids_to_tokens(max(found))!r} has id {max(found)}, "
                    f"but the model has only {vocabulary:,} embeddings. Use the tokenizer that belongs to the model."
                )


def _refuse_placeholders(dataset: Dataset, source: ModelLimits, tokenizer: Tokenizer) -> None:
    """Refuses rows with a token that stands for an image, a video or a sound that they do not have.

    The templates of Gemma 3 and Llama 4 write such a token that their config does not name, so its text is checked too.
    """
    named = {getattr(source.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    added = tokenizer.added_tokens_decoder if any(named) else {}
    for token in sorted(dataset.added_ids & added.keys()):
        # Gemma's <img> token is an HTML tag.
        words = "im(a)?g|vid|aud" if token in named else "image|video|audio"
        if (token in named or added[token].special) and re.search(words, text := added[token].content, re.IGNORECASE):
            origin = next(example.origin for example in dataset.examples if token in example.text_ids())
            raise InputError(
                f"{origin}: {text!r} holds the place of an image, a video or a sound, which the row does not "
                "have. Leave such rows out."
            )


@dataclass(frozen=True)
class Splits:
    """A job's training and held-out examples, and what its run records about them."""

    training: Sequence[Example]
    held_out: Sequence[Example] = ()
    # The ids of the special and added tokens that the training rows use.
    added_ids: frozenset[int] = frozenset()
    _: KW_ONLY
    # The fields of run.json that describe the data and its template. Empty for a plan without data.
    record: Mapping[str, Any] = field(default_factory=dict)
    # The rows of "data" and "eval_data" as the readers give them. Nothing is read until they are iterated.
    read_again: Mapping[str, Iterable[Item]] = field(default_factory=dict)
    # The fingerprints of the training and the held-out examples, under "data" and "eval_data".
    fingerprints: Mapping[str, str | None] = field(default_factory=dict)
    # The local files that the rows came from.
    files: frozenset[Path] = frozenset()
    # The run's system prompt: the one that all its chats share, or else the recipe's.
    system: str | None = None
    # The columns with which the training rows were read: the recipe's, or `offered_columns`.
    columns: Mapping[str, str] | None = None
    # Whether all rows are plain texts, which max_length splits into several rows and never cuts.
    goes_on: bool = False
    # Whether the training or the held-out rows were read with `offered_columns`.
    takes_columns: bool = False
    # With "pairs", each chosen answer's example is followed by the rejected one's.
    feedback: Feedback = "none"
    # The most tokens that a row may have: by max_length and the model's context, and by that context alone.
    cut_at: int | None = None
    context: int | None = None
    # Every column of the rows that are prompts for the model to complete. Empty if there are no such rows.
    task_columns: frozenset[str] = frozenset()
    # The labels, if the training rows are those of a classifier.
    classes: Classes | None = None
    # The held-out examples of each source that has any, if there are several sources.
    held_out_by_source: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    # Reads the held-out rows again, as prompts for the model to complete.
    held_out_prompts: Callable[[], Sequence[Example]] = tuple
    # The sizes of the training and held-out rows' images; None if they have none.
    images: ImageLoad | None = None

    @property
    def has_prompts(self) -> bool:
        return bool(self.task_columns)

    def judging_answers(self, metrics: Iterable[FunctionEntry]) -> list[FunctionEntry]:
        """The metrics that need the model's answers. Under feedback, accuracy is the objective's own figure."""
        return [x for x in metrics if x != "accuracy" or self.feedback == "none"]

    @property
    def unit_size(self) -> int:
        return rows_in_a_unit(self.feedback)

    @property
    def training_units(self) -> Units:
        """What `batch_size` counts."""
        return Units(self.training, self.unit_size)

    @property
    def held_out_units(self) -> Units:
        return Units(self.held_out, self.unit_size)

    @property
    def longest_row(self) -> int:
        """Tokens in the longest training or held-out example."""
        return int(max(lengths_of(rows).max(initial=0) for rows in (self.training, self.held_out)))


def inputs_of(recipe: Recipe, source: ModelLimits) -> list[DataInput]:
    """Finds the files of `data` and then of any `eval_data`, without reading them."""
    data = DataInput.of(recipe, source)
    return [data, DataInput.of(recipe, source, held_out=True)] if recipe.eval_data else [data]


def read_splits(
    recipe: Recipe,
    source: ModelLimits,
    encoder: Encoder,
    refuses: bool = True,
    offered_columns: Mapping[str, str] | None = None,
    earlier_classes: Classes | None = None,
) -> tuple[Splits, Audit]:
    """Reads the training and the held-out examples.

    With `refuses` false, data that has lost too many rows is still returned, so that it can be shown.
    `offered_columns` and `earlier_classes` are those of the run that this one starts from. They apply to data that
    has them.
    """
    inputs, takes_columns = inputs_of(recipe, source), False
    for index, given in enumerate(inputs):
        # Held-out rows get the training rows' columns, and fall back on their own shape if they lack those.
        if offered_columns and (takes_columns or given.has_columns(offered_columns)):
            inputs[index], takes_columns = given.with_settings(columns=offered_columns), True

    data = inputs[0].read(source, encoder)
    system = recipe.system_prompt if data.shared_system is None else data.shared_system
    inputs = [given.with_settings(feedback=(data.feedback,)) for given in inputs]
    if recipe.share_system:
        inputs[1:] = [given.with_settings(system=system) for given in inputs[1:]]
    datasets = [data, *(given.read(source, encoder) for given in inputs[1:])]
    if refuses or not all(dataset.examples for dataset in datasets):
        refuse_all_unusable(datasets)
    if refuses and recipe.objective == "auto":
        data.refuse_sparse_feedback()

    training, held_out = data.examples, datasets[1].examples if recipe.eval_data else None
    if recipe.eval_split is not None:
        training, held_out = hold_out(training, recipe.eval_split, data.settings.parts[0].has_keys)
    is_supervised = data.feedback == "none" and not any(dataset.task_columns for dataset in datasets)
    classes = find_classes(training, encoder, recipe.classify, earlier_classes) if is_supervised else None
    training = weighted(training, data.settings.parts)
    by_source = by_part(held_out, datasets[-1].settings.parts) if held_out else {}
    shared = 0 if held_out is None else count_shared(training, held_out)
    audit = Audit(
        encoder, datasets, training, len(held_out or ()) // data.unit_size, shared // data.unit_size, by_source
    )
    record = audit.record()
    # A checkpoint that is copied out of its run still knows the system prompt from here.
    record["template"]["system"] = system
    splits = Splits(
        training,
        held_out or (),
        data.added_ids,
        record=record,
        read_again={
            key: with_absolute_paths(
                EntryStream(given.sources, encoder, given.settings).items(),
                dataset.image_files,
                Columns(given.settings.columns or {}),
            )
            for key, given, dataset in zip(("data", "eval_data"), inputs, datasets, strict=False)
        },
        fingerprints={"data": training.fingerprint(), "eval_data": held_out.fingerprint() if held_out else None},
        files=frozenset(Path(x.name).resolve() for given in inputs for x in given.sources if type(x) is FileSource),
        system=system,
        columns=inputs[0].settings.columns,
        goes_on=recipe.long_text == "split" and all(dataset.shapes.keys() == {"text"} for dataset in datasets),
        takes_columns=takes_columns,
        feedback=data.feedback,
        cut_at=data.settings.longest_allowed,
        context=data.settings.context,
        task_columns=frozenset().union(*(dataset.task_columns for dataset in datasets)),
        classes=classes,
        images=image_load(training, held_out),
        held_out_by_source={name: rows for name, rows in by_source.items() if rows and len(by_source) > 1},
        held_out_prompts=functools.partial(inputs[-1].as_prompts, datasets[-1], held_out.good(), encoder)
        if held_out
        else tuple,
    )
    return splits, audit


def refuse_all_unusable(datasets: Sequence[Dataset]) -> None:
    """Raises InputError if `data` or `eval_data` has lost too many rows."""
    for dataset, about in zip(datasets, ("", "In eval_data: "), strict=False):
        dataset.require_usable(about)
