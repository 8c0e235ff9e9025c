"""The `anytune` command. Results go to stdout; progress and notices go to stderr."""

import atexit
import gc
import sys

from anytune.cli.streams import guarded_streams
from anytune.errors import AnytuneError, InputError
from anytune.hardware.collector import collector_paused
from anytune.notices import say

# The results of these commands are files, and what they print only sums those up.
_WRITE_FILES = {"train", "demo", "export", "report"}


def main() -> None:
    with guarded_streams(prints_result=_WRITE_FILES.isdisjoint(sys.argv[1:2])):
        with collector_paused():
            from anytune.cli.commands import app
        # Python's last collection would otherwise walk every object of every imported package, just to exit.
        atexit.register(gc.freeze)
        try:
            app(prog_name="anytune")
        except AnytuneError as error:
            say(f"Error: {error}")
            sys.exit(2 if isinstance(error, InputError) else 1)
