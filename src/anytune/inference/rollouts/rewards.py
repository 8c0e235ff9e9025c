"""Scores rollouts with the built-in rewards and with the user's functions, which have TRL's signature."""

import copy
import functools
import inspect
import itertools
import math
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from anytune.data.conversations import Turn
from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.data.shapes.tasks import message_of
from anytune.errors import InputError, UserCodeError
from anytune.inference.rollouts.calling import results_of
from anytune.inference.rollouts.checks import READERS, lists_texts
from anytune.inference.rollouts.player import Rollout
from anytune.inference.sampling import GREEDY
from anytune.notices import count, notify
from anytune.recipe.functions import Function, load_functions, name_of
from anytune.recipe.schema import Recipe

# The completions of one prompt.
Group = Sequence[Rollout]
# Larger rewards would overflow their deviation, or their advantages in fp32.
_LARGEST = 1e30


@dataclass
class Scored:
    """What the rewards make of some groups."""

    # For each rollout, by the reward's name: its value, or None where it does not apply.
    values: dict[Rollout, dict[str, float | None]] = field(default_factory=lambda: defaultdict(dict))
    # What the functions gave to TRL's `log_metric` and `log_extra`.
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[Rollout, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))


class Rewards:
    def __init__(self, recipe: Recipe, columns: Collection[str], noun: str = "reward") -> None:
        """`columns` are those of all rows. As in a data set, a row that lacks one has None there."""
        self._noun = noun
        self._recipe, self._columns, entries = recipe, sorted(columns), recipe.reward or ()
        names = list(map(name_of, entries))
        names = [name if names.count(name) == 1 else f"{name}_{index + 1}" for index, name in enumerate(names)]
        self.weights = dict(zip(names, recipe.reward_weights or itertools.repeat(1.0), strict=False))
        named = dict(zip(names, entries, strict=True))
        self._built_in = {name: READERS[x] for name, x in named.items() if isinstance(x, str) and x in READERS}
        self._functions = {k: load_functions(noun, x)[0] for k, x in named.items() if k not in self._built_in}

    def total(self, values: dict[str, float | None]) -> float | None:
        """None if no reward applies."""
        terms = [self.weights[name] * x for name, x in values.items() if x is not None]
        return math.fsum(terms) if terms else None

    def check_answers(self, prompts: Iterable[Example]) -> None:
        """Refuses rows that no reward could score, and a built-in reward that could score no row."""
        if not self._built_in:
            return
        unused, unscored = set(self._built_in), list[str]()
        for prompt in prompts:
            answer = (prompt.task and prompt.task["answer"]) or ""
            if "exact" in self._built_in and lists_texts(answer):
                raise InputError(
                    f"{prompt.origin}: its answer is a list, and {self._noun} 'exact' compares one text. Use 'json' to "
                    "ask for the whole list, or a function of your own to accept any of its texts."
                )
            unused -= (usable := {name for name, read in self._built_in.items() if read(answer) is not None})
            if not (usable or self._functions):
                unscored.append(prompt.origin)
        advice = "Name the answers' column with --columns response=COLUMN"
        if unused:
            raise InputError(f"No row has an answer that {self._noun} '{min(unused)}' can read. {advice}.")
        if unscored:
            rows = f"{count(len(unscored), 'row')}, such as {unscored[0]}"
            lack = f"no answer that {self._noun} '{min(self._built_in)}' can read"
            if not self._recipe.skip_bad_rows:
                raise InputError(f"There is {lack} in {rows}. {advice}, or pass --skip-bad-rows.")
            notify(f"there is {lack} in {rows}, so those get no {self._noun}.")

    def try_functions(self, prompt: Example, encoder: Encoder) -> None:
        """Call each function as a step will, on a group whose completions are the row's own answer."""
        text = (prompt.task and prompt.task["answer"]) or "The answer is 1."
        ids = [*encoder.tokenizer.encode(text, add_special_tokens=False), *encoder.stop_ids()[:1]]
        group = [
            Rollout(prompt, GREEDY, ids, [], [Turn("assistant", text)], text) for _ in range(self._recipe.generations)
        ]
        try:
            self.score([group], 0, 1)
        except UserCodeError as error:
            form = "a text" if isinstance(group[0].task["prompt"], str) else "a list of messages"
            raise InputError(
                f"{error} That was a trial before training. It got the keywords prompts, completions, completion_ids "
                f"and the row's columns. As in TRL, a completion is {form}, since the row's prompt is."
            ) from error.__cause__

    def score(self, groups: Sequence[Group], steps_done: int, steps: int) -> Scored:
        """Each function is called once for each group, so that a failure has a row."""
        scored, state = Scored(), SimpleNamespace(global_step=steps_done, max_steps=steps)
        for name, read in self._built_in.items():
            for rollout in itertools.chain.from_iterable(groups):
                expected = read(rollout.task["answer"] or "")
                is_right = read(rollout.turns[-1].content) == expected
                scored.values[rollout][name] = None if expected is None else float(is_right)
        asked = list(itertools.product(self._functions, groups))
        calls = [
            (
                f"{self._noun.title()} '{name}', on {x[0].prompt.origin},",
                self._call(self._functions[name], x, scored, state),
            )
            for name, x in asked
        ]
        for (name, group), (what, _), result in zip(
            asked, calls, results_of(calls, self._recipe.call_timeout), strict=True
        ):
            for rollout, value in zip(group, _checked(what, result, len(group)), strict=True):
                scored.values[rollout][name] = value
        return scored

    def _call(self, function: Function, group: Group, scored: Scored, state: SimpleNamespace) -> Function:
        def completion(rollout: Rollout) -> Any:
            if self._recipe.tools:
                return list(map(message_of, rollout.turns))
            return rollout.text if isinstance(task["prompt"], str) else [{"role": "assistant", "content": rollout.text}]

        def log_extra(column: str, values: Iterable[object]) -> None:
            for rollout, value in zip(group, values, strict=False):
                scored.extras[rollout][str(column)] = str(value)

        task = group[0].task
        row = {**dict.fromkeys(self._columns), "answer": task["answer"], **task["columns"], "prompts": task["prompt"]}
        # A function may change what it is given.
        keywords: dict[str, Any] = {key: [copy.deepcopy(x) for _ in group] for key, x in row.items() if key != "prompt"}
        if pixels := [span.image.pixels() for span in group[0].prompt.images]:
            # As in TRL, these columns are PIL images.
            keywords |= {"images": [list(pixels) for _ in group], "image": [pixels[0]] * len(group)}
        keywords |= {
            "completions": list(map(completion, group)),
            "completion_ids": [list(x.ids) for x in group],
            "trainer_state": state,
            "log_metric": lambda name, value: scored.metrics[str(name)].append(float(value)),
            "log_extra": log_extra,
        }
        return functools.partial(_call_with, function, keywords)


def _call_with(function: Function, keywords: dict[str, Any]) -> Any:
    """A function without `**kwargs` gets only the keywords that it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return function(**{key: x for key, x in keywords.items() if takes_all or key in parameters})


def _checked(what: str, result: Any, size: int) -> list[float | None]:
    """A function's result as a number or None for each completion."""
    listed = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(listed, (list, tuple)) or len(listed) != size:
        given = count(len(listed), "value") if isinstance(listed, (list, tuple)) else reprlib.repr(listed)
        raise UserCodeError(
            f"{what} returned {given} for {count(size, 'completion')}. Return a list with one for each."
        )
    values = []
    for value in listed:
        try:
            number = None if value is None else math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not abs(number or 0) < _LARGEST:
            raise UserCodeError(
                f"{what} returned {reprlib.repr(value)}. Return a finite number, or None where it does not apply."
            )
        values.append(number)
    return values
