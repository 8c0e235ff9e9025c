"""The data command: which tokens are trained, and how long the rows are."""

import itertools
import json
import statistics
from typing import Any

from rich.console import Console
from rich.text import Text

from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Example
from anytune.models.quiet import quiet_transformers
from anytune.models.source import find_model
from anytune.notices import count, printable
from anytune.recipe.schema import Recipe
from anytune.training.inputs import read_splits


def show_data(recipe: Recipe, rows_shown: int, as_json: bool) -> None:
    assert recipe.model is not None
    with quiet_transformers():
        source = find_model(recipe.model, recipe.revision, recipe.trust_remote_code)
        tokenizer = source.tokenizer()
        splits = read_splits(recipe, source, Encoder(tokenizer), in_full=True)
    if as_json:
        for example in splits.training:
            print(json.dumps({"input_ids": example.input_ids, "labels": example.labels}))
        return

    console = Console(soft_wrap=True)
    for example in splits.training[:rows_shown]:
        console.print(Text(printable(f"--- {example.origin}"), style="bold"))
        console.print(_marked(example, tokenizer))
    lengths = sorted(map(len, splits.training))
    targets = sum(example.target_count for example in splits.training)
    print(f"--- Trained tokens are between [[ and ]].\n{count(len(lengths), 'row')} kept", end="")
    print(
        f", {splits.record['data']['rows_cut']:,} of them cut; {splits.record['data']['rows_dropped']:,} dropped; {len(splits.held_out):,} held out"
    )
    print(f"{sum(lengths):,} tokens, {targets:,} of them trained ({targets / sum(lengths):.0%})")
    print(
        f"Tokens in a row: least {lengths[0]:,}, median {statistics.median_low(lengths):,}, "
        f"95th percentile {lengths[len(lengths) * 95 // 100]:,}, most {lengths[-1]:,}"
    )


def _marked(example: Example, tokenizer: Any) -> Text:
    text = Text()
    pairs = zip(example.input_ids, example.labels, strict=True)
    for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORED):
        piece = printable(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False))
        # Brackets as well as colour, so that a log or a pipe shows it too.
        text.append(f"[[{piece}]]" if trained else piece, style="green" if trained else "dim")
    return text
