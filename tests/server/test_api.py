"""The server, through OpenAI's own client."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Literal

import httpx
import openai
import pydantic
import pytest

import anytune
from anytune.inference.engine import scheduler
from anytune.server import app, requests
from tests.data.labelling import WEATHER

ASK = [{"role": "user", "content": "the ship"}]
GREEDY = {"messages": ASK, "temperature": 0, "max_tokens": 8}
ENDLESS = {"model": "brief", "messages": ASK, "n": 8, "seed": 0}


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_model_answers_as_chat_does_from_one_copy_of_the_base(server, models):
    listed = server.client.models.list().data
    assert [(x.id, x.is_base) for x in listed] == [(models[0].name, True), ("brief", False), ("tools", False)]
    answers = set()
    for served in models:
        reply = server.client.chat.completions.create(model=served.name, **GREEDY)
        (row,) = anytune.predict(served.trained.name, data=[{"messages": ASK}], max_new_tokens=8, precision="fp32")
        assert reply.choices[0].message.content == row["prediction"]
        answers.add(row["prediction"])
        usage, ending = reply.usage, reply.choices[0].finish_reason
        assert usage.total_tokens - usage.prompt_tokens == usage.completion_tokens <= 8
        assert ending == ("length" if usage.completion_tokens == 8 else "stop")
    weights = {x.trained.network().model.model.layers[0].mlp.down_proj.weight.data_ptr() for x in models}
    assert len(answers) == 3 and len(weights) == 1


def test_a_stream_adds_up_to_the_whole_reply(server):
    keys = {"model": "brief", "messages": ASK, "n": 3, "seed": 5, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**keys, stop=["a", "th"])
    *chunks, last = server.client.chat.completions.create(
        **keys, stop=["a", "th"], stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage and len({x.message.content for x in whole.choices}) == 3
    for choice in whole.choices:
        parts = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert "".join(x.delta.content for x in parts) == choice.message.content and parts[0].delta.role == "assistant"
        assert [x.finish_reason for x in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [y.token for x in parts for y in x.logprobs.content] == [x.token for x in choice.logprobs.content]
        assert "a" not in choice.message.content and {len(x.top_logprobs) for x in choice.logprobs.content} == {2}


def test_text_completions_are_the_librarys(server, models):
    expected = anytune.generate(
        *anytune.load(models[0].trained.name, precision="fp32"), ["the", "gulls"], max_new_tokens=16
    )
    for prompt in (["the", "gulls"], [x.prompt_ids for x in expected]):
        reply = server.client.completions.create(model=models[0].name, prompt=prompt, temperature=0, logprobs=1)
        for choice, completion in zip(reply.choices, expected, strict=True):
            assert choice.text == completion.text
            # The token that ends a completion is not listed.
            logprobs = completion.logprobs[: -1 if completion.finished else None]
            assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
    chunks = server.client.completions.create(model=models[0].name, prompt="the", temperature=0, stream=True)
    assert "".join(x.choices[0].text for x in chunks) == expected[0].text


def test_tool_calls_and_reasoning_go_there_and_back(server, models, script):
    call = '<tool_call>\n{"name": "weather", "arguments": {"port": "Oslo"}}\n</tool_call>'
    script(models[2], f"<think>\nLook.\n</think>\n\nOne moment.\n{call}\n{call}")
    keys = {"model": "tools", "tools": [WEATHER]}
    whole = server.client.chat.completions.create(**keys, messages=ASK)
    with server.client.chat.completions.stream(**keys, messages=ASK) as stream:
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Look.",
            "One moment.",
            "tool_calls",
        )
        assert [json.loads(x.function.arguments) for x in message.tool_calls] == [{"port": "Oslo"}] * 2
        results = [{"role": "tool", "tool_call_id": x.id, "content": "Cold"} for x in message.tool_calls]
        later = server.client.chat.completions.create(**keys, messages=[*ASK, message, *results], max_tokens=1)
        assert later.usage.prompt_tokens > whole.usage.prompt_tokens


def test_a_schema(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["calm", "stormy"]
        sails: bool

    reply = server.client.chat.completions.parse(model="tools", messages=ASK, response_format=Verdict, n=4, seed=0)
    assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)
    history = [*ASK, reply.choices[0].message, *ASK]
    assert server.client.chat.completions.create(model="tools", messages=history, max_tokens=1).choices
    with server.client.chat.completions.stream(model="brief", messages=ASK, response_format=Verdict, seed=0) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Verdict)


def test_what_is_not_supported_or_not_valid_is_refused(server):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    for param, value in (
        *[
            ("frequency_penalty", 0.5),
            ("logit_bias", {"5": 1}),
            ("reasoning_effort", "low"),
            ("tool_choice", "required"),
        ],
        *[("n", 129), ("temperature", -1), ("max_tokens", 0), ("stop", [""]), ("top_logprobs", 2), ("seed", "x")],
        *[("messages", picture), ("messages", [{"role": "user", "content": "a " * 5000}]), ("messages", [{}])],
        *[
            ("tools", [WEATHER]),
            ("tools", [strict]),
            ("tools", [{"type": "web_search"}]),
            ("parallel_tool_calls", False),
        ],
        ("response_format", {"type": "json_schema", "json_schema": {"description": None, "schema": {"$ref": "#"}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "thing"}}}),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.chat.completions.create(model="brief", **GREEDY, extra_body={param: value})
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    for prompt in ("", [], [-1], [10**30], "\ud800"):
        body = json.dumps({"model": "brief", "prompt": prompt})
        assert httpx.post(f"{server.url}/v1/completions", content=body).json()["error"]["param"] == "prompt"
    with pytest.raises(openai.NotFoundError, match="no model"):
        server.client.chat.completions.create(model="other", **GREEDY)
    for content, status in ((b"{", 400), (b"[" * 100_000, 400), (b" " * (requests.MOST_TEXT_BYTES + 1), 413)):
        assert httpx.post(f"{server.url}/v1/chat/completions", content=content).status_code == status
    assert server.client.chat.completions.create(model="brief", **GREEDY, presence_penalty=0, logit_bias=None).choices


def test_other_origins_other_names_and_wrong_keys_are_refused(serving):
    with serving() as server:
        for headers, status in (
            ({"Origin": server.url}, 200),
            ({"Origin": "null"}, 403),
            ({"Host": "other.test"}, 403),
        ):
            reply = httpx.post(f"{server.url}/v1/chat/completions", json={"model": "brief", **GREEDY}, headers=headers)
            assert reply.status_code == status and "access-control-allow-origin" not in reply.headers
    with serving("secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secre").models.list()
        assert httpx.post(f"{server.url}/v1/completions").status_code == 401
        assert "brief" in httpx.get(server.url + server.client.models.retrieve("brief").report).text
        assert httpx.get(f"{server.url}/reports/brief").status_code == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(server, models, script, monkeypatch, stream):
    script(models[1], "the ship " * 2000)
    monkeypatch.setattr(app, "MOST_OPEN", 8)
    engine, body = models[1].engine, json.dumps(ENDLESS | {"stream": stream})
    leaving = HTTPConnection(server.url.removeprefix("http://"))
    leaving.request("POST", "/v1/chat/completions", body)
    wait_until(lambda: len(engine.running) == 8)
    rows = list(engine.running)
    with pytest.raises(openai.RateLimitError):
        server.client.chat.completions.create(model="brief", **GREEDY)
    leaving.close()
    wait_until(lambda: not engine.running)
    assert max(len(row.ids) for row in rows) < 4000
    assert server.client.chat.completions.create(model="brief", **GREEDY, n=8).choices


def test_a_failure_ends_its_requests_and_not_the_server(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "pick", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.client.chat.completions.create(model="brief", **GREEDY)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(server.client.chat.completions.create(model="brief", **GREEDY, stream=True))
    assert server.client.chat.completions.create(model="brief", **GREEDY).choices


def test_clients_at_once_get_what_each_gets_alone(server, models):
    def ask(seed):
        keys = {"model": models[seed % 3].name, "messages": ASK, "seed": seed, "max_tokens": 5 + seed}
        return server.client.chat.completions.create(**keys).choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


def test_bad_addresses_are_refused_before_any_model_loads(command, server):
    taken = server.url.rpartition(":")[2]
    for flags, cause in (
        (["--host", "0.0.0.0"], "--api-key"),
        (["--port", taken], "cannot listen"),
        (["--api-key", ""], "word"),
    ):
        outcome = command("serve", "no-such-model", *flags)
        assert outcome.code == 2 and cause in outcome.err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends Ctrl-C as a signal")
def test_the_command_prints_its_address_and_ends_at_ctrl_c(model_folder, request):
    # A shell's background job ignores Ctrl-C, and the server would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    command = [sys.executable, "-m", "anytune", "serve", model_folder(), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            client = openai.OpenAI(base_url=f"{process.stdout.readline().strip()}/v1", api_key="none")
            assert client.chat.completions.create(model=str(model_folder()), **GREEDY).choices
            next(client.chat.completions.create(model=model_folder().name, messages=ASK, n=64, stream=True))
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
        finally:
            process.kill()
