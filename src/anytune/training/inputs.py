"""Reads and checks everything that a job needs before any weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anytune.data.dataset import Dataset, build_dataset, count_shared, fingerprint, hold_out
from anytune.data.encoder import Encoder
from anytune.data.examples import Example, lengths_of
from anytune.errors import InputError
from anytune.models.rotary import rope_kinds
from anytune.models.source import ModelSource
from anytune.notices import count, notify
from anytune.recipe.schema import Data, Recipe

_DEFAULT_MAX_LENGTH = 2048


def max_length_for(recipe: Recipe, source: ModelSource) -> int:
    return recipe.max_length or min(_DEFAULT_MAX_LENGTH, source.context_length or _DEFAULT_MAX_LENGTH)


def encoder_for(recipe: Recipe, tokenizer: Any) -> Encoder:
    return Encoder(tokenizer)


def read_dataset(data: Data | None, recipe: Recipe, source: ModelSource, encoder: Encoder) -> Dataset:
    assert data is not None
    dataset = build_dataset(data, encoder, recipe.system, recipe.train_on, max_length_for(recipe, source))
    # Dynamic RoPE is made to run past the context that the config names.
    context = None if "dynamic" in rope_kinds(source.text_config) else source.context_length
    vocabulary = getattr(source.text_config, "vocab_size", None)
    for example in dataset.examples:
        if context and len(example) > context:
            raise InputError(
                f"{example.origin}: {len(example):,} tokens, but the model's context is {context:,}. "
                f"Pass --max-length {context}."
            )
        highest = max(set(example.input_ids) - set(encoder.tokenizer.added_tokens_decoder), default=0)
        if vocabulary and highest >= vocabulary:
            raise InputError(
                f"{example.origin}: token {encoder.tokenizer.convert_ids_to_tokens(highest)!r} has id {highest}, "
                f"but the model has only {vocabulary:,} embeddings. Use the tokenizer that belongs to the model."
            )
    return dataset


@dataclass(frozen=True)
class Splits:
    training: Sequence[Example]
    held_out: Sequence[Example] = ()
    # The ids of the special and added tokens that the training rows use.
    added_ids: frozenset[int] = frozenset()
    # What run.json says about the data and its template.
    record: Mapping[str, Any] = field(default_factory=dict)

    @property
    def longest_row(self) -> int:
        return int(max(lengths_of(rows).max(initial=0) for rows in (self.training, self.held_out)))


def read_splits(recipe: Recipe, source: ModelSource, encoder: Encoder, in_full: bool = False) -> Splits:
    """The training and held-out examples. What was cut or dropped is reported."""
    datasets = [read_dataset(data, recipe, source, encoder) for data in (recipe.data, recipe.eval_data) if data]
    training, held_out = datasets[0].examples, [x for dataset in datasets[1:] for x in dataset.examples]
    if recipe.eval_split is not None:
        training, held_out = hold_out(training, recipe.eval_split)
    for dataset in datasets:
        dataset.report(in_full)
    if shared := count_shared(training, held_out):
        notify(f"the training data also has {count(shared, 'held-out row')}, so the held-out loss will flatter.")
    added = frozenset(encoder.tokenizer.added_tokens_decoder) & {x for row in training for x in row.input_ids}
    data = {"fingerprint": fingerprint(training), "rows": len(training), "rows_held_out": len(held_out)}
    data |= {"rows_cut": len(datasets[0].cut), "rows_dropped": len(datasets[0].dropped)}
    return Splits(training, held_out, added, {"data": data})
