"""The trained model that an export must equal."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from anytune.data.chat.named import without_default_system
from anytune.data.encoder import Encoder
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
from anytune.models.adapters.full_weights import text_parameters
from anytune.models.adapters.lora import Lora
from anytune.models.loading.companion_files import generation_config_of
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise
from anytune.notices import notify
from anytune.runs.record import ADAPTER_FILES, read_record


class ExportSubject:
    """Reading it checks everything but the weights, and it never keeps them.

    The base of a QLoRA adapter is its quantised weights, decoded. If `overrides` names a model, or sets `quantize` to
    "none", it is that model's own weights instead, unless they also set `quantize` to a format.
    A model that is stored in 4 bits has only those.
    """

    def __init__(self, name: str, overrides: Mapping[str, Any], with_towers: bool = False) -> None:
        self._with_towers = with_towers
        as_trained = {key: value for key, value in overrides.items() if (key, value) != ("quantize", "none")}
        self.trained = trained = TrainedModel(name, as_trained)
        self.name, self.source, self.encoder, self.recipe = name, trained.source, trained.encoder, trained.recipe
        # The second has its tokenizer and its recipe.
        self.folder, self.home = trained.folder, trained.home
        if self.recipe.system is not None:
            self.encoder = Encoder(without_default_system(self.encoder.tokenizer), self.encoder.template_name)
        # It has no modules if the subject is a plain model.
        self.lora = trained.adapter.lora if trained.adapter else Lora()
        # The `quantize` key that gives the export's base.
        asked = overrides.get("quantize", "none" if "model" in overrides else self.recipe.quantize)
        self.quantize = self.source.quantize_for(asked)
        # The format that its linear weights are decoded from, or "none".
        self.kind = self.source.quantization or self.quantize
        if self.source.quantization and overrides.get("quantize") == "none":
            notify(f"'{self.source.name}' has only {self.kind.upper()} weights. --base can name the unquantised model.")

    @property
    def decodes(self) -> bool:
        return self.kind != "none"

    @property
    def vocabulary(self) -> int:
        """With any tokens that the adapter added."""
        return self.lora.tokens.vocabulary_on(self.source.meta_model())

    @cached_property
    def companions(self) -> ModelSource:
        """Where the base's licence, code and settings are read. A full fine-tune's checkpoint has them in its run."""
        return replace(self.source, name=str(self.home.resolve())) if self.trained.is_full_run else self.source

    @cached_property
    def generation_config(self) -> Any:
        """The base's."""
        return generation_config_of(self.companions)

    @cached_property
    def audit(self) -> dict[str, Any]:
        """What the run recorded of its rows; empty if the subject is no run."""
        return (read_record(self.home) or {}).get("audit") or {}

    @property
    def longest_row(self) -> int:
        """The tokens in the longest training row; 0 if no run says."""
        return self.audit.get("lengths", {}).get("most", 0)

    @cached_property
    def base_has_adapter(self) -> bool:
        """Whether the base's weights come with an adapter, which other commands and programs then load too."""
        return self.source.file(ADAPTER_FILES[0], trusts_cache=True) is not None

    @cached_property
    def base(self) -> BaseWeights:
        storage = replace(self.trained.storage, quantize=self.kind)
        return BaseWeights(self.source, storage, self.recipe.kernels == "reference", self._with_towers)

    @cached_property
    def merge(self) -> Merge:
        return Merge(self.base, self.lora)

    @cached_property
    def trained_weights(self) -> set[str]:
        """The names of all that training may have moved, which an export rounds by chance."""
        if self.trained.is_full_run:
            return set(text_parameters(self.source.meta_model()))
        return {*self.lora.adapted_weights(), *(f"{name}.weight" for name in self.merge.rows), *self.merge.whole}

    def merged_config(self) -> Any:
        """With the vocabulary as it has grown, and the head untied if it no longer is the embedding."""
        return self.merge.config(self.source.config)

    def expected(self, changes: Mapping[str, WeightDelta]) -> dict[str, Blockwise]:
        """Every weight of the trained model, the tied ones too."""
        base = self.base.tensors(self.lora.tokens)
        return {name: changes[name].on(tensor) if name in changes else tensor for name, tensor in base.items()}

    @cached_property
    def reference(self) -> Reference:
        """The first use loads the model as training did, and lets it go again."""
        if not (self.lora.modules or self.decodes):
            ids = probe_ids(self.trained, self.lora)
            return Reference(ids, self._streamed(ids, {}), {})
        loaded = record_reference(self.trained, self.lora)
        if self.kind == self.trained.storage.quantize:
            return loaded
        predicted = self._streamed(loaded.ids, loaded.changes)
        drift = kl_divergence(loaded.log_probabilities, predicted)
        return replace(loaded, log_probabilities=predicted, is_rounded=False, drift=drift)

    def _streamed(self, ids: list[int], changes: Mapping[str, WeightDelta]) -> Tensor:
        device = self.trained.storage.device
        model = empty_model(self.source, self.merged_config(), device)
        read_on_demand(model, self.expected(changes), device)
        return log_probabilities(model, ids, device)
