"""Plain text, as passages."""

from collections.abc import Iterable, Iterator

from anytune.data.readers.decoding import BOM, DAMAGED, is_damaged, with_line_feeds
from anytune.data.readers.rows import BadRow, Origin, Passage

PART_CHARACTERS = 1_000_000


def read_text(name: str, blocks: Iterable[str]) -> Iterator[Passage | BadRow]:
    place, line, has_text = f"{name}, line", 1, False
    for part, is_last in _parts(with_line_feeds(blocks)):
        kept = part
        if is_damaged(part):
            lines = [text + "\n" for text in part.split("\n")]
            lines[-1] = lines[-1].removesuffix("\n")
            for number, text in enumerate(lines, start=line):
                if is_damaged(text):
                    yield BadRow(Origin(place, number), DAMAGED)
            kept = "".join(text for text in lines if not is_damaged(text))
        is_blank = not kept.strip()
        has_text |= not is_blank
        # A million blanks in a row teach nothing, and are slow to tokenise. The last part still ends the text.
        if not is_blank or (is_last and has_text):
            # Files joined with `cat` keep their byte-order marks.
            yield Passage(Origin(place, line), kept.lstrip(BOM).replace("\n" + BOM, "\n"), is_last)
        line += part.count("\n")


def _parts(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Cuts after a line end; failing that, before a space, where tokenizers cut; failing that, anywhere."""
    held = ""
    for block in blocks:
        held += block
        while len(held) > PART_CHARACTERS:
            end = held.rfind("\n", 0, PART_CHARACTERS) + 1 or max(held.rfind(" ", 0, PART_CHARACTERS), 0)
            end = end or PART_CHARACTERS
            yield held[:end], False
            held = held[end:]
    yield held, True
