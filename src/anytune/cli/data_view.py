"""The data command: the audit in full, or every row's tokens and labels."""

import json

from anytune.data.splits import encoder_for, read_splits, refuse_all_unusable
from anytune.models.loading.source import quiet_transformers
from anytune.recipe.schema import Recipe
from anytune.training.start import find_start


def show_data(recipe: Recipe, rows_shown: int, as_json: bool) -> None:
    with quiet_transformers():
        start = find_start(recipe)
        encoder = encoder_for(start.recipe, start.tokenizer())
        splits, audit = read_splits(start.recipe, start.source, encoder, False, start.offered_columns)
    audit.report(in_full=True)
    if as_json:
        for example in splits.training:
            print(json.dumps({"input_ids": example.input_ids, "labels": example.labels}))
    else:
        audit.print_in_full(rows_shown)
    # Last, so that the rows which are the cause have been listed.
    refuse_all_unusable(audit.datasets, start.source)
