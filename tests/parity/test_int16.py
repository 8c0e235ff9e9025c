"""int16's gradients, against those of transformers + PEFT in fp32 and beside bf16's."""

import pytest
import torch

from anytune.data.batching import Limits
from anytune.data.examples import Example
from tests import mixtures, oracle, tiny
from tests.families import FUSED, NEWER
from tests.int16 import assert_int16_is_near, gradient_errors, on_x86
from tests.parity.compare import prepare
from tests.tiers import tiered
from tests.toolkit.common import token_ids

pytestmark = on_x86

ROWS = [Example("", ids, ids) for ids in (token_ids(length, seed=length).tolist() for length in (31, 18))]
CHANNELS = [3, 20, 41]


def saved(model, folder):
    """In bf16, so that every precision starts from the same weights."""
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def assert_near(base, tmp_path, **keys):
    assert_int16_is_near(gradient_errors(base, oracle.save_adapter(base, tmp_path / "adapter"), ROWS, **keys))


KINDS = {
    "bf16 weights": ({"dtype": torch.bfloat16}, {}),
    "fp32 weights": ({}, {}),
    "fp16 weights": ({"dtype": torch.float16}, {}),
    "nf4": ({}, {"quantize": "nf4"}),
    "own layers": ({"family": "gpt2", "head_dim": ..., "num_key_value_heads": ...}, {}),
    "soft caps": ({"family": "gemma2"}, {}),
}


@pytest.mark.parametrize("kind", tiered(KINDS, quick=["bf16 weights"], rest="slow"))
def test_every_storage_and_path(model_folder, tmp_path, kind):
    config, keys = KINDS[kind]
    assert_near(model_folder(**config), tmp_path, **keys)


@pytest.mark.slow
def test_experts(model_folder, tmp_path):
    # Every token takes every expert, so that no rounding can send it to another.
    base = model_folder(**mixtures.MODELS["mixtral"], num_experts_per_tok=3)
    assert_int16_is_near(gradient_errors(base, mixtures.adapter("mixtral", base, tmp_path), ROWS))


@pytest.mark.parametrize("size", tiered(["intermediate_size", "hidden_size"], slow=[0]))
def test_a_width_of_14336(tmp_path, size):
    model = tiny.model(**{size: 14_336})
    with torch.no_grad():
        # Outputs keep the size that they have in the narrow model.
        for linear in model.modules():
            if isinstance(linear, torch.nn.Linear) and linear.in_features == 14_336:
                linear.weight /= 16
    assert_near(saved(model, tmp_path / "base"), tmp_path)


def with_large_channels(folder, place, small_weights):
    """A model in which a few channels of some matmuls' inputs are 1,024 times the rest.

    With `small_weights`, the weights that those channels meet are as many times smaller.
    """
    model = tiny.model(hidden_size=192, intermediate_size=320)
    for weight in model.parameters():
        weight.requires_grad_(False).div_(2 if weight.ndim == 2 else 1)
    for layer in model.model.layers:
        mlp, attention = layer.mlp, layer.self_attn
        sources = {
            "attention": (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            "mlp": (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
            "down": (mlp.up_proj, [mlp.down_proj]),
        }
        for source, readers in sources.values() if place == "everywhere" else [sources[place]]:
            source.weight[CHANNELS] *= 1024
            for reader in readers if small_weights else ():
                reader.weight[:, CHANNELS] /= 1024
    return saved(model, folder)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["mlp", "down"])
def test_a_few_channels_a_thousand_times_the_rest(tmp_path, place):
    assert_near(with_large_channels(tmp_path / "base", place, small_weights=False), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["attention", "down", "everywhere"])
def test_such_channels_that_meet_weights_a_thousand_times_smaller(tmp_path, place):
    base = with_large_channels(tmp_path / "base", place, small_weights=True)
    # An adapter on a reader of those channels would drown the weight's product, so only o_proj has one.
    adapter = oracle.save_adapter(base, tmp_path / "adapter", ["o_proj"])
    assert_int16_is_near(gradient_errors(base, adapter, ROWS))


@pytest.mark.slow
def test_a_head_whose_rows_share_a_large_part(tmp_path):
    """As in GPT-2, a few channels are nearly the same in every row, and the last norm magnifies them."""
    model = tiny.model(vocab_size=4096).requires_grad_(False)
    model.lm_head.weight[:, CHANNELS] = model.lm_head.weight[:, CHANNELS] / 256 + 0.25
    model.model.norm.weight[CHANNELS] *= 256
    model.save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    errors = gradient_errors(base, oracle.save_adapter(base, tmp_path / "adapter"), ROWS, ["int16"])
    print(f"int16 is off by {errors['int16']:.4%}")
    assert errors["int16"] < 2e-3


@pytest.mark.full
@pytest.mark.parametrize("name", FUSED | NEWER)
def test_every_fused_family_passes_its_self_test_and_stays_near_fp32(recipe, model_folder, name):
    recipe |= {"model": model_folder(**(FUSED | NEWER)[name])}
    ours, exact = prepare(recipe, precision="int16"), prepare(recipe)
    assert [ours.plan[topic] for topic in ("layers", "head")] == [exact.plan[topic] for topic in ("layers", "head")]
    found, expected = (each.step(1, each.steps[0], 0.0) for each in (ours, exact))
    assert found != expected and found.loss == pytest.approx(expected.loss, rel=1e-3)
    assert found.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)


@pytest.mark.parametrize(
    "keys", tiered([{}, {"quantize": "nf4"}, {"quantize": "int8"}], quick=[0], rest="slow"), ids=str
)
def test_threads_and_micro_batches_change_only_the_rounding(recipe, model_folder, tmp_path, several_threads, keys):
    base = model_folder(hidden_size=96, intermediate_size=640)
    recipe |= keys | {"model": base, "init_adapter": oracle.save_adapter(base, tmp_path / "adapter"), "batch_size": 8}

    def gradient(prepared, threads, tokens):
        torch.set_num_threads(threads)
        prepared.replan(limits=Limits(tokens))
        prepared.step(1, prepared.steps[0], 0.0)
        return torch.cat([x.flatten() for x in prepared.gradients().values()])

    exact, ours = gradient(prepare(recipe), 1, 2048), prepare(recipe, precision="int16")
    whole = gradient(ours, 1, 2048)
    own_error = tiny.relative_error(whole, exact)
    changes = [tiny.relative_error(gradient(ours, *way), whole) for way in ((3, 2048), (1, 1), (2, 150))]
    print(
        f"int16 is {own_error:.1e} from fp32; 3 threads, single rows and both move it by",
        *map("{:.1e}".format, changes),
    )
    # A last bit of fp32 can tip an integer's rounding, so the bound is int16's own error.
    assert 1e-5 < own_error < 1e-2 and max(changes) < own_error
