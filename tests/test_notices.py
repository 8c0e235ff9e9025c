"""Status lines and notes go through the logger "anytune"."""

import logging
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
