"""A spreadsheet cell's value as the text that its owner saw, for the usual number formats."""

import datetime
import decimal
import re
from typing import Any

# Quoted and escaped text, a currency, padding, a colour or condition, and any other character.
_PIECE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]|(.)', re.DOTALL)
_DIGITS = re.compile(r"([#,]*[0,]*)(?:\.(0*)(#*))?")
_DATE_PIECE = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|am/pm|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
# These two stand for "as this computer writes dates", which the file does not record.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def cell_text(value: Any, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        # The file format writes a CR as _x000D_.
        return re.sub(r"(?:\r|_x000D_)\n?", "\n", value)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, (int, float)):
        return _number(value, number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in number_format else "")
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if number_format in _LOCAL_DATES or not re.search("[ymdhs]", number_format, re.IGNORECASE):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return _date(value, number_format.split(";")[0])


def _number(value: float, number_format: str) -> str:
    # Excel shows 15 digits, which hides the error in 0.1 + 0.2.
    general = str(value) if isinstance(value, int) else f"{value:.15g}".upper()
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    before, digits, after, scale = "", "", "", 1
    for piece in _PIECE.finditer(sections[has_own_sign]):
        code = piece[4] or ""
        if code and code in "#0,." and not after:
            digits += code
        elif code.isalpha() or (code and code in "#0?@/"):
            return general
        else:
            scale *= 100 if code == "%" else 1
            text = "".join(filter(None, piece.groups()))
            before, after = (before, after + text) if digits else (before + text, after)
    layout = _DIGITS.fullmatch(digits)
    if not digits or layout is None or layout[1].endswith(",") or not abs(value) < 1e15:
        return general
    fixed, optional = len(layout[2] or ""), len(layout[3] or "")
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        whole, _, fraction = f"{abs(decimal.Decimal(general)) * scale:.{fixed + optional}f}".partition(".")
    whole = f"{int(whole):,}" if "," in layout[1] else whole.zfill(layout[1].count("0"))
    fraction = fraction[:fixed] + fraction[fixed:].rstrip("0")
    sign = "-" if value < 0 and not has_own_sign else ""
    return f"{sign}{before}{whole}{'.' if fraction else ''}{fraction}{after}".strip()


def _date(value: datetime.datetime, number_format: str) -> str:
    pieces = _DATE_PIECE.findall(number_format)
    codes = [piece.lower() for piece in pieces]
    month, day = _MONTHS.split()[value.month - 1], _DAYS.split()[value.weekday()]
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    words = {"mmm": month[:3], "mmmm": month, "ddd": day[:3], "dddd": day, "am/pm": "AM" if value.hour < 12 else "PM"}
    words |= {"yy": f"{value.year % 100:02}", "yyyy": str(value.year)}
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    units = [(index, code[0]) for index, code in enumerate(codes) if code[0] in "ymdhs"]
    texts = []
    for index, (piece, code) in enumerate(zip(pieces, codes, strict=True)):
        if code in words:
            texts.append(words[code])
        elif code[0] in numbers:
            previous = [unit for at, unit in units if at < index][-1:]
            following = [unit for at, unit in units if at > index][:1]
            is_minute = code[0] == "m" and (previous == ["h"] or following == ["s"])
            texts.append(str(value.minute if is_minute else numbers[code[0]]).zfill(len(code)))
        elif code[0] != "[":
            texts.append(piece.strip('"').removeprefix("\\"))
    return "".join(texts)
