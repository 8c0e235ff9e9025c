"""Commands as the user would type them."""

import os
import shlex
import subprocess
from collections.abc import Sequence


def shell_line(command: Sequence[str]) -> str:
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
