"""Fast ways to tokenise, each of which gives exactly the tokens that one call on the whole text would.

`BatchTokenizer` takes many texts at once, `in_pieces` takes a very long text, and `LiteralTokenizer` takes a text in
which some control tokens must stay ordinary characters.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from anytune.data.chat.template import any_of
from anytune.data.conversations import RowError, Span
from anytune.model_types import Tokenizer

# Sizes in characters. Windows overlap by three margins, and are compared in the middle one.
WINDOW, _MARGIN = 1 << 17, 512
# In a run such as "aaaa", token boundaries depend on where a window starts, so this many starts are tried.
_STARTS = 256

# Aliases come from the last of Unicode's private planes.
_FIRST_ALIAS = 0x100000


def _as_array(spans: Sequence[Span]) -> NDArray[np.int64]:
    return np.fromiter(itertools.chain.from_iterable(spans), np.int64, 2 * len(spans)).reshape(-1, 2)


@dataclass(frozen=True)
class Tokens:
    """A text's token ids, and where each token lies in the text."""

    ids: list[int]
    # The tokenizer's `Encoding` of the text after the shared prefix, or None if `head_offsets` covers all the text.
    encoding: Any
    head_offsets: NDArray[np.int64] = field(default_factory=lambda: _as_array(()))
    head_characters: int = 0

    def offsets(self) -> NDArray[np.int64]:
        """[tokens, 2]: the characters at which each token starts and ends."""
        if self.encoding is None:
            return self.head_offsets
        return np.concatenate([self.head_offsets, _as_array(self.encoding.offsets) + self.head_characters])

    def overlapping(self, spans: Sequence[Span]) -> list[int]:
        """The indices of the tokens that overlap any of these spans of characters."""
        if not spans:
            return []
        # Search the spans, not the offsets: a tokenizer that trims spaces leaves its offsets out of order.
        (starts, ends), (lefts, rights) = _as_array([(-1, -1), *sorted(spans)]).T, self.offsets().T
        furthest = np.maximum.accumulate(ends)[starts.searchsorted(rights) - 1]
        return (furthest > lefts).nonzero()[0].tolist()


class BatchTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        from anytune.internals import has_standard_encoding

        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        # A model's own code may tokenise one text differently from a list of texts, as Code Llama's does.
        self._is_standard = has_standard_encoding(tokenizer)

    def whole(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[Tokens]:
        """Tokenises each text in full, in one call if the tokenizer allows that."""
        options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
        if not (self._is_standard and texts):
            alone = (self._tokenizer(text, **options) for text in texts)
            return [Tokens(result["input_ids"], result.encodings[0]) for result in alone]
        batch = self._tokenizer(list(texts), **options)
        return list(map(Tokens, batch["input_ids"], batch.encodings))

    def one(self, text: str) -> Tokens:
        return self.whole([text])[0]

    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        (tokens,) = self.whole(["a"], add_special_tokens=True)
        own = [index for index, is_added in enumerate(tokens.encoding.special_tokens_mask) if not is_added] or [0]
        return tokens.ids[: own[0]], tokens.ids[own[-1] + 1 :]

    def sharing_head(self, texts: Sequence[str]) -> list[Tokens]:
        """Like `whole`, but tokenises a prefix that all the texts share, such as a system prompt, only once.

        A tokenizer first splits its text at control tokens, and then treats each part alone. So a cut just before a
        control token changes no token, whereas any other cut might.
        """
        if len(texts) < 2 or not self._is_standard or self._tokenizer.split_special_tokens:
            return self.whole(texts)
        (first,) = self.whole(texts[:1])
        offsets, shared = first.encoding.offsets, os.path.commonprefix(texts)  # noqa: RUF071 (no paths)
        for count in reversed(range(1, len(offsets))):
            cut, end = offsets[count]
            if end <= len(shared) and self._always_splits(first.ids[count], shared[cut:end]):
                tails = self.whole([text[cut:] for text in texts])
                head, head_offsets = first.ids[:count], _as_array(offsets[:count])
                if head + tails[0].ids == first.ids:
                    return [Tokens(head + tail.ids, tail.encoding, head_offsets, cut) for tail in tails]
                break
        return [first, *self.whole(texts[1:])]

    def _always_splits(self, token_id: int, text: str) -> bool:
        """Whether this is a control token that the tokenizer matches whatever stands before and after it."""
        token = self._added.get(token_id)
        if token is None or token.normalized or token.lstrip or token.single_word:
            return False
        is_part_of_another = sum(text in other.content for other in self._added.values()) > 1
        return text == token.content == text.strip() and not is_part_of_another


class _Window:
    def __init__(self, text: str, start: int, length: int, tokenise: Callable[[str], Tokens]) -> None:
        tokens = tokenise(text[start : start + length])
        self.end, self.ids, self.offsets = start + length, tokens.ids, tokens.offsets() + start

    def index_at(self, position: int) -> int:
        """The index of the first token that starts at or after this character."""
        later = np.flatnonzero(self.offsets[:, 0] >= position)
        return int(later[0]) if len(later) else len(self.ids)

    def tokens(self, start: int, end: int) -> Tokens:
        indices = slice(self.index_at(start), self.index_at(end))
        return Tokens(self.ids[indices], None, self.offsets[indices])

    def agrees(self, other: "_Window", position: int) -> bool:
        ours, theirs = (window.tokens(position, position + _MARGIN) for window in (self, other))
        return bool(ours.ids) and ours.ids == theirs.ids and np.array_equal(ours.offsets(), theirs.offsets())


def in_pieces(text: str, tokenise: Callable[[str], Tokens]) -> Iterator[Tokens]:
    """Tokenises a long text one window at a time. The pieces' offsets refer to the whole text.

    A tokenizer needs some hundreds of bytes of memory for each character. Tokens near a window's edge may be wrong, so
    windows overlap, and the next takes over only in a stretch where both give the same tokens.
    """
    window, done = _Window(text, 0, WINDOW, tokenise), 0
    while window.end < len(text):
        seam = window.end - 2 * _MARGIN
        starts = range(seam - _MARGIN, seam - _MARGIN - _STARTS, -1)
        fitting = (x for x in starts if window.agrees(_Window(text, x, window.end - x, tokenise), seam))
        following = _Window(text, next(fitting, starts[0]), WINDOW, tokenise)
        if not window.agrees(following, seam):
            # A Unigram tokenizer comes here on a long run of one character.
            raise RowError(
                f"a text of over {WINDOW:,} characters is tokenised in pieces, and near character {seam:,} this one "
                "has no place where that gives the same tokens. Split it into shorter rows"
            )
        yield window.tokens(done, seam)
        window, done = following, seam
    yield window.tokens(done, len(text) + 1)


class LiteralTokenizer:
    """Tokenises a text in which some control tokens are read as ordinary characters.

    A twin of the tokenizer shares its vocabulary, but knows each control token under an alias of the same length. The
    tokens that should act are swapped for their aliases. The rest of the text is then tokenised as if no control token
    existed, and every offset still fits the original text.
    """

    def __init__(self, tokenizer: Tokenizer, control: Mapping[str, int]) -> None:
        backend = tokenizer.backend_tokenizer
        self._twin = twin = tokenizers.Tokenizer(backend.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(backend, stage) is not None:
                setattr(twin, stage, getattr(backend, stage))
        self._aliases = {text: chr(_FIRST_ALIAS + number) * len(text) for number, text in enumerate(control)}
        added = {
            index: tokenizers.AddedToken(
                self._aliases.get(x.content, x.content), lstrip=x.lstrip, rstrip=x.rstrip, normalized=x.normalized
            )
            for index, x in tokenizer.added_tokens_decoder.items()
        }
        twin.add_tokens(list(added.values()))
        self._own_ids = {twin.token_to_id(token.content): index for index, token in added.items()}
        self._control = any_of(control)
        self._control_ids = set(control.values()) - {tokenizer.unk_token_id}

    def pieces(self, text: str, typed: Sequence[Span]) -> Iterator[Tokens]:
        """Like `in_pieces`. The control tokens at the `typed` spans stay text."""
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
        return Tokens(ids, None, _as_array(offsets))
