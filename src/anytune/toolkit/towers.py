"""A model from `anytune.load` has no towers, and still saves as a whole checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from anytune.models.loading.source import ModelSource, find_model
from anytune.models.loading.stored import complete_checkpoint
from anytune.models.towers import absent_towers
from anytune.nn.instances import extend
from anytune.toolkit.contents import has_pefts


class _SavesTowers:
    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        if is_main_process and not has_pefts(self):
            towers = {
                key: read() for key, read in complete_checkpoint(find_model(*self.towers_from)).tower_tensors().items()
            }
            state_dict = {**towers, **(self.state_dict() if state_dict is None else state_dict)}
        super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]


def keep_towers_when_saved(model: Any, source: ModelSource) -> None:
    if absent_towers(model):
        model.towers_from = source.name, source.commit, source.trust_remote_code
        extend(model, _SavesTowers)
