"""The process in which anytune races, with its default flags but for those of the workload."""

import json
import math
import sys
import tempfile
from pathlib import Path

from anytune.hardware.precision import dtype_name, planned_arithmetic
from anytune.models.linears import compute_of
from anytune.models.loading.source import quiet_transformers
from anytune.models.vision import known_vision
from anytune.training.prepare import prepare
from anytune.training.trainer import Trainer
from benchmarks.turns import Turns
from benchmarks.workload import Workload


def train(workload: Workload, turns: Turns) -> None:
    with tempfile.TemporaryDirectory() as out, quiet_transformers():
        checked = workload.checked_job(out)
        with planned_arithmetic(checked.device):
            ready = prepare(checked)
            memory, network = ready.stepper.workspace.memory, ready.stepper.network
            if workload.feature_cache:
                # XDG_CACHE_HOME would also move the self-tests' results and the downloaded models.
                known_vision(network.model).cache._folder = Path(workload.feature_cache)
            precision = "int16" if compute_of(network.model).int16 else dtype_name(network.dtype)
            facts = {"predicted_bytes": memory.peak_bytes, "plan": memory.summary, "precision": precision}
            turns.start(str(checked.device.torch_device), ["torch", "transformers"], **facts)
            for metrics in Trainer(ready.stepper, ready.objective, ready.schedule).steps():
                turns.end_step(
                    math.nan if metrics["loss"] is None else metrics["loss"], metrics.get("completion_tokens")
                )


if __name__ == "__main__":
    train(Workload(**json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))), Turns())
