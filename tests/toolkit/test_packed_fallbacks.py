"""Packed rows in a recurrent model's own layers, against an untouched copy that runs each row alone."""

import pytest
import torch
import torch.nn.functional as F

import anytune
from benchmarks.tiny_models import save_tiny
from tests import oracle
from tests.families import NEWER
from tests.tiers import grid
from tests.tiny import own_code_calls, relative_error
from tests.toolkit.common import batch, token_ids
from tests.toolkit.test_newer_families_in_own_loops import assert_alike, newer_pair

LENGTHS = (19, 7, 17, 2)
IDS = token_ids(1, sum(LENGTHS)) % 90 + 5
NUMBERS = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))[None]
PLACES = torch.cat([torch.arange(length) for length in LENGTHS])[None]
SEES = (NUMBERS.T == NUMBERS).tril()[None, None]
MARKS = {
    "position_ids": {"position_ids": PLACES},
    "four axes": {"position_ids": PLACES.expand(4, -1, -1)},
    "seq_idx": {"seq_idx": NUMBERS.int()},
    "cu_seq_lens_q": {"cu_seq_lens_q": F.pad(torch.tensor(LENGTHS).cumsum(0), (1, 0))},
    "a boolean mask": {"attention_mask": SEES, "position_ids": PLACES},
    "an added mask": {"attention_mask": torch.where(SEES, 0, torch.finfo().min)},
}


def alone(model, **options):
    return [model(input_ids=row, use_cache=False, **options) for row in IDS.split(LENGTHS, dim=1)]


def assert_same_logits(output, rows):
    assert relative_error(output.logits, torch.cat([row.logits for row in rows], dim=1)) < 1e-4


@grid(marks=MARKS, quick=["position_ids"])
def test_every_output_is_that_of_the_rows_alone(model_folder, marks):
    fast, untouched = newer_pair(model_folder, "qwen3_5_moe")
    asked = {"output_hidden_states": True, "output_attentions": True}
    # transformers' own balancing loss takes no 4-D mask.
    asked["output_router_logits"] = "mask" not in marks
    output, rows = fast.eval()(input_ids=IDS, **asked, **MARKS[marks]), alone(untouched.eval(), **asked)
    assert_same_logits(output, rows)
    for name, axis in [("hidden_states", 1)] + [("router_logits", 0)] * asked["output_router_logits"]:
        for layer, *of_rows in zip(output[name], *(row[name] for row in rows), strict=True):
            assert relative_error(layer, torch.cat(of_rows, dim=axis)) < 1e-4
    assert relative_error(output.attentions[0][0, 1], torch.block_diag(*(x.attentions[0][0, 1] for x in rows))) < 1e-4


@grid(name=["qwen3_5", "lfm2"], quick=["lfm2"])
def test_gradients_under_checkpointing_with_padding_after_the_packed_rows(model_folder, name):
    rows, (fast, untouched) = batch(LENGTHS), newer_pair(model_folder, name)
    oracle.set_checkpointing(fast, True, use_reentrant=False)
    packed = {key: x[rows["attention_mask"].bool()][None] for key, x in rows.items()} | MARKS["seq_idx"]
    packed = {key: F.pad(x, (0, 3), value=-100 * (key == "labels")) for key, x in packed.items()}
    assert_alike(fast, untouched, rows, packed | {"output_hidden_states": True})


@pytest.mark.parametrize(("is_sharded", "calls"), [(False, 3), (True, 1)])
def test_rows_of_like_length_share_a_call_and_a_sharded_model_makes_one(model_folder, monkeypatch, is_sharded, calls):
    monkeypatch.setattr("anytune.models.entry.is_sharded", lambda _: is_sharded)
    model, _ = anytune.load(model_folder(**NEWER["lfm2"]), kernels="reference", precision="fp32", device="cpu")
    with own_code_calls(model, "self_attn") as own_calls:
        output = model(IDS, position_ids=PLACES)
    assert len(own_calls) == calls
    assert_same_logits(output, alone(model))


@grid(kind=["bamba", "falcon_h1", "jamba", "minimax", "nemotron_h", "recurrent_gemma", "zamba2"], slow=["bamba"])
def test_families_without_fused_layers(tmp_path, kind):
    save_tiny(kind, tmp_path)
    fast, untouched = (oracle.base_model(tmp_path).eval() for _ in range(2))
    assert_same_logits(anytune.speed_up(fast)(input_ids=IDS, position_ids=PLACES), alone(untouched))


def test_what_cannot_be_kept_apart_is_refused(model_folder):
    model, _ = anytune.load(model_folder(**NEWER["lfm2"]), precision="fp32", device="cpu")
    with pytest.raises(anytune.InputError, match=r"asks for a cache.*Pad the rows"):
        model(IDS, position_ids=PLACES, use_cache=True)
    with pytest.raises(anytune.InputError, match="does more than separate causal rows"):
        model(IDS, attention_mask=SEES | SEES.mT)


@grid(kind=["mamba", "rwkv"], quick=["mamba"])
def test_a_model_without_position_ids_is_refused_but_its_decoder_keeps_rows_apart(tmp_path, kind):
    save_tiny(kind, tmp_path)
    model = anytune.speed_up(oracle.base_model(tmp_path).eval())
    with pytest.raises(anytune.InputError, match="takes no position_ids"):
        model(IDS, position_ids=PLACES)
    expected = torch.cat([row[0] for row in alone(model.base_model)], dim=1)
    assert relative_error(model.base_model(IDS, position_ids=PLACES)[0], expected) < 1e-4
