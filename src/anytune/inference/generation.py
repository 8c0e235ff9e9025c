"""Generation for one prompt, greedy or sampled, which stops where training taught the model to."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria, TextStreamer

from anytune.data.chat.generation import Replies
from anytune.inference.sampling import Sampler
from anytune.models.overflow import may_upcast, upcast
from anytune.models.rotary import forget_longer_rows


class Written(NamedTuple):
    text: str
    # Whether the model ended it itself.
    finished: bool


class Stops:
    """The template's endings, and the checkpoint's own."""

    def __init__(self, model: Any, replies: Replies) -> None:
        own = model.generation_config.eos_token_id
        self.replies, self.ids = (
            replies,
            sorted((replies.stop_ids | set(own if isinstance(own, list) else [own])) - {None}),
        )

    def end(self, tokens: Sequence[int]) -> bool:
        """Whether these tokens, which had not ended before the last of them, now have."""
        return tokens[-1] in self.ids or self.replies.has_stopped(tokens)

    def written(self, tokens: Sequence[int]) -> Written:
        is_unknown_to_template = tokens[-1] in self.ids and tokens[-1] not in self.replies.stop_ids
        return Written(self.replies.decoded(tokens[:-1] if is_unknown_to_template else tokens), self.end(tokens))


@torch.no_grad()
def generate(
    model: Any,
    prompt: Tensor,
    replies: Replies,
    most_tokens: int,
    on_text: Callable[[str], None] | None = None,
    sampler: Sampler | None = None,
    is_late: Callable[[int], bool] = lambda tokens: False,
) -> Written:
    """What the model writes after `prompt` [1, tokens]. `is_late` is told how many tokens there are, and may cut it."""
    stops, length, own_config = Stops(model, replies), prompt.shape[1], model.generation_config
    streamer = None if on_text is None else _Streamer(stops, on_text)
    # Replaced, not overridden: a checkpoint's sampling settings and penalties would fill in the gaps.
    model.generation_config = GenerationConfig(
        do_sample=False, eos_token_id=stops.ids, pad_token_id=min(stops.ids, default=0)
    )

    def go_on_from(ids: Tensor) -> Tensor:
        forget_longer_rows(model, ids.shape[1])
        processors = [_Finite()] * may_upcast(model) + ([] if sampler is None else [_Drawn(sampler)])
        if streamer is not None:
            streamer.next_tokens_are_prompt = True
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length + most_tokens - ids.shape[1],
            logits_processor=processors,
            stopping_criteria=[_Ending(lambda tokens: stops.end(tokens) or is_late(len(tokens)), length)],
            streamer=streamer,
        )

    try:
        output = go_on_from(prompt)
    except _OverflowError as overflow:
        upcast(model)
        output = go_on_from(overflow.args[0])
    finally:
        model.generation_config = own_config
    return stops.written(output[0, length:].tolist())


class _OverflowError(Exception):
    """It holds the tokens so far."""


class _Finite(LogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.isfinite().all():
            raise _OverflowError(input_ids)
        return scores


class _Drawn(LogitsProcessor):
    """Leaves greedy search only the token that was drawn."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        only = torch.full_like(scores, -torch.inf)
        only[0, self.sampler.draw(scores[0])] = 0
        return only


class _Ending(StoppingCriteria):
    def __init__(self, has_ended: Callable[[list[int]], bool], prompt_length: int) -> None:
        self.has_ended, self.prompt_length = has_ended, prompt_length

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([self.has_ended(input_ids[0, self.prompt_length :].tolist())], device=input_ids.device)


class _Streamer(TextStreamer):
    """It holds text back until a word is whole, so an ending is never shown in part."""

    def __init__(self, stops: Stops, on_text: Callable[[str], None]) -> None:
        super().__init__(stops.replies.tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.stops, self.on_text = stops, on_text

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops.ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(self.stops.replies.shown(text))
