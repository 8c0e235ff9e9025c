"""What token rows ask of a GPU, counted on a simulated one."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from anytune.training.new_tokens import with_room_for_new_tokens
from tests.simulated_gpu import LLAMA_8B, simulated_gpu
from tests.training.test_gpu_path import rows_of


def test_rows_add_no_wait_and_no_gradient_of_a_whole_table():
    sizes, rows, peaks, trained = replace(LLAMA_8B, layers=2), rows_of([300, 200]), [], []
    for added in (0, 2):
        with simulated_gpu("h100") as gpu:
            sizing = gpu.sizing(sizes, rows)
            last = len(sizing.meta_model.get_input_embeddings().weight) - 1 + added
            sizing = replace(sizing, lora=with_room_for_new_tokens(sizing.meta_model, sizing.lora, frozenset({last})))
            stepper = gpu.load(sizes, sizing)
            # It raises on a wait.
            gpu.step(stepper, rows)
            peaks.append(gpu.peak_bytes)
            trained.append(len(stepper.parameters))
    assert trained[1] > trained[0]
    # A whole table is about 1 GiB.
    assert peaks[1] - peaks[0] < 32 << 20
