"""Runs `anytune train --resume` again and again, each time in a copy of this process, and kills it on the way.

Copies start in no time, since the imports are done. It prints where each was killed.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from anytune.cli import main

CHANGES = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate")


def train_here(flags, out):
    sys.argv, sys.stdout = ["anytune", "train", *flags, "--out", str(out)], sys.stderr
    try:
        main()
    except SystemExit as stop:
        return stop.code


def train_and_exit(flags, out):
    sys.exit(train_here(flags, out))


def train(flags, out, fatal_change=None):
    """SIGKILL comes just before that change to the run folder, counted from 0. Returns the exit status."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = itertools.count()

    def watch(event, args):
        is_read = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
        if event in CHANGES and not is_read and str(args[0]).startswith(str(out)) and next(changes) == fatal_change:
            print(json.dumps([event, os.path.relpath(args[0], out)]), file=sys.__stdout__, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    try:
        os._exit(train_here(flags, out))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    folder, flags = Path(sys.argv[1]), sys.argv[2:]
    assert train_here(flags, folder / "whole") == 0
    for change in itertools.count():
        if train(flags, folder / f"killed-{change}", change) == 0:
            break
        if change % 3 == 0:
            # Once more while it tidies up.
            assert train([*flags, "--resume"], folder / f"killed-{change}", change % 7) in (0, -signal.SIGKILL)
        assert train([*flags, "--resume"], folder / f"killed-{change}") == 0
