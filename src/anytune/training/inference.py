"""Opens a run, an adapter or a plain model as it was trained, to evaluate it or talk to it."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from anytune.data.conversations import Conversation, Message
from anytune.data.dataset import Dataset
from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.errors import InputError, TrainingError
from anytune.hardware.memory import explaining_lack_of_memory, reuse_freed_memory, room_on
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import choose_device
from anytune.models.loading import Storage, load_model
from anytune.models.lora import Lora, attach, check_fit
from anytune.models.network import Network, prepare_network
from anytune.models.overflow import may_widen, widen
from anytune.models.source import find_model
from anytune.notices import count, notify
from anytune.recipe.files import make_recipe, read_yaml
from anytune.runs.adapter_files import refuse_other_weights
from anytune.runs.folder import RECIPE_FILE
from anytune.runs.record import find_adapter, read_record
from anytune.training.evaluation import ROWS_AT_A_TIME, mean_loss
from anytune.training.inputs import read_dataset
from anytune.training.sizing import Sizing
from anytune.training.workspace import Workspace

# What a run's recipe says about its base and its encoding. How it ran, such as the device, is chosen anew.
_INHERITED = ("model", "revision", "quantize", "system", "train_on", "max_length")


class Trained:
    """Reading it checks everything; weights load on first use."""

    def __init__(self, name: str, overrides: Mapping[str, Any]) -> None:
        self.name, folder = name, Path(name).expanduser()
        refuse_other_weights(folder)
        self.adapter = find_adapter(folder)
        values: dict[str, Any] = {"model": name}
        if self.adapter is not None:
            values = {"model": self.adapter.base_model, "revision": self.adapter.revision}
            values["quantize"] = self.adapter.quantize or "none"
            if read_record(folder):
                values |= {key: value for key, value in read_yaml(folder / RECIPE_FILE).items() if key in _INHERITED}
        if "model" in overrides:
            if self.adapter is None:
                raise InputError(f"--model names the base of an adapter, but '{name}' is no adapter. Leave it out.")
            values["revision"] = None
        self.recipe = recipe = make_recipe(None, {**values, **overrides})
        if recipe.model is None:
            raise InputError(f"Adapter '{name}' does not name its base. Pass it with --model.")
        self.device = choose_device(recipe.device)
        self.precision = choose_precision(self.device, recipe.precision)
        self.source = find_model(recipe.model, recipe.revision, recipe.trust_remote_code)
        if self.adapter is not None:
            check_fit(self.source.skeleton(), self.adapter.lora, name)
        self.encoder = Encoder(self.source.tokenizer(folder if self.adapter is not None else None))
        self.storage = Storage(self.device.torch_device, self.precision.compute, recipe.quantize == "nf4")
        self._network: Network | None = None

    def explaining_failures(self) -> AbstractContextManager[None]:
        return explaining_lack_of_memory(
            self.device, "--quantize nf4" if self.recipe.quantize == "none" else "--device cpu"
        )

    def network(self) -> Network:
        if self._network is None:
            reuse_freed_memory(self.device)
            model = load_model(self.source, self.storage, self.precision.may_widen, self.recipe.kernels == "reference")
            if self.adapter is not None:
                self.adapter.check_base(model, self.name)
                attach(model, self.adapter.lora)
            self._network = prepare_network(model.eval())
        return self._network

    def _workspace(self, rows: list[Example]) -> Workspace:
        """Planned as for training, which needs more. If even that does not fit, it is tried a row at a time."""
        model = self.source.skeleton(), self.storage, self.device, room_on(self.device, None), Lora()
        planner = Sizing(*model, rows, ROWS_AT_A_TIME, max(map(len, rows))).planner(self.network())
        return Workspace(self.network(), planner, planner.plan())

    def evaluate(self, generate: bool, max_new_tokens: int) -> dict[str, float]:
        dataset = read_dataset(self.recipe.data, self.recipe, self.source, self.encoder)
        questions = _questions(dataset) if generate else []
        dataset.report()
        loss = mean_loss(self._workspace(dataset.examples), dataset.examples)
        # Beyond this, the perplexity is not a number that JSON can hold.
        if not loss < 700:
            advice = (
                "Try --precision fp32" if self.network().dtype == torch.float16 else "Its weights may have diverged"
            )
            raise TrainingError(f"The loss of '{self.name}' is {loss}. {advice}.")
        targets = sum(example.target_count for example in dataset.examples)
        result = {"loss": loss, "perplexity": math.exp(loss), "target_tokens": targets}
        if generate:
            answers = [(self.answer(prompt, max_new_tokens), expected) for prompt, expected in questions]
            if unfinished := sum(not finished for (_, finished), _ in answers):
                notify(f"{count(unfinished, 'answer')} did not end within --max-new-tokens {max_new_tokens}.")
            result["exact_match"] = sum(text.strip() == x.strip() for (text, _), x in answers) / len(answers)
        return result

    @torch.no_grad()
    def answer(
        self, chat: Conversation, max_new_tokens: int, on_text: Callable[[str], None] | None = None
    ) -> tuple[str, bool]:
        """The greedy answer, and whether the model ended it itself."""
        prompt = self.encoder.prompt_ids(chat.origin, chat.messages)
        context = self.source.context_length or len(prompt) + max_new_tokens
        if len(prompt) >= context:
            raise InputError(f"{chat.origin}: {len(prompt):,} tokens fill the model's context of {context:,}.")
        model, tokenizer = self.network().model, self.encoder.tokenizer
        own_stops = model.generation_config.eos_token_id
        stops = sorted(
            (self.encoder.stop_ids() | set(own_stops if isinstance(own_stops, list) else [own_stops])) - {None}
        )
        # Replaced, not overridden: a checkpoint's sampling settings and penalties would fill in the gaps.
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=stops, pad_token_id=min(stops, default=0)
        )
        input_ids = torch.tensor([prompt], device=self.device.torch_device)
        if may_widen(model) and not model(input_ids=input_ids, use_cache=False).logits.isfinite().all():
            widen(model)
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=min(max_new_tokens, context - len(prompt)),
            streamer=None if on_text is None else _Streamer(tokenizer, stops, on_text),
        )[0, len(prompt) :].tolist()
        finished = output[-1] in stops
        return tokenizer.decode(output[:-1] if finished else output, skip_special_tokens=True), finished

    def opening(self) -> list[Message]:
        """The turns with which a new chat starts."""
        return [] if self.recipe.system is None else [{"role": "system", "content": self.recipe.system}]


def _questions(dataset: Dataset) -> list[tuple[Conversation, str]]:
    """Each chat up to its last answer, and that answer."""
    questions = []
    for item in dataset.items:
        turns = item.messages if isinstance(item, Conversation) else []
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
        if not last:
            raise InputError(f"{item.origin}: --generate needs a prompt and an answer in every row.")
        questions.append((Conversation(item.origin, turns[:last]), turns[last]["content"]))
    return questions


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, stops: list[int], on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stops, self.on_text = stops, on_text

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(text)
