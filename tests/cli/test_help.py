"""`--help` in a terminal of 80 columns."""

import re

import pytest
import typer

from anytune.cli.commands import app

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def help_of(output_of, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def help_of(*command):
        text = output_of(*command, "--help")
        assert max(map(len, text.splitlines())) <= 80 and "\N{HORIZONTAL ELLIPSIS}" not in text
        return text

    return help_of


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_and_every_word_of_its_help_is_whole(help_of, name):
    words = help_of(name).split()
    for parameter in COMMANDS[name].params:
        assert parameter.help and parameter.help in " ".join(words)
        if parameter.param_type_name == "option":
            assert {*parameter.opts, *parameter.secondary_opts} <= set(words)


def test_examples_stay_on_one_line(help_of):
    text = help_of("train")
    for example in ("prompt=text,response=category", "'prompt={subject}: {body}'", "all-linear,experts"):
        assert example in text
    assert len(re.findall("activation checkpointing", " ".join(text.split()), re.IGNORECASE)) == 1


def test_the_list_of_commands_has_each_description_in_full(help_of):
    text = " ".join(help_of().split())
    assert all(f"{name} {command.help}" in text for name, command in COMMANDS.items())
