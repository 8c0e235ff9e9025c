"""Opens a run, an adapter or a plain model as it was trained, to evaluate it or talk to it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from anytune.data.chat.choice import FOR_BASE_MODELS, NO_TEMPLATE
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.examples import Example, lengths_of, targets_in
from anytune.errors import InputError, TrainingError, first_line
from anytune.hardware.memory import explaining_lack_of_memory, free_bytes, reuse_freed_memory, room_on
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import choose_device
from anytune.models.causality import refuse_if_not_causal
from anytune.models.loading import Storage, load_model
from anytune.models.lora import Lora, attach
from anytune.models.network import Network, prepare_network
from anytune.notices import count, notify, notify_once
from anytune.recipe.files import make_recipe, read_yaml
from anytune.runs.adapter_files import find_adapter
from anytune.runs.provenance import tell_if_base_is_other
from anytune.runs.record import EXPORT_FILE, RECIPE_FILE, SYSTEM_FILE, home_of, read_record
from anytune.training.answering import Answerer, Prompt, tokens_that_fit
from anytune.training.audit import report
from anytune.training.evaluation import ROWS_AT_A_TIME, mean_loss
from anytune.training.exact_match import Question, exact_match, questions_in
from anytune.training.generation import generate
from anytune.training.inputs import Input, encoder_for, max_length_for, refuse_unusable
from anytune.training.method import source_of
from anytune.training.predictions import check_predictions
from anytune.training.sampling import Sampler
from anytune.training.sizing import Sizing
from anytune.training.workspace import Workspace

# What a run's recipe says about its base and its encoding. How it ran, such as the device, is chosen anew.
# Its template comes with its tokenizer.
_OF_ENCODING = ("columns", "system", "train_on", "max_length")
_OF_BASE = ("model", "revision", "quantize", "rope_scaling")


class _ContextIsFullError(InputError):
    pass


def _system_of_export(folder: Path) -> dict[str, str]:
    if not all(os.path.isfile(folder / name) for name in (EXPORT_FILE, SYSTEM_FILE)):  # noqa: PTH113 (it never raises)
        return {}
    try:
        text = (folder / SYSTEM_FILE).read_bytes().decode("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"'{folder / SYSTEM_FILE}' cannot be read as UTF-8 text: {first_line(error)}.") from error
    # It was written with a bare line feed at its end, so an editor or git has changed them all.
    return {"system": (text.replace("\r\n", "\n") if text.endswith("\r\n") else text).removesuffix("\n")}


class Trained:
    """Reading it checks everything; weights load on first use."""

    def __init__(self, name: str, overrides: Mapping[str, Any]) -> None:
        self.name, given = name, Path(name).expanduser()
        self.adapter, folder = find_adapter(given), home_of(given)
        values: dict[str, Any] = {"model": name}
        if self.adapter is not None:
            values = {"model": self.adapter.base_model, "revision": self.adapter.revision}
            values |= {"quantize": self.adapter.quantize or "none", "rope_scaling": self.adapter.rope_scaling}
        if is_run := bool(read_record(folder)):
            # A full fine-tune is its own base.
            inherited = _OF_ENCODING + _OF_BASE * (self.adapter is not None)
            values |= {key: value for key, value in read_yaml(folder / RECIPE_FILE).items() if key in inherited}
        self.is_full_run = is_run and self.adapter is None
        values |= _system_of_export(given)
        if "model" in overrides:
            if self.adapter is None:
                raise InputError(f"--model names the base of an adapter, but '{name}' is no adapter. Leave it out.")
            values["revision"] = None
        self.recipe = recipe = make_recipe(None, {**values, **overrides})
        if recipe.model is None:
            raise InputError(f"Adapter '{name}' does not name its base. Pass it with --model.")
        self.device = choose_device(recipe.device)
        self.precision = choose_precision(self.device, recipe.precision)
        self.source = source_of(recipe)
        self.base_is_other = None
        if self.adapter is not None:
            self.adapter = self.adapter.fitted_to(self.source.skeleton(), name)
            self.base_is_other = tell_if_base_is_other(given, self.source)
        self.encoder = encoder_for(
            recipe, self.source.tokenizer(folder if self.adapter is not None or is_run else None)
        )
        self._names_columns = "columns" in overrides
        self.storage = Storage.of(self.source, self.device.torch_device, self.precision.compute, recipe.quantize)
        self._network: Network | None = None

    def tell_if_template_is_ours(self) -> None:
        if self.encoder.template_name == FOR_BASE_MODELS:
            notify(NO_TEMPLATE)

    def explaining_failures(self) -> AbstractContextManager[None]:
        return explaining_lack_of_memory(
            self.device, "--quantize nf4" if self.storage.quantize in ("none", "int8") else "--device cpu"
        )

    def network(self) -> Network:
        if self._network is None:
            reuse_freed_memory(self.device)
            self.storage = self._placed()
            model = load_model(self.source, self.storage, self.precision.may_widen, self.recipe.kernels == "reference")
            refuse_if_not_causal(self.source, model)
            if self.adapter is not None:
                self.adapter.check_base(model, self.name)
                attach(model, self.adapter.lora)
            self._network = prepare_network(model.eval())
        return self._network

    def _placed(self) -> Storage:
        """A large table stays in the host wherever training one row would leave it there."""
        ids, lora = [0] * max_length_for(self.recipe, self.source), self.adapter.lora if self.adapter else Lora()
        model = self.source.skeleton(), self.storage, self.device, room_on(self.device, None), lora
        return Sizing(*model, [Example("", ids, ids)], 1, len(ids)).with_tables_placed().storage

    def _workspace(self, rows: Sequence[Example]) -> Workspace:
        """Planned as for training, which needs more. If even that does not fit, it is tried a row at a time."""
        model = self.source.skeleton(), self.storage, self.device, room_on(self.device, None), Lora()
        planner = Sizing(*model, rows, ROWS_AT_A_TIME, int(lengths_of(rows).max())).planner(self.network())
        return Workspace(self.network(), planner, planner.plan())

    @cached_property
    def _vocabulary(self) -> int:
        return (self.adapter.lora if self.adapter else Lora()).tokens.vocabulary_on(self.source.skeleton())

    def _check_has_rows_for(self, ids: Iterable[int]) -> None:
        if (highest := max(ids, default=0)) >= (size := self._vocabulary):
            token = self.encoder.tokenizer.convert_ids_to_tokens(highest)
            raise InputError(
                f"Token {token!r} has id {highest:,}, but '{self.name}' has only {size:,} embeddings. "
                "Use the chat template that it was trained with."
            )

    def evaluate(self, generates: bool, max_new_tokens: int, predictions: Path | None = None) -> dict[str, float]:
        if predictions is not None:
            check_predictions(predictions, self.recipe)
        given = Input.of(self.recipe, self.source, needs_columns=self._names_columns)
        dataset = given.read(self.source, self.encoder)
        refuse_unusable(dataset, self.source)
        self._check_has_rows_for(dataset.added_ids)
        asked = self._asked(questions_in(given, dataset, self.encoder), max_new_tokens) if generates else []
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
            most_tokens = tokens_that_fit(self.network(), free_bytes(self.device))
            answerer = Answerer(self.network(), self.encoder.replies, most_tokens)
            result["exact_match"] = exact_match(answerer, asked, predictions)
        return result

    def _asked(self, questions: Sequence[Question], max_new_tokens: int) -> list[tuple[Question, Prompt]]:
        """A row that was cut for the loss may have its last answer beyond the context."""
        asked, refusals = [], []
        for question in questions:
            try:
                asked.append((question, self._prompt(question.origin, question.chat, max_new_tokens, set())))
            except _ContextIsFullError as error:
                refusals.append(error)
        if not asked:
            raise refusals[0]
        if refusals:
            notify(f"exact_match leaves out {count(len(refusals), 'row')}, such as {refusals[0]}")
        return asked

    def _prompt(self, origin: str, chat: Conversation, max_new_tokens: int, remarks: set[str]) -> Prompt:
        try:
            ids = self.encoder.prompt_ids(chat, remarks)
        except RowError as error:
            raise InputError(f"{origin}: {error}.") from error
        self._check_has_rows_for(ids)
        context = self.source.context_length or len(ids) + max_new_tokens
        if len(ids) >= context:
            raise _ContextIsFullError(f"{origin}: {len(ids):,} tokens fill the model's context of {context:,}.")
        return Prompt(ids, min(max_new_tokens, context - len(ids)))

    def answer(
        self,
        origin: str,
        chat: Conversation,
        max_new_tokens: int,
        on_text: Callable[[str], None] | None = None,
        sampler: Sampler | None = None,
    ) -> tuple[Turn, bool]:
        """The answer, greedy without `sampler`, and whether the model ended it. With `on_text`, remarks are told."""
        remarks: set[str] = set()
        prompt = self._prompt(origin, chat, max_new_tokens, remarks)
        for remark in sorted(remarks) if on_text else ():
            notify_once(f"{remark}.")
        input_ids, replies = torch.tensor([prompt.ids], device=self.device.torch_device), self.encoder.replies
        written = generate(self.network().model, input_ids, replies, prompt.most_new_tokens, on_text, sampler)
        return replies.turn(written.text), written.finished

    def opening(self) -> list[Turn]:
        """The turns with which a new chat starts."""
        return [] if self.recipe.system is None else [Turn("system", self.recipe.system)]
