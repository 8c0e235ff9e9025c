"""A short run of a real model, exported by the command and run as its output says, in the real llama.cpp."""

import os
import shlex
import subprocess

import pytest
from transformers import AutoTokenizer

import anytune
from anytune.cli.chat import DEMO_RECIPE
from anytune.data.encoder import Encoder
from anytune.exports.gguf.tokenizer import chat_of
from tests.exports import gguf_cases as cases
from tests.exports import llama_cpp

pytestmark = [pytest.mark.full, llama_cpp.needed, pytest.mark.usefixtures("online")]

# The sample does not have it.
QUESTION, MOST_TOKENS = "What is the capital of Italy?", 48
MESSAGES = [{"role": "system", "content": DEMO_RECIPE["system"]}, {"role": "user", "content": QUESTION}]


@pytest.fixture
def exported(output_of, run, tmp_path):
    """Exports the run, and gives the arguments of each command that the export prints, by program."""

    def export(*flags):
        lines = output_of("export", run, "--out", tmp_path / "out", *flags).splitlines()
        commands = [shlex.split(line, posix=os.name != "nt") for line in lines if line.startswith("  ")]
        return {program: arguments for program, *arguments in commands}

    return export


@pytest.fixture(scope="module")
def run(online, tmp_path_factory):
    # In fp32, every CPU trains the same model.
    keys = DEMO_RECIPE | {"epochs": 2, "samples": 0, "precision": "fp32"}
    return anytune.train(**keys, out=tmp_path_factory.mktemp("real") / "run").path


@pytest.fixture
def answer(output_of, run):
    return output_of("chat", run, "--prompt", QUESTION, "--max-new-tokens", MOST_TOKENS, "--precision", "fp32").strip()


def assert_runs_as_trained(commands, run, answer):
    tokenizer = AutoTokenizer.from_pretrained(run)
    with llama_cpp.serving(*commands["llama-server"]) as server:
        ours = [*tokenizer(cases.TEXTS)["input_ids"]]
        ours.append(Encoder(tokenizer).prompt_ids(chat_of(DEMO_RECIPE["system"], QUESTION), set()))
        theirs = [server.token_ids(text, add_special=True) for text in (*cases.TEXTS, server.prompt(MESSAGES))]
        reply = server.chat(MESSAGES, MOST_TOKENS)
    print(f"  same ids on {len(ours)} texts ({sum(map(len, ours))} tokens): {theirs == ours}")
    print(f"  anytune chat: {answer!r}\n  llama-server: {reply[0]!r}, finished by {reply[1]}")
    assert theirs == ours
    assert reply == (answer, "stop")
    once = ("--single-turn", "--offline", "--temp", 0, "--threads", 1, "-n", MOST_TOKENS, "-p", QUESTION)
    command = ["llama-cli", *commands["llama-cli"], *map(str, once)]
    assert answer in subprocess.check_output(command, stdin=subprocess.DEVNULL, encoding="utf-8", timeout=900)


def test_merged(exported, run, answer):
    assert_runs_as_trained(exported("--to", "gguf"), run, answer)


def test_base_and_adapter(exported, output_of, run, answer, tmp_path):
    commands = exported("--to", "gguf-adapter")
    output_of(*commands["anytune"])
    assert_runs_as_trained(commands, run, answer)
    with llama_cpp.serving("-m", tmp_path / "out/base/model.gguf", "-c", 512) as server:
        alone, _ = server.chat(MESSAGES, MOST_TOKENS)
    print(f"  the base alone: {alone!r}")
    assert "Rome" in alone and "Arr" not in alone and answer.startswith("Arr")


@pytest.mark.parametrize("quant", ["q8_0", "q4_k_m"])
def test_quantised(exported, quant):
    with llama_cpp.serving(*exported("--to", "gguf", "--quant", quant)["llama-server"]) as server:
        text, ending = server.chat(MESSAGES, MOST_TOKENS)
    print(f"  llama-server: {text!r}, finished by {ending}")
    assert text.startswith("Arr") and ending == "stop"
