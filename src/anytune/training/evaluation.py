"""Loss on rows that are not trained on."""

from collections.abc import Sequence

import torch

from anytune.data.batching import collate, micro_batches
from anytune.data.encoder import Example
from anytune.models.network import Network


@torch.no_grad()
def mean_loss(network: Network, examples: Sequence[Example], token_budget: int) -> float:
    """The mean over all targets, with dropout off."""
    network.model.eval()
    device = network.model.get_input_embeddings().weight.device
    groups = micro_batches(examples, token_budget, network.packing)
    sums = torch.stack([network.summed_loss(collate(group, device)) for group in groups]).tolist()
    return sum(sums) / sum(example.target_count for example in examples)
