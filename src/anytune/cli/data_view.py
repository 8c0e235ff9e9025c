"""The data command: the audit in full, or every row's tokens and labels."""

import json

from anytune.models.quiet import quiet_transformers
from anytune.recipe.schema import Recipe
from anytune.training.inputs import encoder_for, read_splits, refuse_all_unusable
from anytune.training.method import source_of


def show_data(recipe: Recipe, rows_shown: int, as_json: bool) -> None:
    with quiet_transformers():
        source = source_of(recipe)
        splits, audit = read_splits(recipe, source, encoder_for(recipe, source.tokenizer()), refuses=False)
    audit.report(in_full=True)
    if as_json:
        for example in splits.training:
            print(json.dumps({"input_ids": example.input_ids, "labels": example.labels}))
    else:
        audit.print_in_full(rows_shown)
    # Last, so that the rows which are the cause have been listed.
    refuse_all_unusable(audit.datasets, source)
