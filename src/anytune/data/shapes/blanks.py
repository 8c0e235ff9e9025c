"""Answers that say nothing: blank ones, and the errors that a spreadsheet shows where a formula failed."""

from collections.abc import Iterable
from typing import Any

from anytune.data.conversations import Content, Conversation
from anytune.data.shapes.names import word_set
from anytune.data.shapes.values import is_blank

# Excel's, Sheets' and LibreOffice's, and the commonest as Excel saves them in other languages.
_ERRORS = word_set(
    "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #FIELD! #BLOCKED! #BUSY! #CONNECT! "
    "#UNKNOWN! #GETTING_DATA Err:502 Err:504 Err:508 Err:522 #NV #WERT! #BEZUG! #ZAHL! #VALEUR! #NOM? #NOMBRE! #N/D "
    "#N/B #¡VALOR! #¡REF! #¡DIV/0! #¿NOMBRE? #VALOR! #VALORE! #RIF! #NOME? #WAARDE! #VERW! #NAAM? "
    "#Н/Д #ЗНАЧ! #ССЫЛКА! #ИМЯ? #ДЕЛ/0!"  # noqa: RUF001
)
_LONGEST_ERROR = 40
_TO_KEEP = "--blank-answers train would keep it"


def why_blank(item: Content, cells: Iterable[Any]) -> str:
    """Why a row that was read from these cells is dropped; "" if it is not."""
    turns = item.turns if isinstance(item, Conversation) else ()
    # An answer that the next one continues may be reasoning alone.
    roles_after = [*(turn.role for turn in turns[1:]), None]
    answers = [turn for turn, after in zip(turns, roles_after, strict=False) if turn.is_answer and after != "assistant"]
    for text in (*cells, *(turn.content for turn in answers)):
        if isinstance(text, str) and len(text) <= _LONGEST_ERROR and text.strip() in _ERRORS:
            return f"it has the spreadsheet error {text.strip()}; {_TO_KEEP}"
    is_silent = any(is_blank(turn.content) and not turn.calls for turn in answers)
    if is_silent:
        return f"an answer is blank; {_TO_KEEP}"
    questions = [turn for turn in turns if turn.role == "user"]
    is_unasked = len(questions) == 1 and questions[0].use == "context" and is_blank(questions[0].content)
    return f"its prompt is blank; {_TO_KEEP}" if is_unasked else ""
