"""Greedy generation that stops where training taught the model to."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteria, TextStreamer

from anytune.data.chat.replies import Replies
from anytune.models.overflow import may_widen, widen


@torch.no_grad()
def generate(
    model: Any, prompt: torch.Tensor, replies: Replies, most_tokens: int, on_text: Callable[[str], None] | None
) -> tuple[str, bool]:
    """What the model writes after `prompt` [1, tokens], and whether it ended that itself."""
    own_stops = model.generation_config.eos_token_id
    stops = sorted((replies.stop_ids | set(own_stops if isinstance(own_stops, list) else [own_stops])) - {None})
    # Replaced, not overridden: a checkpoint's sampling settings and penalties would fill in the gaps.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=min(stops, default=0))
    if may_widen(model) and not model(input_ids=prompt, use_cache=False).logits.isfinite().all():
        widen(model)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=most_tokens,
        stopping_criteria=[_SpelledEnding(replies, prompt.shape[1])] if replies.stop_texts else None,
        streamer=None if on_text is None else _Streamer(replies, stops, on_text),
    )[0, prompt.shape[1] :].tolist()
    written = replies.decoded(output[:-1] if output[-1] in stops and output[-1] not in replies.stop_ids else output)
    return written, output[-1] in stops or replies.has_stopped(output)


class _SpelledEnding(StoppingCriteria):
    def __init__(self, replies: Replies, prompt_length: int) -> None:
        self.replies, self.prompt_length = replies, prompt_length

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        has_stopped = self.replies.has_stopped(input_ids[0, self.prompt_length :].tolist())
        return torch.tensor([has_stopped], device=input_ids.device)


class _Streamer(TextStreamer):
    """It holds text back until a word is whole, so an ending is never shown in part."""

    def __init__(self, replies: Replies, stops: list[int], on_text: Callable[[str], None]) -> None:
        super().__init__(replies.tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.replies, self.stops, self.on_text = replies, stops, on_text

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(self.replies.shown(text))
