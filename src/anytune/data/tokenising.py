"""Tokenises many texts at once, to exactly the tokens that each would get alone."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    # The tokenizer's record of the text after the head, which other texts share; None if the head is all of it.
    encoding: Any
    head_offsets: Sequence[tuple[int, int]] = ()
    head_characters: int = 0

    def overlapping(self, spans: Sequence[tuple[int, int]]) -> list[int]:
        """For each span of characters, the tokens that end after its start and begin before its end."""
        offsets, shift, found = self.encoding.offsets if self.encoding else (), self.head_characters, []
        for start, end in spans:
            if start < shift:
                found += _overlapping(self.head_offsets, 0, start, end)
            found += _overlapping(offsets, len(self.head_offsets), start - shift, end - shift)
        return found


def _overlapping(offsets: Sequence[tuple[int, int]], first: int, start: int, end: int) -> list[int]:
    # No bisection: where a tokenizer trims spaces from its offsets, they are not always in order.
    return [index for index, (left, right) in enumerate(offsets, first) if right > start and left < end]


def _shared_beginning(texts: Sequence[str]) -> str:
    # What the first and the last in sorted order share, all share.
    low, high = min(texts), max(texts)
    return low[: bisect.bisect_left(range(len(low)), True, key=lambda end: not high.startswith(low[: end + 1]))]


class BatchTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        # A model's own code may treat one text unlike a list of them, as Code Llama's does.
        entries = (getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus"))
        self._is_standard = all(x and x.__module__.startswith("transformers.tokenization_utils") for x in entries)

    def whole(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[Tokens]:
        options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
        if not (self._is_standard and texts):
            alone = (self._tokenizer(text, **options) for text in texts)
            return [Tokens(result["input_ids"], result.encodings[0]) for result in alone]
        batch = self._tokenizer(list(texts), **options)
        return list(map(Tokens, batch["input_ids"], batch.encodings))

    def sharing_head(self, texts: Sequence[str]) -> list[Tokens]:
        """As `whole`, but a beginning that all the texts have, such as a system prompt, is tokenised once.

        A tokenizer first splits its text at control tokens, and then treats each part by itself. So a cut just
        before one changes nothing, where any other cut might.
        """
        if len(texts) < 2 or not self._is_standard or self._tokenizer.split_special_tokens:
            return self.whole(texts)
        (first,) = self.whole(texts[:1])
        offsets, shared = first.encoding.offsets, _shared_beginning(texts)
        for count in reversed(range(1, len(offsets))):
            cut, end = offsets[count]
            if end <= len(shared) and self._always_splits(first.ids[count], shared[cut:end]):
                tails = self.whole([text[cut:] for text in texts])
                head, head_offsets = first.ids[:count], offsets[:count]
                if head + tails[0].ids == first.ids:
                    return [Tokens(head + tail.ids, tail.encoding, head_offsets, cut) for tail in tails]
                break
        return [first, *self.whole(texts[1:])]

    def _always_splits(self, token_id: int, text: str) -> bool:
        """Whether this is a control token that is found whatever stands before and after it."""
        token = self._added.get(token_id)
        if token is None or token.normalized or token.lstrip or token.single_word:
            return False
        is_part_of_another = sum(text in other.content for other in self._added.values()) > 1
        return text == token.content == text.strip() and not is_part_of_another
