"""Commands as the user would type them: in a POSIX shell, or on Windows in PowerShell."""

import os
import re
import shlex
from collections.abc import Sequence

_PLAIN_IN_POWERSHELL = re.compile(r"[\w=:./\\-]+", re.ASCII)
# It takes typographic quotes for plain ones.
_QUOTES_IN_POWERSHELL = re.compile("['\u2018-\u201b]")


def shell_line(command: Sequence[str]) -> str:
    return powershell_line(command) if os.name == "nt" else shlex.join(command)


def powershell_line(command: Sequence[str]) -> str:
    def quoted(word: str) -> str:
        return "'" + _QUOTES_IN_POWERSHELL.sub(lambda quote: quote[0] * 2, word) + "'"

    return " ".join(word if _PLAIN_IN_POWERSHELL.fullmatch(word) else quoted(word) for word in command)
