"""The trained model that an export must equal."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from anytune.models.lora import Lora
from anytune.models.vocabulary import is_tied
from anytune.nn.linear import AdaptableLinear
from anytune.nn.token_rows import token_adapter_of
from anytune.training.inference import Trained


class Subject:
    def __init__(self, name: str, overrides: Mapping[str, Any]) -> None:
        self.trained = trained = Trained(name, overrides)
        self.name, self.source, self.encoder, self.recipe = name, trained.source, trained.encoder, trained.recipe
        # It has no modules if the subject is a plain model.
        self.lora = trained.adapter.lora if trained.adapter else Lora()

    def merged_config(self) -> Any:
        """With the vocabulary as it has grown, and the head untied if it no longer is the embedding."""
        model = self.trained.network().model
        config = copy.deepcopy(model.config)
        config.tie_word_embeddings = is_tied(model) and not model.get_output_embeddings().is_adapted
        return config

    def merged_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each weight by transformers' name, one at a time, in fp32 on the CPU. A tied head is left out."""
        model = self.trained.network().model
        for name, parameter in self.source.skeleton().named_parameters(remove_duplicate=False):
            owner, _, kind = name.rpartition(".")
            module = model.get_submodule(owner)
            if module is model.get_output_embeddings() and kind == "weight":
                if self.merged_config().tie_word_embeddings:
                    continue
            weight = getattr(module, kind)
            if kind == "weight" and isinstance(module, AdaptableLinear):
                weight = module.base_weight()
                if not isinstance(weight, Tensor):
                    weight = weight.decode_into(torch.empty(parameter.shape, device=weight.device))
            weight = weight.detach().to("cpu", torch.float32, copy=True)
            if kind == "weight" and (rows := token_adapter_of(module)) is not None:
                weight[rows.ids.cpu()] = rows.trainable_tokens_delta.detach().cpu()
            if kind == "weight" and (matrices := self.lora.modules.get(owner)) is not None:
                weight.addmm_(matrices.b.float(), matrices.a.float(), alpha=self.lora.scale(matrices))
            yield name, weight.T if kind == "weight" and getattr(module, "transposed", False) else weight
