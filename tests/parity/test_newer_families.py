"""Hybrids, mixtures of experts and Gemma 4 on flat batches, against transformers + PEFT running each row alone."""

import pytest

from tests.families import NEWER
from tests.parity.test_families import fused_pair
from tests.parity.test_same_gradients import SOME, check_trees
from tests.tiny import own_code_calls

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("name", NEWER)
def test_loss_and_gradients_at_each_level_of_recomputation(recipe, model_folder, tmp_path, name, capsys):
    ours, theirs = fused_pair(recipe, model_folder(**NEWER[name]), tmp_path, r".*self_attn\..*proj")
    with own_code_calls(ours.stepper.network.model, "self_attn", "norm", "_proj", "lm_head") as own_calls:
        assert check_trees(ours, theirs, [0], SOME)["held"]
    assert own_calls == [] and "slower" not in capsys.readouterr().err
