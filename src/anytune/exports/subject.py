"""The trained model that is being exported: its base, adapter and tokenizer, and what it predicts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from anytune.data.chat.named import without_default_system
from anytune.data.encoder import Encoder
from anytune.exports.image_probe import Inputs, image_inputs
from anytune.exports.merging import BaseWeights, Merge
from anytune.exports.reference import (
    Reference,
    WeightDelta,
    empty_model,
    kl_divergence,
    log_probabilities,
    probe_ids,
    read_on_demand,
    record_reference,
)
from anytune.inference.trained_model import TrainedModel
from anytune.model_types import ModelConfig
from anytune.models.adapters.full_weights import text_parameters, tower_parameters
from anytune.models.adapters.lora import Lora
from anytune.models.loading.companion_files import generation_config_of
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise
from anytune.notices import notify
from anytune.runs.record import ADAPTER_FILES, read_record


class ExportSubject:
    """The run, adapter or model to export. Constructing it checks everything but the weights, which it never keeps.

    The base of a QLoRA adapter is its quantised weights, dequantised. If `overrides` names a model, or sets `quantize`
    to "none", the base is that model's own weights instead, unless `overrides` also sets `quantize` to a format. A
    model that is stored in 4 bits has only those weights.
    """

    def __init__(self, name: str, overrides: Mapping[str, Any], with_towers: bool = False) -> None:
        self._with_towers = with_towers
        as_trained = {key: value for key, value in overrides.items() if (key, value) != ("quantize", "none")}
        self.trained = trained = TrainedModel(name, as_trained, is_exported=True)
        self.name, self.source, self.encoder, self.recipe = name, trained.source, trained.encoder, trained.recipe
        # The folder that was named, and the one with its tokenizer and recipe. They differ for a checkpoint.
        self.folder, self.home = trained.folder, trained.home
        if self.recipe.system is not None:
            tokenizer = without_default_system(self.encoder.tokenizer)
            self.encoder = Encoder(tokenizer, self.encoder.template_name, model=self.source)
        # Whether the run had images, or its adapter changes the tower.
        self.learned_images = self.source.sees or bool(trained.record.get("data", {}).get("images"))
        # A chat about an image, once `show_images` has made it part of the verification.
        self.image_probe: Inputs | None = None
        # `lora` has no modules if the subject is a plain model.
        self.lora = trained.adapter.lora if trained.adapter else Lora()
        # The `quantize` key that gives the export's base.
        asked = overrides.get("quantize", "none" if "model" in overrides else self.recipe.quantize)
        self.quantize = self.source.quantize_for(asked)
        # The format from which the base's linear weights are dequantised, or "none".
        self.quantization = self.source.quantization or self.quantize
        if self.source.quantization and overrides.get("quantize") == "none":
            notify(
                f"'{self.source.name}' has only {self.quantization.upper()} weights, which are those that training "
                "saw. --base can name the unquantised model."
            )

    def show_images(self) -> None:
        """Makes the tower part of the model, before any weights are used. An InputError leaves all as it was."""
        source = self.source.seeing()
        probe, base = image_inputs(self.encoder, source, self.trained.opening()), self._base_of(source)
        self.trained.use_tower()
        self.source, self.image_probe, self.base = source, probe, base

    @property
    def is_quantized(self) -> bool:
        return self.quantization != "none"

    @property
    def vocab_size(self) -> int:
        """The rows of the embedding, with any tokens that the adapter added."""
        return self.lora.tokens.vocabulary_on(self.source.meta_model())

    @cached_property
    def companions(self) -> ModelSource:
        """Where the base's licence, code and settings are read. A full fine-tune's checkpoint has them in its run."""
        return replace(self.source, name=str(self.home.resolve())) if self.trained.is_full_run else self.source

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The base's generation config."""
        return generation_config_of(self.companions)

    @property
    def longest_row(self) -> int:
        """The tokens in the longest training row; 0 if the subject is not a run."""
        audit = (read_record(self.home) or {}).get("audit") or {}
        return audit.get("lengths", {}).get("most", 0)

    @cached_property
    def base_has_adapter(self) -> bool:
        """Whether the base's weights come with an adapter, which other commands and programs then load too."""
        return self.source.file(ADAPTER_FILES[0], trusts_cache=True) is not None

    @cached_property
    def base(self) -> BaseWeights:
        return self._base_of(self.source)

    def _base_of(self, source: ModelSource) -> BaseWeights:
        storage = replace(self.trained.storage, quantize=self.quantization)
        return BaseWeights(source, storage, self.recipe.kernels == "reference", self._with_towers)

    @cached_property
    def merge(self) -> Merge:
        return Merge(self.base, self.lora)

    @cached_property
    def trained_weights(self) -> set[str]:
        """The names of the weights that training may have changed, which an export rounds stochastically."""
        if self.trained.is_full_run:
            return {*text_parameters(model := self.source.meta_model()), *tower_parameters(model)}
        return {*self.lora.adapted_weights(), *(f"{name}.weight" for name in self.merge.rows), *self.merge.full}

    def merged_config(self) -> ModelConfig:
        """The base's config, with any new tokens, and untied if the head no longer equals the embedding."""
        return self.merge.config(self.source.config)

    def expected(self, deltas: Mapping[str, WeightDelta]) -> dict[str, Blockwise]:
        """Every weight of the trained model, tied ones included, computed without `merge` so as to check it."""
        base = self.base.tensors(self.lora.tokens)
        return {name: deltas[name].on(tensor) if name in deltas else tensor for name, tensor in base.items()}

    @cached_property
    def reference(self) -> Reference:
        """The trained model's predictions. The first use loads the model as training did, and frees it again."""
        if not (self.lora.modules or self.is_quantized):
            ids = probe_ids(self.trained, self.lora)
            return Reference(ids, self._predict_from_disk(ids, {}), {}, image=self.image_probe)
        loaded = record_reference(self.trained, self.lora, self.image_probe)
        if self.quantization == self.trained.storage.quantize:
            return loaded
        predicted = self._predict_from_disk(loaded.ids, loaded.deltas)
        drift = kl_divergence(loaded.log_probabilities, predicted)
        return replace(loaded, log_probabilities=predicted, is_rounded=False, drift=drift)

    def _predict_from_disk(self, ids: list[int], deltas: Mapping[str, WeightDelta]) -> Tensor:
        device = self.trained.storage.device
        model = empty_model(self.source, self.merged_config(), device)
        read_on_demand(model, self.expected(deltas), device)
        return log_probabilities(model, ids, device, self.image_probe)
