"""Opens a run, an adapter or a plain model as it was trained, and asks it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from anytune.data.chat.choice import FOR_BASE_MODELS, NO_TEMPLATE, writes_alpaca
from anytune.data.chat.named import with_preamble
from anytune.data.classes import Classes
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.examples import Example, lengths_of
from anytune.data.readers.file_names import HELD_OUT
from anytune.data.splits import DataInput, encoder_for, max_length_for
from anytune.data.store import StoredExamples
from anytune.distributed.world import World
from anytune.errors import InputError, TrainingError
from anytune.hardware.allocator import tuned_allocator
from anytune.hardware.memory import explaining_lack_of_memory, free_bytes, free_memory_on, reuse_freed_memory
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import choose_device
from anytune.images.spans import ImageLoad
from anytune.inference.classifier import confidences, label_scores
from anytune.inference.engine.rows import Request, Stops
from anytune.inference.engine.scheduler import Engine, stops_of
from anytune.inference.sampling import Sampling
from anytune.inference.schemas import Schemas
from anytune.inference.scoring import ROWS_AT_A_TIME, Evaluator
from anytune.model_types import CausalLM, Tokenizer
from anytune.models.adapters.lora import Lora, attach
from anytune.models.loading.checkpoint import computation_fingerprint
from anytune.models.loading.folders import ADAPTER_CONFIG_FILE, holds_model
from anytune.models.loading.load import load_model, refuse_if_not_causal
from anytune.models.loading.source import quiet_transformers
from anytune.models.loading.storage import Storage, choose_storage
from anytune.models.network import Network, prepare_network
from anytune.models.own_layers import vocabulary_sizes
from anytune.models.vision import cache_features
from anytune.notices import notify, notify_once
from anytune.ops.precision import precision_for
from anytune.planner.search import Planner, with_tables_placed
from anytune.planner.sizing import Sizing, reads_stored_weights
from anytune.planner.workspace import Workspace
from anytune.recipe import TOKENIZER_KEYS
from anytune.recipe.files import make_recipe
from anytune.runs.opening import check_base_is_same, open_adapter, record_of
from anytune.runs.record import run_folder_of
from anytune.runs.trained_recipe import (
    LOST_SYSTEM,
    is_system_lost,
    prompt_keys,
    read_classes,
    source_of,
    trained_system,
    trained_values,
)


class ContextIsFullError(InputError):
    """A prompt leaves no space in the model's context for a completion."""


def _check_names_base(name: str, is_adapter: bool, base: str) -> None:
    if ((folder := Path(base).expanduser()) / ADAPTER_CONFIG_FILE).is_file() and not holds_model(folder):
        raise InputError(
            f"'{base}' holds an adapter, and --model takes a model. To use that adapter, give it in place of '{name}'."
        )
    if not is_adapter:
        raise InputError(f"--model names the base of an adapter, but '{name}' is no adapter. Leave it out.")


class TrainedModel:
    """A model with the adapter, tokenizer and recipe of its run. It is checked at once, and loads on first use."""

    def __init__(self, name: str, overrides: Mapping[str, Any], is_exported: bool = False) -> None:
        self.name, self.overrides = name, dict(overrides)
        found = open_adapter(name, None if "model" in overrides else overrides.get("revision"))
        # `folder` is the one that was named, such as a checkpoint. `home` has its tokenizer and its recipe.
        self.adapter, self.folder, self.home = found.adapter, found.folder, run_folder_of(found.folder)
        self.record = {} if found.is_on_hub and self.adapter is None else record_of(self.folder)
        self.is_full_run = bool(self.record) and self.adapter is None
        if "model" in overrides:
            _check_names_base(name, self.adapter is not None, str(overrides["model"]))
        elif found.is_on_hub and self.adapter is not None:
            # The revision has chosen the adapter's commit, and the adapter names its base's.
            self.overrides.pop("revision", None)
        values = trained_values(name, found, self.record, overrides)
        self._given_system = values.get("system")
        if "system" not in overrides:
            if (system := trained_system(self.folder, values)) is None and is_system_lost(self.folder):
                notify(f"'{name}' {LOST_SYSTEM}")
            values["system"] = system
        values["empty_system_turn"] = "system" not in overrides and values["system"] == ""
        recipe = make_recipe(None, {"split": HELD_OUT, **values, **self.overrides})
        self.recipe = recipe.model_copy(update={"system": recipe.system_prompt})
        if recipe.model is None:
            raise InputError(f"Adapter '{name}' does not name its base. Pass it with --model.")
        self.device = choose_device(recipe.device)
        if is_exported:
            # An export is checked against exact fp32, so it has no use for int16.
            self.precision = replace(choose_precision(self.device, recipe.precision), int16=False)
        else:
            self.precision = precision_for(self.device, recipe.precision, reference=recipe.kernels == "reference")
        self.source, self._cache_bytes = source_of(recipe), 0
        # Whether the base differs from the one that the adapter was trained on; None if that is unknown.
        self.base_is_other = None
        if self.adapter is not None:
            self.source = self.source.seeing() if self.adapter.changes_tower(self.source.meta_model()) else self.source
            self.adapter = self.adapter.fitted_to(self.source.meta_model(), name)
            is_named = not self.overrides.keys().isdisjoint({"model", "revision"})
            advice = "Give the original with --model, or name this one there to use it anyway"
            is_other = check_base_is_same(self.folder, self.source, is_named or found.has_own_base, advice)
            self.base_is_other = None if found.has_own_base and not is_named else is_other
        self.encoder = encoder_for(recipe, self.own_tokenizer(), model=self.source)
        self._longest_row = max_length_for(recipe, self.source)
        compute, int16 = self.precision.compute, self.precision.int16
        self.storage = Storage.of(self.source, self.device.torch_device, compute, recipe.quantize, int16)
        self._network: Network | None = None

    def use_tower(self, caches: bool = False) -> None:
        """Have the vision tower load with the model. With `caches`, its features are kept on disk."""
        if not self.source.sees:
            if self._network is not None:
                raise InputError(f"'{self.name}' has been loaded without its vision tower, and cannot be given images.")
            self.source = self.source.seeing()
        if caches:
            self._cache_bytes = self.recipe.feature_cache_bytes

    def own_tokenizer(self) -> Tokenizer:
        return self.source.tokenizer(self.home if self.adapter is not None or self.is_full_run else None)

    @property
    def public_keys(self) -> dict[str, Any]:
        """The recipe keys that an export needs to be prompted as trained, beside its tokenizer and system prompt."""
        keys = prompt_keys(dict(self.recipe), {} if "alpaca_preamble" in self.overrides else self.record)
        # A template that writes the preamble itself needs no key for it.
        if "alpaca_preamble" in keys and writes_alpaca(self.encoder.tokenizer):
            del keys["alpaca_preamble"]
        return keys

    @property
    def asks_with_preamble(self) -> bool:
        """Whether a question is put in Alpaca's wording, as most of the training rows were."""
        return "alpaca_preamble" in self.public_keys

    def chat_as_trained(self, turns: Sequence[Turn]) -> Conversation:
        """The chat, with Alpaca's preamble on its last turn if training had that. Earlier turns never have it."""
        *earlier, last = turns
        asked = replace(last, content=with_preamble(last.content)) if self.asks_with_preamble else last
        return Conversation((*earlier, asked))

    @contextmanager
    def using_device(self) -> Iterator[None]:
        """Cap the device's allocator meanwhile, and explain a lack of memory."""
        advice = "--quantize nf4" if self.storage.quantize in ("none", "int8") else "--device cpu"
        with (
            tuned_allocator(self.device, free_memory_on(self.device, None)),
            explaining_lack_of_memory(self.device, advice),
        ):
            yield

    def network(self, base: CausalLM | None = None) -> Network:
        """The loaded model. The first call may give it a `base` from `load_base` to put its adapter on."""
        if self._network is None:
            model = self.load_base() if base is None else base
            if self.adapter is not None:
                self.adapter.check_base(model, self.name)
                attach(model, self.adapter.lora)
            cache_features(model, self._cache_bytes)
            self._network = prepare_network(model.eval())
        return self._network

    def load_base(self) -> CausalLM:
        reuse_freed_memory(self.device)
        self.storage = self._narrowed()
        self.storage = self._placed()
        model = load_model(self.source, self.storage, self.precision.may_upcast, self.recipe.kernels == "reference")
        refuse_if_not_causal(self.source, model)
        return model

    def engine(self, longest_row: int, rows: float = math.inf, spare_bytes: int | None = None) -> Engine:
        """An engine for so many rows, of at most `longest_row` tokens each. By default it may use all free memory."""
        network = self.network()
        spare = free_bytes(self.device) if spare_bytes is None else spare_bytes
        return Engine(network.model, network.logit_transform, self.encoder.tokenizer, spare, longest_row, rows)

    @cached_property
    def stops(self) -> Stops:
        """What ends an answer: the chat template's endings, and the checkpoint's end tokens."""
        return stops_of(self.network().model, self.encoder.replies.stop_ids, self.encoder.replies.stop_texts)

    @cached_property
    def schemas(self) -> Schemas:
        return Schemas(self.encoder.tokenizer, vocabulary_sizes(self.network().model)[1], self.stops)

    def token_text(self, token: int) -> str:
        """A token's text as it reads inside a completion, where a tokenizer keeps the space that it starts with."""
        decoded, before = self.encoder.replies.decoded, self._plain_token
        return decoded([before, token]).removeprefix(decoded([before]))

    @cached_property
    def _plain_token(self) -> int:
        return self.encoder.text_ids("a")[-1]

    @property
    def base_key(self) -> tuple[str, ...]:
        """Equal for two models whose `load_base` gives the same. It starts with the base's name and commit."""
        source, storage = self.source, replace(self.storage, tables_in_host=False)
        return tuple(
            map(repr, (source.name, source.commit, source.rope_scaling, storage, source.sees, source.processor_args))
        )

    def digest(self) -> str:
        """A hash of the weights: the base's and the adapter's."""
        digest = xxhash.xxh3_128(ascii((computation_fingerprint(self.source), self.storage.quantize)).encode())
        for _, tensor in sorted(self._lora.trained_tensors().items()):
            digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
        return digest.hexdigest()

    def _narrowed(self) -> Storage:
        """The storage, with 16-bit weights kept so where the matmul reads those. Decoding is bound by their bytes."""
        own = self.storage
        narrow = choose_storage(self.source, self.source.meta_model(), own.device, own.compute, own.quantize).narrow
        narrowed = replace(own, narrow=narrow, narrow_vocabulary=True)
        return (
            narrowed
            if narrow and self.recipe.kernels != "reference" and reads_stored_weights(self.device, narrowed)
            else own
        )

    def _placed(self) -> Storage:
        """The storage, with large embedding tables in host memory if training one row would leave them there."""
        ids = [0] * self._longest_row
        return with_tables_placed(self._sizing(self._lora, [Example("", ids, ids)], batch_size=1)).storage

    def workspace(self, rows: Sequence[Example], unit_size: int = 1) -> Workspace:
        """Evaluation is planned like training, which needs more memory. If no plan fits, the smallest is tried."""
        self._longest_row = int(lengths_of(rows).max())
        sizing = replace(self._sizing(Lora(), rows, ROWS_AT_A_TIME), unit_size=unit_size)
        planner = Planner.of(sizing, network := self.network())
        return Workspace(network, planner, planner.plan())

    def _sizing(self, lora: Lora, rows: Sequence[Example], batch_size: int) -> Sizing:
        free_memory, longest = free_memory_on(self.device, None), int(lengths_of(rows).max())
        sizing = Sizing(
            self.source.meta_model(), self.storage, self.device, free_memory, lora, rows, batch_size, longest
        )
        spans = rows.spans() if isinstance(rows, StoredExamples) else (span for row in rows for span in row.images)
        most_patches = max((span.patches for span in spans), default=0)
        return replace(sizing, images=ImageLoad(most_patches)) if most_patches else sizing

    @property
    def _lora(self) -> Lora:
        return self.adapter.lora if self.adapter else Lora()

    @cached_property
    def _vocabulary(self) -> int:
        return self._lora.tokens.vocabulary_on(self.source.meta_model())

    def check_in_vocabulary(self, ids: Collection[int]) -> None:
        if (lowest := min(ids, default=0)) < 0 or max(ids, default=0) >= max(
            len(self.encoder.tokenizer), self._vocabulary
        ):
            raise InputError(f"{lowest if lowest < 0 else max(ids):,} is not the id of a token of '{self.name}'.")
        if (highest := max(ids, default=0)) >= (size := self._vocabulary):
            token = self.encoder.tokenizer.convert_ids_to_tokens(highest)
            raise InputError(
                f"Token {token!r} has id {highest:,}, but '{self.name}' has only {size:,} embeddings. "
                "Use the chat template that it was trained with."
            )

    def data_input(self, has_answers: bool = True) -> DataInput:
        """The recipe's data, to be read as the run's own was."""
        recipe = self.recipe
        if not (recipe.share_system or "system" in self.overrides):
            recipe = recipe.model_copy(update={"system": self._given_system})
        given = DataInput.of(recipe, self.source, needs_columns="columns" in self.overrides)
        given = given.with_settings(feedback=("none",), prompts="never", tools=())
        data = {} if "columns" in self.overrides else self.record.get("data", {})
        own = recipe.columns or data.get("class_columns")
        for chosen in filter(None, (own, *(x["columns"] for x in data.get("sources", ()))) if data else ()):
            # Rows to predict for need have no label.
            needed = {part: x for part, x in chosen.items() if has_answers or part != "response"}
            if needed and given.has_columns(needed):
                return given.with_settings(columns=chosen)
        return given

    @cached_property
    def classes(self) -> Classes | None:
        """The labels to choose among. Their tokens are the run's, and so suit no other template."""
        is_off = self.overrides.get("classify") is False or self.overrides.keys() & TOKENIZER_KEYS
        if (classes := None if is_off else read_classes(self.folder)) is not None:
            self.check_in_vocabulary([token for tokens in classes.labels.values() for token in tokens])
        return classes

    def choose_labels(self, requests: Sequence[Request]) -> list[tuple[str, float]]:
        """A classifier's label for each request's prompt, with its confidence."""
        classes = self.classes
        assert classes is not None
        prompts, longest = [Example.of_prompt("", x.prompt, x.images) for x in requests], [0] * classes.longest_opening
        rows = [prompt.continued(longest, longest) for prompt in prompts]
        scores = label_scores(Evaluator(self.workspace(rows), World()), classes, prompts)
        if not np.isfinite(scores).all():
            raise TrainingError(f"The logits of '{self.name}' are not finite. Its weights may have diverged.")
        labels = list(classes.labels)
        return list(
            zip((labels[x] for x in scores.argmax(1)), confidences(scores, classes.temperature).tolist(), strict=True)
        )

    @property
    def learned_shapes(self) -> set[str]:
        return set(self.record.get("data", {}).get("shapes", ()))

    def request(
        self,
        origin: str,
        prompt: Conversation | list[int],
        max_new_tokens: int,
        remarks: set[str],
        classes: Classes | None = None,
    ) -> Request:
        """A greedy request without stops, which needs no weights. Remarks on the chat are added to `remarks`.

        With `classes`, the prompt must leave room to tell all labels apart.
        """
        try:
            if isinstance(prompt, Conversation):
                asked = self.encoder.prompt(prompt, remarks)
            else:
                asked = Example.of_prompt("", prompt)
        except RowError as error:
            raise InputError(f"{origin}: {error}.") from error
        if not (ids := asked.input_ids):
            raise InputError(f"{origin}: the prompt has no tokens.")
        self.check_in_vocabulary(asked.text_ids())
        if asked.images:
            self.use_tower()
        context = self.source.context_length or len(ids) + max_new_tokens
        if self.source.context_length and len(ids) + (classes.longest_opening if classes else 1) > context:
            raise ContextIsFullError(f"{origin}: {len(ids):,} tokens fill the model's context of {context:,}.")
        return Request(ids, min(max_new_tokens, context - len(ids)), images=asked.images)

    def answer(
        self, chat: Conversation, max_new_tokens: int, sampling: Sampling, on_text: Callable[[str], None]
    ) -> tuple[Turn, bool]:
        """The model's next turn, and whether the model ended it. Its text goes to `on_text` as it is written."""
        remarks: set[str] = set()
        request = self.request("The chat", chat, max_new_tokens, remarks)
        for remark in sorted(remarks):
            notify_once(f"{remark}.")
        engine, replies, shown = self.engine(len(request.prompt) + request.max_new_tokens, 1), self.encoder.replies, 0
        row = engine.add(replace(request, stops=self.stops, sampling=sampling))
        while not row.is_done:
            engine.step()
            # Some tokenizers start an answer with a space.
            text = row.text.removeprefix(" ")
            on_text(replies.shown(text[shown:]))
            shown = len(text)
        return replies.turn(row.text), row.finished

    def opening(self) -> list[Turn]:
        """The turns with which a new chat starts."""
        return [] if self.recipe.system is None else [Turn("system", self.recipe.system)]


@contextmanager
def opened(name: str, overrides: Mapping[str, Any]) -> Iterator[TrainedModel]:
    """A model to evaluate or ask, on its device."""
    with quiet_transformers():
        trained = TrainedModel(name, overrides)
        if trained.encoder.template_name == FOR_BASE_MODELS:
            notify(NO_TEMPLATE)
        with trained.using_device():
            yield trained
