"""Reads and checks everything that a job needs before any weights load."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from anytune.data.audit import Audit
from anytune.data.chat.choice import set_end_token, set_template
from anytune.data.chat.named import without_default_system
from anytune.data.dataset import Dataset, build_dataset, count_shared, hold_out
from anytune.data.encoder import Encoder
from anytune.data.entries import USUAL_LENGTH, Entries, Settings
from anytune.data.examples import Example, lengths_of
from anytune.data.readers.files import FileSource
from anytune.data.readers.rows import Item, Reading, Row, Source, plain_name
from anytune.data.readers.sources import find_sources
from anytune.data.shapes.interpreter import Columns
from anytune.data.shapes.values import by_plain_name
from anytune.errors import InputError
from anytune.models.loading.source import ModelSource
from anytune.models.rotary import rope_kinds
from anytune.progress import RowProgress
from anytune.recipe.schema import Recipe


def max_length_for(recipe: Recipe, source: ModelSource) -> int:
    """The length of a row that a plan assumes when it has no data. It cuts nothing."""
    return recipe.max_length or min(USUAL_LENGTH, source.context_length or USUAL_LENGTH)


def encoder_for(recipe: Recipe, tokenizer: Any, now: datetime | None = None, is_resumed: bool = False) -> Encoder:
    """The tokenizer gains the recipe's template, and any token that it needs."""
    if recipe.system == "":
        # An export's template gives its system prompt to chats that have none.
        without_default_system(tokenizer)
    template = set_template(tokenizer, recipe.chat_template, recipe.template_args, were_trained=is_resumed)
    set_end_token(tokenizer, recipe.eos_token)
    return Encoder(tokenizer, template, now)


@dataclass(frozen=True)
class Input:
    """The recipe's `data` or `eval_data`, and how to read it."""

    sources: list[Source]
    settings: Settings

    @classmethod
    def of(cls, recipe: Recipe, source: ModelSource, held_out: bool = False, needs_columns: bool = True) -> "Input":
        data = recipe.eval_data if held_out else recipe.data
        assert data is not None
        settings = Settings(
            recipe.max_length,
            recipe.system_prompt,
            recipe.train_on,
            recipe.columns,
            needs_columns=needs_columns and not held_out,
            max_rows=None if held_out else recipe.max_rows,
            skip_bad_rows=recipe.skip_bad_rows,
            encoding=recipe.encoding,
            long_text=recipe.long_text,
            blank_answers=recipe.blank_answers,
            alpaca_preamble=recipe.alpaca_preamble,
            classify=recipe.classify,
            long_rows=recipe.long_rows,
            context=_context(source),
        )
        return cls(find_sources(data, recipe.split, recipe.subset, held_out), settings)

    def with_settings(self, **changes: Any) -> "Input":
        return replace(self, settings=replace(self.settings, **changes))

    def has_columns(self, columns: Mapping[str, str]) -> bool:
        """Whether the first row of any file has all that `columns` names, the keys of its turns included."""
        named = Columns(columns)
        reading = Reading(lambda remark: None, frozenset(map(plain_name, named.names)), self.settings.encoding)
        in_turns = [rf"""['"]{re.escape(columns[part])}['"]\s*:""" for part in ("role", "content") if part in columns]
        # A file beyond max_rows might have to be downloaded.
        for source in self.sources[: 1 if self.settings.max_rows else None]:
            row = next((item.fields for item in source.read(reading) if isinstance(item, Row)), None)
            if row and not named.missing(by_plain_name(row)) and all(re.search(key, str(row)) for key in in_turns):
                return True
        return False

    def read(self, source: ModelSource, encoder: Encoder) -> Dataset:
        with RowProgress(self.settings.max_rows) as progress:
            dataset = build_dataset(self.sources, encoder, self.settings, progress.advance)
        _check_fits_model(dataset, source, encoder.tokenizer)
        return dataset


def _context(source: ModelSource) -> int | None:
    """Dynamic RoPE is made to run past the context that the config names."""
    return None if "dynamic" in rope_kinds(source.text_config) else source.context_length


def _check_fits_model(dataset: Dataset, source: ModelSource, tokenizer: Any) -> None:
    context, examples = _context(source), dataset.examples
    if context and (too_long := examples.where(examples.lengths() > context)):
        raise InputError(
            f"{too_long[0].origin}: {len(too_long[0]):,} tokens, but the model's context is {context:,}. "
            f"Pass --max-length {context}."
        )
    _refuse_placeholders(dataset, source, tokenizer)
    vocabulary = getattr(source.text_config, "vocab_size", None) or len(tokenizer)
    # Added tokens can be given rows, and any other means the wrong tokenizer.
    if strangers := set(range(vocabulary, len(tokenizer))) - set(tokenizer.added_tokens_decoder):
        for example in examples:
            if found := strangers.intersection(example.input_ids):
                raise InputError(
                    f"{example.origin}: token {tokenizer.convert_ids_to_tokens(max(found))!r} has id {max(found)}, "
                    f"but the model has only {vocabulary:,} embeddings. Use the tokenizer that belongs to the model."
                )


def _refuse_placeholders(dataset: Dataset, source: ModelSource, tokenizer: Any) -> None:
    """A rendered text has these tokens where a tower's output belongs.

    The templates of Gemma 3 and Llama 4 write a token that their config does not name, and the processor expands it.
    """
    named = {getattr(source.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    added = tokenizer.added_tokens_decoder if any(named) else {}
    for token in sorted(dataset.added_ids & added.keys()):
        # Gemma's <img> is HTML.
        words = "im(a)?g|vid|aud" if token in named else "image|video|audio"
        if (token in named or added[token].special) and re.search(words, text := added[token].content, re.IGNORECASE):
            origin = next(example.origin for example in dataset.examples if token in example.input_ids)
            raise InputError(
                f"{origin}: {text!r} holds the place of an image, a video or a sound, and anytune trains on text "
                "alone. Leave such rows out."
            )


def refuse_unusable(dataset: Dataset, source: ModelSource, about: str = "") -> None:
    if reason := dataset.why_unusable():
        raise InputError(about + reason)


@dataclass(frozen=True)
class Splits:
    training: Sequence[Example]
    held_out: Sequence[Example] = ()
    # The ids of the special and added tokens that the training rows use.
    added_ids: frozenset[int] = frozenset()
    # What run.json says about the data and its template.
    record: Mapping[str, Any] = field(default_factory=dict)
    # The rows of each of the recipe's data keys. They are read only if these are iterated.
    read_again: Mapping[str, Iterable[Item]] = field(default_factory=dict)
    # Of the training and the held-out examples, under the same keys.
    fingerprints: Mapping[str, str | None] = field(default_factory=dict)
    # The local files that the rows came from.
    files: frozenset[Path] = frozenset()
    # The run's own system prompt: the one that all its chats share, or else the recipe's.
    system: str | None = None
    # The recipe's columns, or the offered ones if the rows have them.
    columns: Mapping[str, str] | None = None
    # Every row is a text that would go on in further rows, so that max_length cuts none.
    goes_on: bool = False
    # The training or the held-out rows were read with the offered columns.
    takes_columns: bool = False

    @property
    def longest_row(self) -> int:
        return int(max(lengths_of(rows).max(initial=0) for rows in (self.training, self.held_out)))


def inputs_of(recipe: Recipe, source: ModelSource) -> list[Input]:
    """`data`, and then any `eval_data`. Their files are found, and not yet read."""
    return [Input.of(recipe, source, held_out) for held_out in (False, True)[: 2 if recipe.eval_data else 1]]


def read_splits(
    recipe: Recipe,
    source: ModelSource,
    encoder: Encoder,
    refuses: bool = True,
    offered_columns: Mapping[str, str] | None = None,
) -> tuple[Splits, Audit]:
    """The training and held-out examples. Without `refuses`, data that has lost too many rows can still be audited."""
    inputs = inputs_of(recipe, source)
    # Held-out rows fall back on their own shape where they lack the training rows' columns.
    first = next((i for i, x in enumerate(inputs) if offered_columns and x.has_columns(offered_columns)), len(inputs))
    inputs[first:] = [given.with_settings(columns=offered_columns) for given in inputs[first:]]
    columns = inputs[0].settings.columns
    data = inputs[0].read(source, encoder)
    system = recipe.system_prompt if data.shared_system is None else data.shared_system
    if recipe.share_system:
        inputs[1:] = [given.with_settings(system=system) for given in inputs[1:]]
    datasets = [data, *(others := [given.read(source, encoder) for given in inputs[1:]])]
    if refuses or not all(dataset.examples for dataset in datasets):
        refuse_all_unusable(datasets, source)
    training, held_out = data.examples, others[0].examples if others else None
    if recipe.eval_split is not None:
        training, held_out = hold_out(training, recipe.eval_split)
    shared = 0 if held_out is None else count_shared(training, held_out)
    audit = Audit(encoder, datasets, training, len(held_out or ()), shared)
    rows = (Entries(given.sources, encoder, given.settings).items() for given in inputs)
    read_again = dict(zip(("data", "eval_data"), rows, strict=False))
    record = audit.record()
    # A checkpoint that is copied out of its run still has this.
    record["template"]["system"] = system
    fingerprints = {"data": record["data"]["fingerprint"], "eval_data": held_out.fingerprint() if held_out else None}
    files = frozenset(Path(x.name).resolve() for given in inputs for x in given.sources if type(x) is FileSource)
    goes_on = recipe.long_text == "split" and all(dataset.shapes.keys() == {"text"} for dataset in datasets)
    about = record, read_again, fingerprints, files, system, columns, goes_on, first < len(inputs)
    return Splits(training, held_out or (), data.added_ids, *about), audit


def refuse_all_unusable(datasets: Sequence[Dataset], source: ModelSource) -> None:
    for dataset, about in zip(datasets, ("", "In eval_data: "), strict=False):
        refuse_unusable(dataset, source, about)
