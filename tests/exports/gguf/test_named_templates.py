"""Every named template in the real llama-server, with tools, calls and results."""

import json

import pytest
from transformers import AutoTokenizer

from anytune.data.chat.choice import set_template
from anytune.data.chat.named import FORMATS
from anytune.data.conversations import Turn
from anytune.data.encoder import Encoder
from anytune.data.shapes.interpreter import Interpreter
from tests import tiny
from tests.data.labelling import SOURCES, WEATHER, after_training
from tests.exports import gguf_cases, llama_cpp
from tests.tiers import grid

pytestmark = llama_cpp.needed

TOOLS = [
    WEATHER,
    {"type": "function", "function": WEATHER["function"] | {"name": "tide", "description": "<mar\u00e9e> & 'x'"}},
]


def call(name, port):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps({"port": port})}}


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Can we sail?"},
    {"role": "assistant", "content": "", "tool_calls": [call("weather", "Oslo")]},
    {"role": "tool", "content": "Calm", "tool_call_id": "weather"},
    {
        "role": "assistant",
        "content": "And north?",
        "tool_calls": [call("weather", "Troms\u00f8"), call("tide", "Bod\u00f8")],
    },
    {"role": "tool", "content": "Gale", "tool_call_id": "weather"},
    {"role": "tool", "content": "Low", "tool_call_id": "tide"},
    {"role": "assistant", "content": "No."},
    {"role": "user", "content": "Why?"},
]


@grid(name=FORMATS, slow=[0])
def test_the_server_takes_tools_and_writes_the_prompt_of_training(tmp_path, name):
    tokenizer = tiny.tokenizer(None, adds_bos=True)
    set_template(tokenizer, name, None)
    base = gguf_cases.save_model(tmp_path / "base", tokenizer, max_position_embeddings=2048)
    encoder = Encoder(AutoTokenizer.from_pretrained(base))
    one_letter = {"max_tokens": 1, "temperature": 0, "logit_bias": [[tokenizer.convert_tokens_to_ids("a"), 1000]]}
    with llama_cpp.serving(*llama_cpp.flags_of(gguf_cases.export(base, tmp_path / "out"))) as server:
        for messages in (MESSAGES[1:2], MESSAGES[:2], MESSAGES[:4], MESSAGES[:7], MESSAGES):
            chat = Interpreter(None, None).interpret({"messages": messages, "tools": TOOLS}).item
            prompt = server.prompt(messages, tools=TOOLS)
            assert server.token_ids(prompt, add_special=True) == encoder.prompt_ids(chat, set()), prompt
            reply = server.ask("/v1/chat/completions", messages=messages, tools=TOOLS, **one_letter)
            assert "choices" in reply, reply
            assert reply["choices"][0]["message"]["content"] == "a"


@pytest.mark.full
def test_the_server_asks_with_the_prompt_that_a_run_gave_its_template(tmp_path):
    tokenizer = tiny.tokenizer(SOURCES["glm4_7"])
    after_training(tokenizer, [Turn("assistant", "b")])
    base = gguf_cases.save_model(tmp_path / "base", tokenizer, max_position_embeddings=2048)
    with llama_cpp.serving(*llama_cpp.flags_of(gguf_cases.export(base, tmp_path / "out"))) as server:
        assert server.prompt(MESSAGES[:2]).endswith("Can we sail?<|assistant|></think>")
        assert server.prompt(MESSAGES[:4], tools=TOOLS).endswith("Calm</tool_response><|assistant|></think>")
