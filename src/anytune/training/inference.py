"""Opens a run, an adapter or a plain model as it was trained, to evaluate it or talk to it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from anytune.data.chat.choice import FOR_BASE_MODELS, NO_TEMPLATE
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.dataset import Dataset
from anytune.data.encoder import Entry
from anytune.data.examples import Example, lengths_of, targets_in
from anytune.data.preparation import Preparation
from anytune.errors import InputError, TrainingError
from anytune.hardware.memory import explaining_lack_of_memory, reuse_freed_memory, room_on
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import choose_device
from anytune.models.loading import Storage, load_model
from anytune.models.lora import Lora, attach, check_fit
from anytune.models.network import Network, prepare_network
from anytune.models.source import find_model
from anytune.notices import count, notify, notify_once
from anytune.recipe.files import make_recipe, read_yaml
from anytune.runs.adapter_files import find_adapter, refuse_other_weights
from anytune.runs.record import RECIPE_FILE, read_record
from anytune.training.audit import report
from anytune.training.evaluation import ROWS_AT_A_TIME, mean_loss
from anytune.training.generation import generate
from anytune.training.inputs import Input, encoder_for, refuse_unusable
from anytune.training.sizing import Sizing
from anytune.training.workspace import Workspace

# What a run's recipe says about its base and its encoding. How it ran, such as the device, is chosen anew.
# Its template comes with its tokenizer.
_INHERITED = ("model", "revision", "quantize", "columns", "system", "train_on", "max_length")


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
        self.encoder = encoder_for(recipe, self.source.tokenizer(folder if self.adapter is not None else None))
        if self.encoder.template_name == FOR_BASE_MODELS:
            notify(NO_TEMPLATE)
        self._names_columns = "columns" in overrides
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

    def _workspace(self, rows: Sequence[Example]) -> Workspace:
        """Planned as for training, which needs more. If even that does not fit, it is tried a row at a time."""
        model = self.source.skeleton(), self.storage, self.device, room_on(self.device, None), Lora()
        planner = Sizing(*model, rows, ROWS_AT_A_TIME, int(lengths_of(rows).max())).planner(self.network())
        return Workspace(self.network(), planner, planner.plan())

    def _check_has_rows_for(self, ids: Iterable[int]) -> None:
        size = (self.adapter.lora if self.adapter else Lora()).tokens.vocabulary_on(self.source.skeleton())
        if (highest := max(ids, default=0)) >= size:
            token = self.encoder.tokenizer.convert_ids_to_tokens(highest)
            raise InputError(
                f"Token {token!r} has id {highest:,}, but '{self.name}' has only {size:,} embeddings. "
                "Use the chat template that it was trained with."
            )

    def evaluate(self, generates: bool, max_new_tokens: int) -> dict[str, float]:
        given = Input.of(self.recipe, self.source, needs_columns=self._names_columns)
        dataset = given.read(self.source, self.encoder)
        refuse_unusable(dataset, self.source)
        self._check_has_rows_for(dataset.added_ids)
        questions = self._questions(given, dataset) if generates else []
        report(dataset)
        loss = mean_loss(self._workspace(dataset.examples), dataset.examples)
        # Beyond this, the perplexity is not a number that JSON can hold.
        if not loss < 700:
            advice = (
                "Try --precision fp32" if self.network().dtype == torch.float16 else "Its weights may have diverged"
            )
            raise TrainingError(f"The loss of '{self.name}' is {loss}. {advice}.")
        result = {"loss": loss, "perplexity": math.exp(loss), "target_tokens": targets_in(dataset.examples)}
        if generates:
            answers = [(self.answer(origin, prompt, max_new_tokens), x) for origin, prompt, x in questions]
            if unfinished := sum(not finished for (_, finished), _ in answers):
                notify(f"{count(unfinished, 'answer')} did not end within --max-new-tokens {max_new_tokens}.")
            result["exact_match"] = sum(turn.content == x for (turn, _), x in answers) / len(answers)
        return result

    def _questions(self, given: Input, dataset: Dataset) -> list[tuple[str, Conversation, str]]:
        """For each kept row: its origin, the chat up to its last answer, and that answer without its reasoning."""
        kept, questions = set(map(dataset.examples.store.origin, dataset.examples.records)), []
        for row in Preparation(given.sources, self.encoder, given.settings).entries():
            if isinstance(row, Entry) and row.origin in kept:
                turns = row.item.turns if isinstance(row.item, Conversation) else ()
                last = max((index for index, turn in enumerate(turns) if turn.is_answer), default=0)
                if not (last and isinstance(row.item, Conversation)):
                    raise InputError(f"{row.origin}: --generate needs a prompt and an answer in every row.")
                expected = turns[last].content.strip()
                if turns[last].calls:
                    written = self.encoder.last_answer(replace(row.item, turns=turns[: last + 1]))
                    expected = self.encoder.replies.turn(written).content
                questions.append((str(row.origin), replace(row.item, turns=turns[:last]), expected))
        return questions

    def answer(
        self, origin: str, chat: Conversation, max_new_tokens: int, on_text: Callable[[str], None] | None = None
    ) -> tuple[Turn, bool]:
        """The greedy answer, and whether the model ended it itself. With `on_text`, remarks are told too."""
        remarks: set[str] = set()
        try:
            prompt = self.encoder.prompt_ids(chat, remarks)
        except RowError as error:
            raise InputError(f"{origin}: {error}.") from error
        for remark in sorted(remarks) if on_text else ():
            notify_once(f"{remark}.")
        self._check_has_rows_for(prompt)
        context = self.source.context_length or len(prompt) + max_new_tokens
        if len(prompt) >= context:
            raise InputError(f"{origin}: {len(prompt):,} tokens fill the model's context of {context:,}.")
        input_ids, most = torch.tensor([prompt], device=self.device.torch_device), context - len(prompt)
        replies = self.encoder.replies
        written, finished = generate(self.network().model, input_ids, replies, min(max_new_tokens, most), on_text)
        return replies.turn(written), finished

    def opening(self) -> list[Turn]:
        """The turns with which a new chat starts."""
        return [] if self.recipe.system is None else [Turn("system", self.recipe.system)]
