"""Decides which special tokens get trainable rows: those that are new, and those that the base never learned."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from anytune.data.examples import IGNORED
from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.models.adapters.lora import Lora, why_no_token_rows
from anytune.models.adapters.token_rows import Rows, TokenRows, TokenTable, is_likely_after, rows_by_table
from anytune.models.vocabulary import distinct_embedding_and_head, vocabulary_size, why_rows_cannot_train, with_rows
from anytune.models.vocabulary import embedding_and_head as tables
from anytune.planner.description import UntrainedTokens

_ROWS_READ, _LONGEST_CONTEXT = 64, 256


@dataclass(frozen=True)
class SpecialTokens:
    """What is known of the tokens that the rows use, before any weights load."""

    # Those with no row in the base, or only a spare one. Every row that the vocabulary grows by is among them.
    new: frozenset[int]
    # Only the weights can tell whether these were trained.
    old: frozenset[int]
    # Those that end an answer, each with the tokens before it in a short row.
    ends: dict[int, list[int]]


def special_tokens(
    meta_model: Any, tokenizer: Any, known: int, splits: Splits, lora: Lora, origin: str | None
) -> SpecialTokens:
    """`known` is the tokenizer's length before a template added to it. `origin` names a stored `lora`."""
    size = lora.tokens.vocabulary_on(meta_model)
    beyond = {token for token in splits.added_ids if token >= size}
    if len(tokenizer) > size and not beyond:
        beyond = {token for row in splits.held_out if (token := max(row.input_ids)) >= size}
    if beyond:
        token = min(beyond)
        fact = f"The rows use token {tokenizer.convert_ids_to_tokens(token)!r}, whose id {token:,} has no embedding"
        if origin is not None:
            raise InputError(
                f"{fact} in the model or in adapter '{origin}'. init_adapter makes nothing else trainable: "
                "use the chat template that the adapter was trained with, or train without it."
            )
        if reason := why_rows_cannot_train(meta_model):
            raise InputError(f"{fact}, and the model cannot take new tokens: {reason}. Use another chat template.")
        if reason := why_no_token_rows(meta_model, lora):
            both = ",".join(name.rpartition(".")[2] for name in tables(meta_model))
            raise InputError(f"{fact}, and can get no rows of its own: {reason}. Set modules_to_save to {both}.")
    used = splits.added_ids - lora.tokens.ids
    new = {token for token in used if token >= known}.union(range(size, len(tokenizer)) if beyond else ())
    old = {token for token in used - new if token < vocabulary_size(meta_model)}
    contexts: dict[int, list[int]] = {}
    for row in sorted((splits.training[x] for x in range(min(len(splits.training), _ROWS_READ))), key=len):
        last = max((index for index, label in enumerate(row.labels) if label != IGNORED), default=0)
        if last and row.input_ids[last] in used:
            contexts.setdefault(row.input_ids[last], row.input_ids[:last][-_LONGEST_CONTEXT:])
    return SpecialTokens(frozenset(new), frozenset(old), contexts)


def with_room_for_new_tokens(meta_model: Any, lora: Lora, used: frozenset[int]) -> Lora:
    """For planning: with rows, that have no values, up to the last token that lies beyond the embedding."""
    if (
        not (ids := tuple(range(lora.tokens.vocabulary_on(meta_model), max(used, default=-1) + 1)))
        or lora.tokens.trained
    ):
        return lora
    widths = {name: table.weight.shape[1] for name, table in distinct_embedding_and_head(meta_model).items()}
    trained = {name: Rows(ids, torch.empty(len(ids), width, device="meta")) for name, width in widths.items()}
    return _with_rows(meta_model, lora, trained)


def with_token_rows(model: Any, lora: Lora, special: SpecialTokens, is_stored: bool) -> tuple[Lora, UntrainedTokens]:
    """The adapter to start from, given the loaded base."""
    if not (special.new or special.old):
        return lora, UntrainedTokens()
    own = _tables(model)
    signs = {name: table.untrained(sorted(special.old)) for name, table in own.items()}
    doubted = {token: sign for found in signs.values() for token, sign in found.items()}
    # Tuning may move a row very little. A base that ends an answer with such a token has learned its template.
    ends = {x: is_likely_after(model, x, context) for x, context in special.ends.items() if x in doubted}
    learned = {token for end, expected in ends.items() if expected for token in (*special.ends[end], end)}
    reasons = {token: f"never trained, {sign}" for token, sign in doubted.items() if token not in learned}
    if not (reasons := reasons | dict.fromkeys(special.new, "new")):
        return lora, UntrainedTokens()
    if is_stored and _trains_both_tables(model, lora):
        return lora, UntrainedTokens()
    obstacle = why_rows_cannot_train(model) or why_no_token_rows(model, lora)
    if obstacle := "init_adapter makes nothing else trainable" if is_stored else obstacle:
        return lora, UntrainedTokens(reasons, obstacle)

    ids, own_end, trained = tuple(sorted(reasons)), _trained_end(model, own), {}
    for name, table in own.items():
        # An old row is given up only where the base has shown that it does not know the template.
        fresh = special.new.union(signs[name] if ends and not learned else ())
        rows = [
            table.start(x, own_end if x in special.ends else None) if x in fresh else table.rows([x])[0] for x in ids
        ]
        trained[name] = Rows(ids, torch.stack(rows))
    return _with_rows(model, lora, trained), UntrainedTokens(reasons)


def _trains_both_tables(model: Any, lora: Lora) -> bool:
    return {f"{name}.weight" for name in tables(model)} <= lora.whole.by_every_name(model).keys()


def _with_rows(model: Any, lora: Lora, rows: dict[str, Rows]) -> Lora:
    """All that has the vocabulary's size grows with it. A table that trains whole takes its rows in."""
    tokens, modules, whole = TokenRows(rows), dict(lora.modules), dict(lora.whole.values)
    size, used = tokens.vocabulary_on(model), rows_by_table(model, tokens)
    for table in tables(model):
        if (x := modules.get(table)) is not None:
            modules[table] = replace(x, b=F.pad(x.b, (0, 0, 0, size - len(x.b))))
        for name in whole.keys() & {f"{table}.weight", f"{table}.bias"}:
            whole[name] = with_rows(whole[name].float(), size)
        if (weight := whole.get(f"{table}.weight")) is not None and not weight.is_meta:
            weight[list(used[table].ids)] = used[table].values.to(weight)
    own = {table: x for table, x in rows.items() if f"{table}.weight" not in whole}
    return Lora(modules, lora.rslora, TokenRows(own, size=size), replace(lora.whole, values=whole))


def _tables(model: Any) -> dict[str, TokenTable]:
    deviation, size = (
        getattr(model.config.get_text_config(decoder=True), "initializer_range", None),
        vocabulary_size(model),
    )
    return {
        name: TokenTable(module.weight, deviation, getattr(module, "padding_idx", None))
        for name, module in distinct_embedding_and_head(model).items()
        if isinstance(module, (torch.nn.Embedding, torch.nn.Linear)) and len(module.weight) == size
    }


def _trained_end(model: Any, tables: dict[str, TokenTable]) -> int | None:
    """The base's own end token. One that starts from its row already has a chance wherever a text may end."""
    named = getattr(model.config.get_text_config(decoder=True), "eos_token_id", None)
    ids = [
        x for x in (named if isinstance(named, list) else [named]) if x is not None and 0 <= x < vocabulary_size(model)
    ]
    return next((x for x in ids if not any(table.untrained([x]) for table in tables.values())), None)
