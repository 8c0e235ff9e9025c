"""`anytune.generate`: completions from a model in the caller's own program."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from anytune.data.conversations import Conversation, RowError
from anytune.data.encoder import Encoder
from anytune.data.shapes.turns import TurnReader
from anytune.data.shapes.values import checked_text
from anytune.errors import InputError
from anytune.hardware.device import describe
from anytune.hardware.memory import free_bytes
from anytune.inference.completion import Completion
from anytune.inference.engine.rows import Request, Stops
from anytune.inference.engine.scheduler import Engine, stops_of
from anytune.inference.sampling import Sampling
from anytune.inference.schemas import Schemas, grammar_for
from anytune.model_types import CausalLM, Tokenizer
from anytune.models.own_layers import vocabulary_sizes
from anytune.models.speed_up import wrapper_chain
from anytune.nn.instances import evaluating, running_device
from anytune.nn.sharders import is_sharded
from anytune.toolkit.logprobs import fast_model, token_id


def generate(
    wrapped: nn.Module,
    tokenizer: Tokenizer,
    prompts: Sequence[Any],
    n: int,
    max_new_tokens: int,
    sampling: Sampling,
    stop: str | Sequence[str],
    json_schema: Mapping[str, Any] | None,
) -> list[Completion]:
    """See `anytune.generate`."""
    model, texts = fast_model(wrapped, "generate"), [stop] if isinstance(stop, str) else list(stop)
    if is_sharded(model):
        raise InputError("generate cannot run a sharded model, whose processes would stop at different tokens.")
    for config in getattr(wrapper_chain(wrapped)[-1], "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError("generate cannot apply an adapter that reads or extends the prompt. Use PEFT's generate.")
    for name, value in (("n", n), ("max_new_tokens", max_new_tokens)):
        if type(value) is not int or value < 1:
            raise InputError(f"{name} is {value!r}, but should be a whole number from 1.")
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"stop is {stop!r}, but should be strings that are not empty.")
    grammar, reader = None if json_schema is None else grammar_for(json_schema), _PromptReader(model, tokenizer, texts)
    asked = [reader.request(index, prompt, max_new_tokens) for index, prompt in enumerate(_listed(prompts))]
    if not asked:
        return []
    if sampling.temperature and sampling.seed is None:
        sampling = Sampling(
            sampling.temperature, sampling.top_p, sampling.top_k, int(torch.randint(1 << 62, (), device="cpu"))
        )
    constrain = (
        None if grammar is None else Schemas(tokenizer, vocabulary_sizes(model)[1], asked[0].stops).constrain(grammar)
    )
    requests = [
        Request(x.prompt, x.max_new_tokens, x.stops, sampling.for_sample(index, sample), constrain)
        for index, x in enumerate(asked)
        for sample in range(n)
    ]
    spare = free_bytes(describe(running_device(model.get_input_embeddings())))
    longest = max(len(x.prompt) + x.max_new_tokens for x in asked)
    with evaluating(model):
        engine = Engine(model, vars(model)["logit_transform"], tokenizer, spare, longest, len(requests))
        ended = dict(engine.completions(requests))
    return [ended[index] for index in range(len(requests))]


def _listed(prompts: Any) -> list[Any]:
    """The prompts, of which there may be just one: a text, or a chat."""
    if isinstance(prompts, Mapping | Tensor) or hasattr(prompts, "ndim"):
        raise InputError(
            f"prompts is a {type(prompts).__name__}, in which padding would be read as text. Give a list of texts, "
            "of chats, or of lists of token ids."
        )
    listed = [prompts] if isinstance(prompts, str) else list(prompts)
    return [listed] if listed and all(isinstance(x, Mapping) and "role" in x for x in listed) else listed


class _PromptReader:
    def __init__(self, model: CausalLM, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._model, self._encoder, self._stop = model, Encoder(tokenizer), stop
        self._vocabulary = vocabulary_sizes(model)[0]
        self._context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0

    @cached_property
    def _stops(self) -> Stops:
        """The chat template's endings, or without a template the end token."""
        encoder = self._encoder
        spelled = encoder.replies.stop_texts if encoder.has_template else []
        return stops_of(self._model, encoder.stop_ids(), [*spelled, *self._stop])

    def _ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._encoder.text_ids(checked_text("prompt", prompt))
        parts = prompt.tolist() if isinstance(prompt, Tensor) else list(prompt)
        if parts and isinstance(parts[0], Mapping):
            return self._encoder.prompt_ids(Conversation(tuple(TurnReader().read("prompt", parts, set()))), set())
        return list(map(token_id, parts))

    def request(self, index: int, prompt: Any, max_new_tokens: int) -> Request:
        try:
            ids = self._ids(prompt)
        except (RowError, TypeError) as error:
            raise InputError(
                f"prompts[{index}] should be a text, a list of messages or a list of token ids, but {error}."
            ) from error
        if not ids:
            raise InputError(f"prompts[{index}] has no tokens.")
        if outside := [token for token in ids if not 0 <= token < self._vocabulary]:
            raise InputError(f"prompts[{index}] has {outside[0]}, which is none of the {self._vocabulary:,} token ids.")
        if (left := self._context - len(ids) if self._context > 0 else max_new_tokens) < 1:
            raise InputError(f"prompts[{index}] has {len(ids):,} tokens, which fill the context of {self._context:,}.")
        return Request(ids, min(max_new_tokens, left), self._stops)
