"""The built-in rewards, and the user's functions: what they get, and every way in which they fail."""

import asyncio
import functools
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from anytune.data.conversations import Turn
from anytune.data.examples import Example
from anytune.errors import InputError, UserCodeError
from anytune.inference.rollouts.checks import READERS
from anytune.inference.rollouts.player import Rollout
from anytune.inference.rollouts.rewards import Rewards
from anytune.inference.sampling import GREEDY
from anytune.recipe.files import make_recipe

has_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="the system has no interval timers")


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "low tide", [" low tide\n"], ["Low tide", "low tide.", ""]),
        (
            "number",
            "48 + 24 = <<48+24=72>>72\n#### 72",
            [
                "72",
                "It is $72.00.",
                "9 * 8 = 72.",
                "**72km**",
                "答案是72。",
                r"\boxed{72} in 2 days",
                "<answer>72</answer> 5",
                r"<answer>\boxed{72}</answer>",
                r"<answer> It is $\boxed{72}$ in 2 days. </answer>",
                "72 m/s",
                "#### 2. Sum\nIt is 72",
            ],
            [
                "-72",
                "3-72",
                r"\boxed{2\sqrt{72}}",
                "x^2 + 72",
                "(1,72)",
                "72x",
                "720",
                "72 in 2 days",
                "7.2",
                "seventy-two",
                "72/0",
                "9" * 5000,
            ],
        ),
        ("number", "1234.5", ["1,234.50", "1{,}234.5", "1.2345e3", "2469/2"], ["1.234,5", "234.5", "1, 234.5"]),
        ("number", r"\boxed{-\frac{1}{2}}", ["-0.5", "\N{MINUS SIGN}.5", "\N{EN DASH}.5", "x = -1/2"], ["0.5", "-1"]),
        (
            "json",
            '{"a": 1, "b": [true]}',
            ['{"b":[true],"a":1.0}', '```json\n{"a": 1, "b": [true]}\n```'],
            ['{"a": 1, "b": [1]}', '{"a": "1", "b": [true]}', 'Here: {"a": 1, "b": [true]}', "[" * 100_000],
        ),
        ("json", "null", ["null"], ["", "None"]),
    ],
)
def test_a_built_in_reward_compares_values(reward, answer, right, wrong):
    read = READERS[reward]
    assert read(answer) is not None and [text for text in (*right, *wrong) if read(text) == read(answer)] == right


FORMULAS = r"3\sqrt{2}|(1,2)|x^2+1|x^2 + 1|2\pi|12 \pi|3:45|1, 2|2\frac{1}{2}|3 + i|x + 1|x * 2|\sqrt 2|- 5"


@pytest.mark.parametrize("answer", FORMULAS.split("|"))
def test_a_formula_is_no_number(answer):
    assert READERS["number"](answer) is READERS["number"](rf"It is \boxed{{{answer}}}.") is None


def group(number=1, prompt="the ship", texts=("north", "dawn"), answer=None, **columns):
    task = {"prompt": prompt, "answer": answer, "columns": {"prompt": prompt, **columns}}
    example = Example(f"row {number}", [1], [-100], extras={"task": task})
    return [Rollout(example, GREEDY, [7, len(x)], [0.0, 0.0], [Turn("assistant", x)], x) for x in texts]


def score(reward, groups=None, columns=(), **keys):
    rewards = Rewards(make_recipe(None, {"reward": reward, **keys}), columns)
    scored = rewards.score(groups or [group(1), group(2)], 4, 9)
    return [rewards.total(values) for values in scored.values.values()], scored


def test_a_function_gets_what_trl_gives_it():
    calls, asked = [], [{"role": "user", "content": "the ship"}]

    def spy(**keywords):
        calls.append(keywords | {"level": [dict(x) if x else x for x in keywords["level"]]})
        keywords["level"][0] and keywords["level"][0].clear()
        keywords["log_metric"]("calls", len(calls))
        keywords["log_extra"]("parsed", ["a", "b"])
        return torch.tensor([1.0, 2.0])

    groups = [group(1, level={"deep": 1}), group(2, asked, answer="72")]
    totals, scored = score(spy, groups, columns={"prompt", "level"})
    plain, chat = ({key: x for key, x in call.items() if isinstance(x, list)} for call in calls)
    ids = {"completion_ids": [[7, 5], [7, 4]]}
    own = {"prompts": ["the ship"] * 2, "completions": ["north", "dawn"], "level": [{"deep": 1}] * 2}
    assert plain == own | ids | {"answer": [None] * 2}
    messages = [[{"role": "assistant", "content": text}] for text in ("north", "dawn")]
    assert chat == {"prompts": [asked] * 2, "completions": messages, "level": [None] * 2, "answer": ["72"] * 2} | ids
    assert (calls[0]["trainer_state"].global_step, calls[0]["trainer_state"].max_steps) == (4, 9)
    assert totals == [1, 2, 1, 2] and scored.metrics == {"calls": [1, 2]}
    assert scored.extras[groups[1][1]] == {"parsed": "b"} and groups[0][0].task["columns"]["level"] == {"deep": 1}


def test_trls_own_reward_functions_work_unchanged():
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    groups = [group(prompt=[{"role": "user", "content": "Hi"}], texts=["<think>\nHm.\n</think>\nYes", "Yes"])]
    assert score([think_format_reward, get_soft_overlong_punishment(3, 2)], groups)[0] == [0.5, -0.5]


def test_rewards_add_up_with_their_weights_where_they_apply():
    class Judge:
        async def __call__(self, completions, **_):
            return [np.float32(len(text)) for text in completions]

    def fixed(values, completions):
        return values

    functions = [Judge(), functools.partial(fixed, (True, None)), lambda **_: np.array([1, 0]), lambda **_: [0, 0]]
    groups = [group(texts=["It is 72", "dawn"], answer="72"), group()]
    totals, scored = score([*functions, "number"], groups, reward_weights="1,10,100,1,1000")
    assert totals == [1118, 4, 115, 4]
    assert set(scored.values[groups[0][0]]) == {"Judge", "fixed", "<lambda>_3", "<lambda>_4", "number"}
    assert score(functools.partial(fixed, [None, 2]))[0] == [None, 2] * 2


def test_async_functions_run_at_once_on_one_loop_even_inside_another():
    barrier, loops = asyncio.Barrier(2), set()

    async def meets(completions, **_):
        loops.add(asyncio.get_running_loop())
        await barrier.wait()
        return [1, 2]

    async def notebook():
        return score(meets, call_timeout=20)[0]

    assert asyncio.run(notebook()) == score(meets, call_timeout=20)[0] == [1, 2, 1, 2] and len(loops) == 1


@has_timers
def test_a_function_may_set_an_alarm_of_its_own():
    def guarded(completions, **_):
        before = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(30)
        except ZeroDivisionError:
            return [0, 1]
        finally:
            signal.signal(signal.SIGALRM, before)

    assert score(guarded)[0] == [0, 1, 0, 1] and signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def stubborn():
    try:
        time.sleep(30)
    except BaseException:
        return [0, 0]


async def later(error=None):
    await asyncio.sleep(0 if error else 30)
    raise error


FAILURES = {
    "raises": (lambda: {}["total"], r"raised KeyError: 'total' \(.*test_rewards.py, line \d+\)"),
    "exits": (lambda: sys.exit(3), "raised SystemExit: 3"),
    "raises later": (lambda: later(TimeoutError("no judge")), "raised TimeoutError: no judge"),
    "NaN": (lambda: [1, float("nan")], "returned nan. Return a finite number"),
    "infinite": (lambda: np.array([1, np.inf]), "returned inf"),
    "text": (lambda: ["1", "0"], "returned '1'"),
    "nested": (lambda: [[1], [0]], r"returned \[1\]"),
    "too few": (lambda: [1], "returned 1 value for 2 completions"),
    "one number": (lambda: 0.5, "returned 0.5 for 2 completions"),
    "nothing": (lambda: None, "returned None for 2 completions"),
    "waits": (lambda: threading.Event().wait(30), "did not return within 0.3 s"),
    "waits later": (later, "did not return within 0.3 s"),
    "swallows the interruption": (stubborn, "did not return within 0.3 s"),
}


def failing(work):
    def check(completions, prompts, **_):
        return work() if prompts[0] == "bad" else [0, 1]

    return check, [group(1), group(2, "bad"), group(3)]


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_names_the_function_and_the_row(failure):
    work, message = FAILURES[failure]
    with pytest.raises(UserCodeError, match=f"^Reward 'check', on row 2, {message}"):
        score(*failing(work), call_timeout=0.3 if "within" in message else 30)


@has_timers
def test_a_function_that_holds_the_gil_is_stopped_too():
    with pytest.raises(UserCodeError, match="did not return"):
        score(*failing(lambda: re.match(r"(a+)+b", "a" * 34)), call_timeout=0.3)


def test_outside_the_main_thread_a_function_still_runs_and_is_given_up():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, lambda **_: [3, 4]).result()[0] == [3, 4, 3, 4]
        for work, message in (FAILURES["raises"], FAILURES["waits"]):
            with pytest.raises(UserCodeError, match=message):
                pool.submit(score, *failing(work), call_timeout=0.3).result()


def test_rows_that_no_reward_could_score_are_refused(capsys):
    prompts = [group(number, answer=answer)[0].prompt for number, answer in enumerate(["72", "many", None], 1)]

    def check(reward, **keys):
        Rewards(make_recipe(None, {"reward": reward, **keys}), ()).check_answers(prompts)

    with pytest.raises(InputError, match="no answer that reward 'number' can read in 2 rows, such as row 2"):
        check("number")
    with pytest.raises(InputError, match="No row has an answer that reward 'json' can read"):
        Rewards(make_recipe(None, {"reward": ["json", len]}), ()).check_answers(prompts[1:])
    with pytest.raises(InputError, match="row 1: its answer is a list"):
        Rewards(make_recipe(None, {"reward": "exact"}), ()).check_answers([group(answer='["Paris"]')[0].prompt])
    check(["number", len])
    check("number", skip_bad_rows=True)
    assert capsys.readouterr().err.count("those get no reward") == 1
