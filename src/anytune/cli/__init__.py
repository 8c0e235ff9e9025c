"""The `anytune` command. Results go to stdout; progress and notices go to stderr."""

import atexit
import gc
import io
import sys

from anytune.errors import AnytuneError, InputError
from anytune.hardware.collector import collector_paused
from anytune.notices import say


def main() -> None:
    with collector_paused():
        from anytune.cli.commands import app
    # Python's last collection would otherwise walk every object of every imported package, just to exit.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console or pipe with a narrow code page must not crash on a model's answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="anytune")
    except AnytuneError as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
