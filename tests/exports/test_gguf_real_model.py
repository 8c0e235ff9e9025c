"""A short run of a real model, exported by the command and run as its output says, in the real llama.cpp."""

import os
import shlex
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from anytune.cli.demo import _RECIPE
from anytune.data.encoder import Encoder
from anytune.exports.gguf.prompts import chat_of
from tests.exports import gguf_cases as cases
from tests.exports import llama_cpp
from tests.users_environment import USERS_VARIABLES

pytestmark = [pytest.mark.slow, llama_cpp.needed]

# The sample does not have it.
QUESTION, MOST_TOKENS = "What is the capital of Italy?", 48
MESSAGES = [{"role": "system", "content": _RECIPE["system"]}, {"role": "user", "content": QUESTION}]


def output_of(*command):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "encoding": "utf-8", "timeout": 900}
    return subprocess.run(list(map(str, command)), env=USERS_VARIABLES, check=True, **options).stdout


def anytune(*arguments):
    return output_of(sys.executable, "-m", "anytune", *arguments)


def exported(run, out, *flags):
    """The arguments of each command that it prints, by program."""
    lines = anytune("export", run, "--out", out, *flags).splitlines()
    print(f"\nexport {' '.join(map(str, flags))}: {lines[1]}")
    commands = [shlex.split(line, posix=os.name != "nt") for line in lines if line.startswith("  ")]
    return {program: arguments for program, *arguments in commands}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real") / "run"
    keys = ("--model", _RECIPE["model"], "--data", _RECIPE["data"], "--system", _RECIPE["system"])
    # In fp32, every CPU trains the same model.
    training = ("--batch-size", 4, "--epochs", 2, "--lr", 1e-3, "--samples", 0, "--precision", "fp32")
    anytune("train", *keys, *training, "--out", folder)
    return folder


@pytest.fixture(scope="module")
def answer(run):
    return anytune("chat", run, "--prompt", QUESTION, "--max-new-tokens", MOST_TOKENS, "--precision", "fp32").strip()


def assert_runs_as_trained(commands, run, answer):
    tokenizer = AutoTokenizer.from_pretrained(run)
    with llama_cpp.serving(*commands["llama-server"]) as server:
        ours = [*tokenizer(cases.TEXTS)["input_ids"]]
        ours.append(Encoder(tokenizer).prompt_ids(chat_of(_RECIPE["system"], QUESTION), set()))
        theirs = [server.token_ids(text, add_special=True) for text in (*cases.TEXTS, server.prompt(MESSAGES))]
        reply = server.chat(MESSAGES, MOST_TOKENS)
    print(f"  same ids on {len(ours)} texts ({sum(map(len, ours))} tokens): {theirs == ours}")
    print(f"  anytune chat: {answer!r}\n  llama-server: {reply[0]!r}, finished by {reply[1]}")
    assert theirs == ours
    assert reply == (answer, "stop")
    once = ("--single-turn", "--offline", "--temp", 0, "--threads", 1, "-n", MOST_TOKENS, "-p", QUESTION)
    assert answer in output_of("llama-cli", *commands["llama-cli"], *once)


def test_merged(run, answer, tmp_path):
    assert_runs_as_trained(exported(run, tmp_path / "out", "--to", "gguf"), run, answer)


def test_base_and_adapter(run, answer, tmp_path):
    commands = exported(run, tmp_path / "out", "--to", "gguf-adapter")
    anytune(*commands["anytune"])
    assert_runs_as_trained(commands, run, answer)
    with llama_cpp.serving("-m", tmp_path / "out/base/model.gguf", "-c", 512) as server:
        alone, _ = server.chat(MESSAGES, MOST_TOKENS)
    print(f"  the base alone: {alone!r}")
    assert "Rome" in alone and "Arr" not in alone and answer.startswith("Arr")


@pytest.mark.parametrize("quant", ["q8_0", "q4_k_m"])
def test_quantised(run, tmp_path, quant):
    with llama_cpp.serving(
        *exported(run, tmp_path / "out", "--to", "gguf", "--quant", quant)["llama-server"]
    ) as server:
        text, ending = server.chat(MESSAGES, MOST_TOKENS)
    print(f"  llama-server: {text!r}, finished by {ending}")
    assert text.startswith("Arr") and ending == "stop"
