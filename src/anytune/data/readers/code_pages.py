"""Tells UTF-8, damaged or not, from a code page, and code pages from each other."""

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
# Statistics need more letters than most Western files have outside ASCII. But text in another code page, read as
# Windows-1252, hardly ever keeps to the letters of one Western language.
_WESTERN_ALPHABETS = ("àâçéèêëîïôùûüœ", "äöüßé", "áéíñóúü¿¡ºª", "àáâãçéêíóôõúºª", "àèéìòù", "æøåé", "åäöé", "éïñçü")
_SIGNS = "\u2018\u2019\u201c\u201d\u201e\u2013\u2014\u00a0\u00d7\u00b4…•€£°©®™«»§±½¼²·\u00b5"
_SAMPLE_BYTES = 200_000
_ASCII = bytes(range(128))


def utf8_or_code_page(file: DataFile, remark: Callable[[str], None]) -> str:
    sample = _sample_unless_utf8(file)
    if sample is None:
        return "utf-8"
    if _is_western(sample):
        candidates = ["cp1252"]
    elif len(sample.translate(None, _ASCII)) == 1:
        # One stray byte is damage.
        return "utf-8"
    else:
        candidates = _likeliest(sample)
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
    sample, seen, rest = bytearray(), _ASCII, b""
    good_characters = bad_bytes = good_phrases = bad_phrases = 0
    for block in _then_a_line_feed(file):
        if block.isascii() and rest.isascii():
            rest = b""
            continue
        # These bytes are never half of a character.
        *phrases, rest = re.split(rb'[\r\n\t",;]', rest + block)
        if len(rest) > _SAMPLE_BYTES:
            phrases, rest = [*phrases, rest], b""
        for phrase in phrases:
            if phrase.isascii():
                continue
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
        if good_characters > 1000 + 10 * bad_bytes:
            return None
    # Code pages spell valid UTF-8 only by accident. Where two encodings were joined, guessing would garble one.
    return None if good_characters >= bad_bytes or 10 * good_phrases >= bad_phrases else bytes(sample)


def _then_a_line_feed(file: DataFile) -> Iterator[bytes]:
    yield from file.blocks()
    yield b"\n"


def _is_western(sample: bytes) -> bool:
    text = sample.decode("cp1252", "replace")
    if re.search(r"[a-z][À-ÖØ-Þ]|[À-ÿ]{4}", text):
        return False
    letters = re.sub(f"[\0-\x7f{_SIGNS}]", "", text).lower()
    return any(sum(map(letters.count, alphabet)) >= 0.97 * len(letters) for alphabet in _WESTERN_ALPHABETS)


def _likeliest(sample: bytes) -> list[str]:
    """Code pages that fit about equally well, and that give different texts."""
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=list(_NAMES), preemptive_behaviour=False, enable_fallback=False)
    scores = {match.encoding: match.coherence - 5 * match.chaos for match in matches if match.encoding in _NAMES}
    best = max(scores.values(), default=0.0)
    return [encoding for encoding, score in scores.items() if score > best - 0.02]
