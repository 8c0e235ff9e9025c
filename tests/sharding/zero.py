"""DeepSpeed's configs and engines. DeepSpeed is imported only in the two processes, and only by tests that need it."""

import copy
import functools
from unittest import mock

import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from tests.sharding.common import LEARNING_RATE, train

ZERO3 = {
    "zero_optimization": {"stage": 3, "overlap_comm": True, "contiguous_gradients": True},
    "train_micro_batch_size_per_gpu": 1,
}
# The default buckets take gigabytes.
_SMALL = {"reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
ZERO2 = ZERO3 | {"zero_optimization": {"stage": 2} | _SMALL}
# It partitions a tiny model's parameters too.
ZERO3_OF_ALL = ZERO3 | {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0} | _SMALL}
AS_PLAIN_SGD = {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}


@functools.cache
def deepspeed():
    import deepspeed

    # On a CPU it would compile an all-reduce over shared memory. Without one it uses gloo's.
    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        deepspeed.init_distributed("gloo")
    return deepspeed


def engine_of(model, config):
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], LEARNING_RATE)
    return deepspeed().initialize(model=model, optimizer=optimizer, config=copy.deepcopy(config) | AS_PLAIN_SGD)[0]


def train_engine(engine, schedule=None):
    def update(loss):
        engine.backward(loss)
        engine.step()

    return train(engine, schedule, update)


def partitioned_on_loading(folder, config=ZERO3_OF_ALL):
    """While such a config exists, as it does after `TrainingArguments`, transformers loads under `zero.Init`."""
    deepspeed()
    held = HfDeepSpeedConfig(copy.deepcopy(config))
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if "bf16" in held.config else "auto")
    finally:
        unset_hf_deepspeed_config()
    assert all(x.numel() == 0 for x in model.parameters())
    return model
