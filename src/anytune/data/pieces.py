"""Tokenises a long text a window at a time, to the tokens that it would get whole.

A tokenizer needs some hundreds of bytes for each character. Tokens near a window's edge may be wrong, so windows
overlap, and one takes over from another only in a stretch where both give the same tokens.
"""

from collections.abc import Callable, Iterator

import numpy as np

from anytune.data.conversations import RowError
from anytune.data.tokenising import Tokens

# In characters. An overlap is three margins long, and windows are compared in the middle one.
WINDOW, _MARGIN = 1 << 17, 512
# In a run such as "aaaa", where tokens fall depends on where a window starts. So many starts are tried.
_STARTS = 256


class _Window:
    def __init__(self, text: str, start: int, length: int, tokenise: Callable[[str], Tokens]) -> None:
        tokens = tokenise(text[start : start + length])
        self.end, self.ids, self.offsets = start + length, tokens.ids, tokens.offsets() + start

    def index_at(self, position: int) -> int:
        """Of the first token that starts at this character or later."""
        later = np.flatnonzero(self.offsets[:, 0] >= position)
        return int(later[0]) if len(later) else len(self.ids)

    def tokens(self, start: int, end: int) -> Tokens:
        indices = slice(self.index_at(start), self.index_at(end))
        return Tokens(self.ids[indices], None, self.offsets[indices])

    def agrees(self, other: "_Window", position: int) -> bool:
        ours, theirs = (window.tokens(position, position + _MARGIN) for window in (self, other))
        return bool(ours.ids) and ours.ids == theirs.ids and np.array_equal(ours.offsets(), theirs.offsets())


def in_pieces(text: str, tokenise: Callable[[str], Tokens]) -> Iterator[Tokens]:
    """The text's tokens in order, with their offsets in the whole text."""
    window, done = _Window(text, 0, WINDOW, tokenise), 0
    while window.end < len(text):
        seam = window.end - 2 * _MARGIN
        starts = range(seam - _MARGIN, seam - _MARGIN - _STARTS, -1)
        fitting = (x for x in starts if window.agrees(_Window(text, x, window.end - x, tokenise), seam))
        following = _Window(text, next(fitting, starts[0]), WINDOW, tokenise)
        if not window.agrees(following, seam):
            raise RowError(
                f"a text of over {WINDOW:,} characters is tokenised in pieces, and near character {seam:,} this one "
                "has no place where that gives the same tokens. Split it into shorter rows"
            )
        yield window.tokens(done, seam)
        window, done = following, seam
    yield window.tokens(done, len(text) + 1)
