"""What `start.py` installs, on machines made of stand-ins for the drivers' programs."""

import subprocess
import sys

import pytest

import start
from anytune.hardware import installation

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")


def nvidia_smi(*capabilities):
    return {"nvidia-smi": f'[ "$1" = -L ] && echo GPU 0 || printf "%s\\n" {" ".join(capabilities)}'}


@pytest.fixture
def installs(monkeypatch, tmp_path):
    """Runs `start.install` on a system that has those programs. Returns the commands, without running them."""

    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)

    def run(system, programs, reaches_index=True):
        commands = []

        def call(command, **_):
            commands.append(" ".join(map(str, command[2:])))
            return int("--torch-backend" in command and not reaches_index)

        for name, script in {"python": "", **programs}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n", encoding="ascii")
            (tmp_path / name).chmod(0o755)
        load = start.without_torch
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path))
            patch.setattr(installation, "_PCI_DEVICES", tmp_path / "no bus")
            patch.setattr(start, "without_torch", lambda x: vars(installation) if "installation" in x else load(x))
            patch.setattr(start, "ENVIRONMENT", tmp_path)
            patch.setattr(start, "PYTHON", tmp_path / "python")
            patch.setattr(start, "sys", type("sys", (), vars(sys) | {"platform": system}))
            patch.setattr(subprocess, "call", call)
            start.install()
        return commands

    return run


@pytest.mark.parametrize(
    ("system", "programs", "backend", "extras"),
    [
        ("linux", {}, "cpu", "--editable ."),
        ("linux", {"nvidia-smi": "echo 'it could not talk to the driver'; exit 9"}, "cpu", "--editable ."),
        ("linux", nvidia_smi("9.0"), "auto", "--editable .[fla]"),
        ("linux", nvidia_smi("7.5"), "auto", "--editable .[fla]"),
        ("linux", nvidia_smi("7.0"), "cu126", "--editable .[fla]"),
        ("linux", nvidia_smi("12.0", "7.0"), "cu126", "--editable .[fla]"),
        ("linux", nvidia_smi("N/A"), "auto", "--editable .[fla]"),
        ("linux", {"rocm-smi": "echo GPU[0]"}, "auto", "--editable .[fla]"),
        ("linux", {"xpu-smi": "echo Arc"}, "xpu", "--editable .[fla]"),
        ("win32", nvidia_smi("8.9"), "auto", "triton-windows==3.7.* --editable .[fla]"),
        ("win32", {"xpu-smi": "echo Arc"}, "xpu", "--editable ."),
        ("darwin", {}, None, "--editable ."),
    ],
)
def test_each_machine_gets_its_build(installs, system, programs, backend, extras):
    *before, last = installs(system, programs)
    assert last.endswith(f"{start.TORCH} {extras}")
    assert before[-1].endswith(f"--torch-backend {backend} {start.TORCH}") if backend else not before
    assert installs(system, programs) == []


def test_a_login_node_can_name_the_build(installs, monkeypatch):
    monkeypatch.setenv("UV_TORCH_BACKEND", "cu130")
    assert "--torch-backend cu130" in installs("linux", {})[-2]


def test_an_index_that_cannot_be_reached_leaves_pips_default_and_says_so(installs, capsys):
    assert start.TORCH in installs("linux", nvidia_smi("7.0"), reaches_index=False)[-1]
    assert "'cu126' build could not be fetched, so pip's default build" in capsys.readouterr().err


def test_the_reinstall_command_names_the_build_for_the_card(installs, monkeypatch, tmp_path):
    installs("linux", nvidia_smi("7.0"))
    monkeypatch.setenv("PATH", str(tmp_path))
    command = installation.reinstall_command("NVIDIA", "2.13.0")
    assert command.endswith("-m uv pip install --reinstall-package torch --torch-backend cu126 torch==2.13.0")
