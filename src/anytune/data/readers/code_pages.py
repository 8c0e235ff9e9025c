"""Tells UTF-8, damaged or not, from a code page, and code pages from each other."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator

from anytune.data.readers.streams import DataFile
from anytune.errors import InputError

_NAMES = {
    "cp1252": "Windows-1252 (Western European)",
    "cp1250": "Windows-1250 (Central European)",
    "cp1251": "Windows-1251 (Cyrillic)",
    "cp1253": "Windows-1253 (Greek)",
    "cp1254": "Windows-1254 (Turkish)",
    "cp1255": "Windows-1255 (Hebrew)",
    "cp1256": "Windows-1256 (Arabic)",
    "cp1257": "Windows-1257 (Baltic)",
    "cp874": "Windows-874 (Thai)",
    "cp932": "Windows-932 (Shift JIS)",
    "gb18030": "Windows-936 (GBK)",
    "cp949": "Windows-949 (Korean)",
    "cp950": "Windows-950 (Big5)",
    "mac_roman": "Mac Roman",
}
# A file whose only byte outside ASCII is one of these is more likely damaged than Western.
_UNUSUAL_ALONE = b"\x81\x8d\x8f\x90\x9d\xc2\xc3\xd0\xde\xf0\xfd\xfe\xff"
# A code page with this share of the best one's confidence is its rival.
_RIVAL = 0.8
# On short Central European samples Windows-1252 had at most 0.3 of the best, and on Western ones at least 0.55.
_WESTERN = 0.45
_SAMPLE_BYTES = 200_000
_OTHER_SCRIPT = re.compile(r"[^\W\x00-\u02ff]+")
_ASCII = bytes(range(128))
# In no code page are these bytes half of a character.
_BREAKS = bytes.maketrans(b'\r\t",;', b"\n" * 5)


def utf8_or_code_page(file: DataFile, remark: Callable[[str], None]) -> str:
    sample = _sample_unless_utf8(file)
    if sample is None:
        return "utf-8"
    strays = sample.translate(None, _ASCII)
    if len(strays) == 1 and strays in _UNUSUAL_ALONE:
        return "utf-8"
    # One byte gives statistics nothing to go on.
    candidates = ["cp1252"] if len(strays) == 1 else _likeliest(sample)
    if len(candidates) != 1:
        names = " or ".join(_NAMES[candidate] for candidate in candidates[:3])
        cause = f"its encoding is ambiguous: it could be {names}" if names else "no usual encoding fits its bytes"
        raise InputError(
            f"Data file '{file.name}' is not UTF-8, and {cause}. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
        )
    remark(
        f"'{file.name}' is not UTF-8, and was read as {_NAMES[candidates[0]]}. "
        "If its letters look wrong, save it as UTF-8."
    )
    return candidates[0]


def _sample_unless_utf8(file: DataFile) -> bytes | None:
    """Phrases that are not UTF-8: the first ones, and later ones that bring a new byte."""
    sample, seen = bytearray(), _ASCII
    good_characters = bad_bytes = good_phrases = bad_phrases = 0
    for phrase in _phrases(file):
        text = phrase.decode("utf-8", "ignore")
        lost = len(phrase) - len(text.encode())
        good_characters += len(text) - len(text.encode("ascii", "ignore"))
        bad_bytes += lost
        good_phrases += not lost
        bad_phrases += bool(lost)
        if lost and (len(sample) < _SAMPLE_BYTES or phrase.translate(None, seen)):
            sample += phrase + b"\n"
            seen += bytes(set(phrase.translate(None, seen)))
        # No later part could make a code page right for what was read so far.
        if good_characters > 20 + 10 * bad_bytes:
            return None
    # Code pages spell valid UTF-8 only by accident. Where two encodings were joined, guessing would garble one.
    return None if good_characters >= bad_bytes or 10 * good_phrases >= bad_phrases else bytes(sample)


def _phrases(file: DataFile) -> Iterator[bytes]:
    """The stretches between line ends, quotes and separators that are not all ASCII."""
    rest = b""
    for block in file.blocks():
        if rest.isascii() and block.isascii():
            continue
        *phrases, rest = (rest + block).translate(_BREAKS).split(b"\n")
        if len(rest) > _SAMPLE_BYTES:
            phrases, rest = [*phrases, rest], b""
        yield from itertools.filterfalse(bytes.isascii, phrases)
    if not rest.isascii():
        yield rest


def _mixes_scripts(text: str) -> bool:
    """As accents do in the wrong code page, which puts lone Cyrillic letters into Latin text."""
    words = _OTHER_SCRIPT.findall(text)
    is_among_latin = len(re.findall("[A-Za-z]", text)) > len(words)
    return is_among_latin and 0 < 0.7 * len(words) <= sum(len(word) == 1 for word in words)


def _likeliest(sample: bytes) -> list[str]:
    """Code pages that fit about equally well, and that give different texts."""
    import chardet

    # Of code pages that give the same text, the first in the list names it.
    readings: dict[str, str] = {}
    for encoding in _NAMES:
        with contextlib.suppress(UnicodeDecodeError):
            if not _mixes_scripts(text := sample.decode(encoding)):
                readings.setdefault(text, encoding)
    scores: dict[str, float] = {}
    for guess in chardet.detect_all(sample, ignore_threshold=True, include_encodings=_NAMES, compat_names=False):
        # chardet names Big5 by a superset, which differs from Windows' in a few signs.
        encoding = (guess["encoding"] or "ascii").replace("big5hkscs", "cp950")
        if (text := sample.decode(encoding, "replace")) in readings:
            scores.setdefault(readings[text], guess["confidence"])
    best = max(scores.values(), default=0.0)
    rivals = [encoding for encoding, score in scores.items() if score >= _RIVAL * best]
    # A few accents or curly quotes give statistics little to go on, and Western files are by far the most common.
    # That does not hold for odd words, or for the letters that Turkish shares with Icelandic alone.
    is_odd = re.search(r"[a-z][À-ÖØ-ÞŠŽ]|[À-ÿ]{4}|[ðýþ]", sample.decode("cp1252", "replace"))
    return ["cp1252"] if "cp1252" in scores and scores["cp1252"] >= _WESTERN * best and not is_odd else rivals
