"""Tokenises a text in which some control tokens are to be read as ordinary characters.

A twin of the tokenizer shares its vocabulary but knows each control token under an alias of the same length. The
tokens that should act are swapped for their aliases, so the rest is tokenised as if no control token existed, and
every offset still fits the original text.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from anytune.data.chat.endings import any_of
from anytune.data.conversations import RowError, Span
from anytune.data.pieces import in_pieces
from anytune.data.tokenising import Tokens, as_array

# The last of Unicode's private planes.
_FIRST_ALIAS = 0x100000


class Speller:
    def __init__(self, tokenizer: Any, control: Mapping[str, int]) -> None:
        backend = tokenizer.backend_tokenizer
        self._twin = twin = Tokenizer(backend.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(backend, stage) is not None:
                setattr(twin, stage, getattr(backend, stage))
        self._aliases = {text: chr(_FIRST_ALIAS + number) * len(text) for number, text in enumerate(control)}
        added = {
            index: AddedToken(
                self._aliases.get(x.content, x.content), lstrip=x.lstrip, rstrip=x.rstrip, normalized=x.normalized
            )
            for index, x in tokenizer.added_tokens_decoder.items()
        }
        twin.add_tokens(list(added.values()))
        self._own_ids = {twin.token_to_id(token.content): index for index, token in added.items()}
        self._control = any_of(control)
        self._control_ids = set(control.values()) - {tokenizer.unk_token_id}

    def pieces(self, text: str, typed: Sequence[Span]) -> Iterator[Tokens]:
        starts = {start for start, _ in typed}

        def aliased(match: re.Match[str]) -> str:
            return match[0] if match.start() in starts else self._aliases[match[0]]

        if any(alias in text for alias in self._aliases.values()):
            raise RowError("it has a control token beside a run of private-use characters. Remove either")
        return in_pieces(self._control.sub(aliased, text), self._tokens)

    def _tokens(self, text: str) -> Tokens:
        encoding = self._twin.encode(text, add_special_tokens=False)
        ids: list[int] = []
        offsets: list[Span] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._control_ids and token not in self._own_ids:
                # The vocabulary itself holds the control token as a word, so it is spelled a letter at a time.
                letters = [x.id for letter in text[start:end].strip() for x in self._twin.model.tokenize(letter)]
                ids += letters
                offsets += [(start, end)] * len(letters)
            else:
                ids.append(self._own_ids.get(token, token))
                offsets.append((start, end))
        return Tokens(ids, None, as_array(offsets))
