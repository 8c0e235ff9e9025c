"""Takes prompts to their rollouts: one completion each, which goes on through any calls of tools and their results.

A rollout keeps the ids that were sampled. Its text is only ever made from them, and never tokenised again.
"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from anytune.data.conversations import Turn
from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Example, Task
from anytune.inference.engine.rows import Request, Stops
from anytune.inference.rollouts.sampler import Sampled, sample
from anytune.inference.rollouts.tools import Toolbox
from anytune.inference.sampling import Sampling
from anytune.inference.scoring import Scorer
from anytune.recipe.schema import Recipe


@dataclass(eq=False)
class Rollout:
    prompt: Example
    sampling: Sampling
    # Every token after the prompt, and the log-probability of each that was sampled. A tool's result has None.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    # The model's turns, with their reasoning and their calls apart, and the tools' results.
    turns: list[Turn] = field(default_factory=list)
    # All that follows the prompt, as text.
    text: str = ""
    # Whether a limit on tokens or turns ended it.
    is_cut_off: bool = False

    @property
    def task(self) -> Task:
        assert self.prompt.task is not None
        return self.prompt.task

    @property
    def sampled_tokens(self) -> int:
        return len(self.logprobs) - self.logprobs.count(None)

    def row(self) -> Example:
        """The prompt and the completion, with the sampled tokens trained."""
        labels = [IGNORED if x is None else token for token, x in zip(self.ids, self.logprobs, strict=True)]
        return self.prompt.continued(self.ids, labels)


class Player:
    def __init__(self, recipe: Recipe, encoder: Encoder, longest_row: int | None) -> None:
        """Only rank 0's recipe has the tools, and only its encoder need have the run's chat template."""
        self._recipe, self._encoder, self._longest_row = recipe, encoder, longest_row or sys.maxsize
        self.toolbox = Toolbox(recipe, encoder) if recipe.tools else None

    def play(self, rollouts: Sequence[Rollout], scorer: Scorer) -> None:
        """Complete these rollouts. Every rank calls this, the workers with none."""
        for turn in itertools.count():
            if not scorer.world.broadcast(len(rollouts)):
                return
            sampled = sample(scorer, self._encoder.tokenizer, list(map(self._request, rollouts)))
            for rollout, more in zip(rollouts, sampled, strict=True):
                self._extend(rollout, more)
            calling = [x for x in rollouts if x.turns[-1].calls]
            rollouts = self._with_results(calling) if calling and turn < self._recipe.max_tool_turns else []
            for rollout in set(calling) - set(rollouts):
                rollout.is_cut_off = True

    def _room(self, rollout: Rollout) -> int:
        return min(self._recipe.max_new_tokens, self._longest_row - len(rollout.prompt)) - len(rollout.ids)

    def _request(self, rollout: Rollout) -> Request:
        replies = self._encoder.replies_with_tools if self.toolbox else self._encoder.replies
        stops = Stops(replies.stop_ids, replies.stop_texts)
        ids = [*rollout.prompt.input_ids, *rollout.ids]
        return Request(ids, self._room(rollout), stops, rollout.sampling, images=rollout.prompt.images)

    def _extend(self, rollout: Rollout, more: Sampled) -> None:
        replies = self._encoder.replies_with_tools if self.toolbox else self._encoder.replies
        # A checkpoint may name an end token that its template does not know.
        has_stop = more.finished and not any(map(replies.decoded(more.ids).__contains__, replies.stop_texts))
        text = replies.decoded(more.ids[:-1] if has_stop else more.ids)
        tools = self.toolbox.definitions if self.toolbox and more.finished else ()
        rollout.turns.append(replies.turn_so_far(text, is_whole=True, tools=tools))
        rollout.ids += more.ids
        rollout.logprobs += more.logprobs
        rollout.text += replies.shown(text)
        rollout.is_cut_off = not more.finished

    def _with_results(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Run the rollouts' calls. Returns those that have room for the results, and to go on after them."""
        assert self.toolbox is not None
        results = iter(self.toolbox.results([(x.prompt.origin, call) for x in rollouts for call in x.turns[-1].calls]))
        going_on = []
        for rollout in rollouts:
            turns = [next(results) for _ in rollout.turns[-1].calls]
            if 0 < len(ids := self.toolbox.ids_of(turns)) < self._room(rollout):
                rollout.turns += turns
                rollout.ids += ids
                rollout.logprobs += [None] * len(ids)
                rollout.text += self._encoder.replies_with_tools.decoded(ids)
                going_on.append(rollout)
        return going_on
