"""The library, with adapters that PEFT wrote with rows for single tokens."""

import copy
import json

import pytest
import torch

import anytune
from anytune.errors import InputError
from tests import new_tokens, oracle
from tests.new_tokens import BASE, CLOSE, GROWN, OPEN, UNUSED, logits
from tests.tiers import full
from tests.tiny import relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = [OPEN, UNUSED, CLOSE]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return new_tokens.save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def adapter(base, tmp_path):
    return new_tokens.save_adapter(base, tmp_path / "adapter", IDS)


def change_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


@pytest.mark.parametrize("model", [{"tie_word_embeddings": True}, full({"family": "phi"})], ids=["tied", "untied"])
def test_added_rows_that_peft_left_frozen_are_read_and_written_again(tmp_path, model):
    folder = new_tokens.save_model(tmp_path / "model", **model)
    adapter = new_tokens.save_adapter(folder, tmp_path / "adapter", [OPEN])
    ours, _ = anytune.load(adapter, precision="fp32")
    ours.save_pretrained(again := tmp_path / "again")
    expected = logits(new_tokens.adapted_model(folder, adapter))
    for loaded in (ours, new_tokens.adapted_model(folder, again), anytune.load(again, precision="fp32")[0]):
        assert relative_error(logits(loaded), expected) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", full("fp16")])
def test_another_loop_gets_pefts_gradients_also_from_a_copy(base, adapter, precision):
    ours = copy.deepcopy(anytune.load(adapter, precision=precision, device="cpu")[0]).train()
    theirs, input_ids = new_tokens.adapted_model(base, adapter), torch.tensor([[OPEN, 9, 70, CLOSE, OPEN, 33, CLOSE]])
    for model in (ours, theirs):
        model(input_ids=input_ids, labels=input_ids).loss.backward()
    assert_same_gradients(ours, theirs, TOLERANCES[precision])


def test_another_adapter_takes_the_rows_away(base, adapter, tmp_path):
    ours, _ = anytune.load(adapter, precision="fp32", device="cpu")
    with pytest.raises(InputError, match="Resizing would drop"):
        ours.resize_token_embeddings(GROWN + 1)
    anytune.load_adapter(ours, plain := oracle.save_adapter(base, tmp_path / "plain"))
    theirs, input_ids = oracle.adapted_model(base, plain), torch.tensor([[4, 5, 6]])
    assert ours.config.vocab_size == BASE and oracle.trainable(ours).keys() == oracle.trainable(theirs).keys()
    assert relative_error(ours(input_ids).logits, theirs(input_ids).logits) < 1e-5


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([OPEN, OPEN, CLOSE], "not distinct ids"),
        ([-1, OPEN, CLOSE], "not distinct ids"),
        ({"wte": IDS}, "not distinct ids"),
        ([OPEN], "misshapen"),
        ([OPEN, CLOSE, 10**12], "fits neither"),
    ],
)
def test_damaged_indices_are_refused(adapter, indices, message):
    change_config(adapter, trainable_token_indices=indices)
    with pytest.raises(InputError, match=message):
        anytune.load(adapter)


def test_another_base_is_refused(base, adapter, tmp_path):
    def change(model):
        model.lm_head.weight.neg_()

    with pytest.raises(InputError, match="not this model's"):
        anytune.load_adapter(
            oracle.base_model(new_tokens.save_model(tmp_path / "other", tie_word_embeddings=True, change=change)),
            adapter,
        )
    # With LoRA on a tied head, PEFT stores no whole table.
    rows_only = new_tokens.save_adapter(base, tmp_path / "rows", [CLOSE], ["lm_head"])
    with pytest.raises(InputError, match="does not bring all the rest"):
        anytune.load(rows_only)


def test_load_adds_the_stop_tokens_of_the_folder(adapter):
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [CLOSE, 2]}))
    assert anytune.load(adapter)[0].generation_config.eos_token_id == [2, CLOSE]
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": "<|close|>"}))
    with pytest.raises(InputError, match="list of token ids"):
        anytune.load(adapter)
