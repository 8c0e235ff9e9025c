"""Status lines and notes reach stderr, unless a program configures the logger "anytune"."""

import io
import logging
import subprocess
import sys

import pytest

from anytune.notices import collecting_notes, notify, notify_once, say


def test_messages_reach_stderr_as_text(capsys):
    say("100% of %s\x1b[2J")
    notify("a\u202eb")
    notify_once("once")
    notify_once("once")
    assert capsys.readouterr() == ("", "100% of %s\\x1b[2J\nNote: a\\u202eb\nNote: once\n")


@pytest.mark.parametrize("level", [logging.DEBUG, logging.ERROR])
def test_the_root_logger_neither_repeats_nor_hides_a_message(level, capsys, caplog, monkeypatch):
    caplog.set_level(level)
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    say("working")
    notify("mind this")
    assert capsys.readouterr().err == "working\nNote: mind this\n"


def test_a_program_that_quiets_its_libraries_loses_no_message():
    program = """
import sys, anytune
assert not {"logging", "json", "anytune.notices"} & {*sys.modules}, "importing anytune should stay light"
import logging.config
from anytune.notices import notify, say
say("first")
logging.config.dictConfig({"version": 1, "root": {"level": "CRITICAL"}})
notify("second")
logging.disable()
notify("third")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stderr == "first\nNote: second\nNote: third\n"


def test_the_loggers_own_handler_and_filter_apply_but_hide_no_note_from_a_collector(capsys, caplog, monkeypatch):
    logger = logging.getLogger("anytune")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(log := io.StringIO())])
    monkeypatch.setattr(logger, "filters", [lambda record: "dull" not in record.getMessage()])
    with collecting_notes() as notes:
        say("100% done")
        notify("dull")
        notify("mind this")
        caplog.set_level(logging.ERROR, "anytune")
        notify("hidden")
    assert notes == ["dull", "mind this", "hidden"]
    assert (log.getvalue(), capsys.readouterr().err) == ("100% done\nmind this\n", "")


def test_a_program_can_keep_only_the_notes(capsys, caplog):
    caplog.set_level(logging.WARNING, "anytune")
    say("working")
    notify("mind this")
    assert capsys.readouterr().err == "Note: mind this\n"


def test_notes_are_collected_with_or_without_printing(capsys):
    with collecting_notes() as every:
        notify("loud")
        with collecting_notes(quiet=True) as hushed:
            say("working")
            notify("hushed")
        say("done")
    notify("later")
    assert (every, hushed) == (["loud", "hushed"], ["hushed"])
    assert capsys.readouterr().err == "Note: loud\ndone\nNote: later\n"


def test_without_stderr_a_note_does_not_go_to_stdout(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", None)
    notify("hush")
    assert capsys.readouterr().out == ""
