"""Decides which special tokens get trainable rows in the embedding and the head, and the values that those start from.

A token gets rows if it is new to the base, or if the base has rows for it that were never trained.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from anytune.data.examples import IGNORED, labels_in
from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.model_types import CausalLM, Tokenizer
from anytune.models.adapters.lora import Lora, why_no_token_rows
from anytune.models.adapters.token_rows import Rows, TokenRows, TokenTable, is_likely_after, rows_by_table
from anytune.models.vocabulary import (
    distinct_embedding_and_head,
    embedding_and_head,
    vocabulary_size,
    why_rows_cannot_train,
    with_rows,
)
from anytune.planner.description import UntrainedTokens

# A context for each end token is taken from the first rows of the data, and cut to this many tokens.
_ROWS_READ, _LONGEST_CONTEXT = 64, 256


@dataclass(frozen=True)
class SpecialTokens:
    """The special tokens that the training rows use, as far as they can be judged before any weights load."""

    # Tokens with no row in the base, or only a spare one. Every id that the vocabulary grows by is among them.
    new: frozenset[int]
    # Tokens that the base has. Only its weights can tell whether they were trained.
    old: frozenset[int]
    # Tokens that end an answer, each with the tokens that come before it in a short row.
    ends: dict[int, list[int]]


def special_tokens(
    meta_model: CausalLM, tokenizer: Tokenizer, known: int, splits: Splits, lora: Lora, origin: str | None
) -> SpecialTokens:
    """`known` is the tokenizer's length before a template added to it. `origin` is the init_adapter, if any."""
    size = lora.tokens.vocabulary_on(meta_model)
    beyond = {token for token in splits.added_ids if token >= size}
    if len(tokenizer) > size and not beyond:
        beyond = {token for row in splits.held_out if (token := max(row.text_ids())) >= size}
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
            both = ",".join(name.rpartition(".")[2] for name in embedding_and_head(meta_model))
            raise InputError(f"{fact}, and can get no rows of its own: {reason}. Set modules_to_save to {both}.")
    used = splits.added_ids - lora.tokens.ids
    new = {token for token in used if token >= known}.union(range(size, len(tokenizer)) if beyond else ())
    # Only an answer can show whether the base knows its template, and prompts have none.
    old = {token for token in used - new if token < vocabulary_size(meta_model)} if labels_in(splits.training) else ()
    contexts: dict[int, list[int]] = {}
    for row in sorted((splits.training[x] for x in range(min(len(splits.training), _ROWS_READ))), key=len):
        last = max((index for index, label in enumerate(row.labels) if label != IGNORED), default=0)
        if last and row.input_ids[last] in used:
            contexts.setdefault(row.input_ids[last], row.prompt(last).text_ids()[-_LONGEST_CONTEXT:])
    return SpecialTokens(frozenset(new), frozenset(old), contexts)


def with_room_for_new_tokens(meta_model: CausalLM, lora: Lora, used: frozenset[int]) -> Lora:
    """The adapter to plan memory for: with meta rows up to the last `used` token that lies beyond the embedding."""
    ids = tuple(range(lora.tokens.vocabulary_on(meta_model), max(used, default=-1) + 1))
    if not ids or lora.tokens.trained:
        return lora
    widths = {name: table.weight.shape[1] for name, table in distinct_embedding_and_head(meta_model).items()}
    trained = {name: Rows(ids, torch.empty(len(ids), width, device="meta")) for name, width in widths.items()}
    return _with_rows(meta_model, lora, trained)


def with_token_rows(
    model: CausalLM, lora: Lora, special: SpecialTokens, is_stored: bool
) -> tuple[Lora, UntrainedTokens]:
    """`lora` with starting rows for the tokens that need them, judged on the loaded base, and those tokens."""
    if not (special.new or special.old):
        return lora, UntrainedTokens()
    tables = _token_tables(model)
    # For each table, the old tokens whose rows look untrained, each with the evidence.
    signs = {name: table.untrained(sorted(special.old)) for name, table in tables.items()}
    doubted = {token: sign for found in signs.values() for token, sign in found.items()}
    # Instruction tuning may barely move a row. A base that ends an answer with such a token knows its template.
    ends = {x: is_likely_after(model, x, context) for x, context in special.ends.items() if x in doubted}
    learned = {token for end, expected in ends.items() if expected for token in (*special.ends[end], end)}
    reasons = {token: f"never trained, {sign}" for token, sign in doubted.items() if token not in learned}
    reasons |= dict.fromkeys(special.new, "new")
    if not reasons or (is_stored and _trains_both_tables(model, lora)):
        return lora, UntrainedTokens()
    if is_stored:
        return lora, UntrainedTokens(reasons, "init_adapter makes nothing else trainable")
    if obstacle := why_rows_cannot_train(model) or why_no_token_rows(model, lora):
        return lora, UntrainedTokens(reasons, obstacle)

    ids, own_end, trained = tuple(sorted(reasons)), _trained_end(model, tables), {}
    for name, table in tables.items():
        # An old row is initialised afresh only where the base has shown that it does not know the template.
        fresh = special.new.union(signs[name] if ends and not learned else ())
        rows = [
            table.start(x, own_end if x in special.ends else None) if x in fresh else table.rows([x])[0] for x in ids
        ]
        trained[name] = Rows(ids, torch.stack(rows))
    return _with_rows(model, lora, trained), UntrainedTokens(reasons)


def _trains_both_tables(model: CausalLM, lora: Lora) -> bool:
    return {f"{name}.weight" for name in embedding_and_head(model)} <= lora.full.by_every_name(model).keys()


def _with_rows(model: CausalLM, lora: Lora, rows: dict[str, Rows]) -> Lora:
    """`lora` with these rows, and every tensor grown to the new vocabulary. A fully trained table absorbs its rows."""
    tokens, modules, whole = TokenRows(rows), dict(lora.modules), dict(lora.full.values)
    size, used = tokens.vocabulary_on(model), rows_by_table(model, tokens)
    for table in embedding_and_head(model):
        if (x := modules.get(table)) is not None:
            modules[table] = replace(x, b=F.pad(x.b, (0, 0, 0, size - len(x.b))))
        for name in whole.keys() & {f"{table}.weight", f"{table}.bias"}:
            whole[name] = with_rows(whole[name].float(), size)
        if (weight := whole.get(f"{table}.weight")) is not None and not weight.is_meta:
            weight[list(used[table].ids)] = used[table].values.to(weight)
    own = {table: x for table, x in rows.items() if f"{table}.weight" not in whole}
    return Lora(modules, lora.rslora, TokenRows(own, size=size), replace(lora.full, values=whole))


def _token_tables(model: CausalLM) -> dict[str, TokenTable]:
    deviation = getattr(model.config.get_text_config(decoder=True), "initializer_range", None)
    size = vocabulary_size(model)
    return {
        name: TokenTable(module.weight, deviation, getattr(module, "padding_idx", None))
        for name, module in distinct_embedding_and_head(model).items()
        if isinstance(module, (torch.nn.Embedding, torch.nn.Linear)) and len(module.weight) == size
    }


def _trained_end(model: CausalLM, tables: dict[str, TokenTable]) -> int | None:
    """The base's own end token. A new end token that starts from its row is already likely wherever a text may end."""
    named = getattr(model.config.get_text_config(decoder=True), "eos_token_id", None)
    ids = [
        x for x in (named if isinstance(named, list) else [named]) if x is not None and 0 <= x < vocabulary_size(model)
    ]
    return next((x for x in ids if not any(table.untrained([x]) for table in tables.values())), None)
