"""Loss on rows that are not trained on."""

import math
from collections.abc import Sequence

import torch

from anytune.data.batching import collate, micro_batches
from anytune.data.encoder import Example
from anytune.models.network import Network
from anytune.models.overflow import widen


@torch.no_grad()
def mean_loss(network: Network, examples: Sequence[Example], token_budget: int) -> float:
    """The mean over all targets, with dropout off."""
    network.model.eval()
    device = network.model.get_input_embeddings().weight.device
    groups = micro_batches(examples, token_budget, network.packing)
    sums = torch.stack([network.summed_loss(collate(group, device)) for group in groups]).tolist()
    if not math.isfinite(sum(sums)) and widen(network.model):
        return mean_loss(network, examples, max(token_budget // 2, 1))
    return sum(sums) / sum(example.target_count for example in examples)
