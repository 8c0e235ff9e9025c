import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.limit import necessary_flops
from tests import oracle, tiny
from tests.parity.compare import prepare


def test_necessary_flops_are_those_that_torch_counts_for_peft(recipe, tmp_path):
    job = prepare(recipe, data=[{"text": " ".join(tiny.WORDS)}]).job
    (row,) = job.splits.training
    model = oracle.adapted_model(recipe["model"], oracle.save_adapter(recipe["model"], tmp_path / "start"))
    embedded = model.get_input_embeddings()(torch.tensor([row.input_ids])).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embedded, logits_to_keep=row.target_count).logits.sum().backward()
    # Eager attention also computes the pairs that its mask hides.
    hidden_pairs = len(row) * (len(row) - 1) // 2
    wasted = 12 * hidden_pairs * model.config.hidden_size * model.config.num_hidden_layers
    # RoPE's angles are a small matmul in some releases of transformers.
    assert necessary_flops(job, [row]) == pytest.approx(counter.get_total_flops() - wasted, rel=1e-3)


@pytest.mark.slow
def test_the_race_runs_and_all_trainers_learn_the_same(recipe):
    flags = ["--model", recipe["model"], "--data", recipe["data"], "--batch-size", "2", "--steps", "2"]
    command = [sys.executable, "-m", "benchmarks.race", *flags, "--device", "cpu", "--speed-up"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    ours, theirs, sped_up = (list(map(float, losses)) for losses in re.findall(r"% +([\d.]+) +([\d.]+)\n", output))
    assert ours == pytest.approx(theirs, rel=1e-2) == sped_up and "Ratio:" in output
