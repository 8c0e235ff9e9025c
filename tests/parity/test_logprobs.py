"""`anytune.logprobs`, its gradients and its reference policies, against transformers + PEFT running each row alone."""

import copy
import functools
import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

import anytune
from anytune.data.examples import Example
from tests import methods, mixtures, multimodal, new_tokens, oracle, tiny
from tests.families import FUSED, NEWER, TARGETS, linear_targets, long_rope
from tests.parity.compare import SIXTEEN_BITS, assert_same_logprobs, row_logprobs, weighted_sum
from tests.parity.test_own_layers import FAMILIES
from tests.tiers import tiered
from tests.tiny import own_code_calls, random_tree, relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, gradients

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

ROWS = [
    Example("a prompt that is trained too", [5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 9, 10]),
    Example("another answer", [5, 6, 7, 8, 20, 21, 22], [-100, -100, 7, -100, 20, 21, 22]),
    Example("ends inside the first", [5, 6, 7], [-100, 6, 7]),
    Example("a copy with other labels", [5, 6, 7, 8, 9, 10], [-100, -100, -100, -100, 9, -100]),
    Example("no label", [5, 6, 30], [-100] * 3),
    Example("one token", [5], [5]),
    Example("labels that are not its tokens", [40, 41, 42], [-100, 50, 51]),
    *random_tree(random.Random(0)),
]


def logprobs(model, rows=ROWS, **keys):
    return anytune.logprobs(model, [row.input_ids for row in rows], [row.labels for row in rows], **keys)


def load(name, device, **keys):
    return anytune.load(name, **{"precision": "fp32", "device": str(device)} | keys)[0]


def assert_alike(ours, theirs, rows=ROWS):
    """The log-probabilities, and the gradients of a sum in which each has its own weight."""
    found, expected = logprobs(ours, rows), row_logprobs(theirs, rows)
    assert_same_logprobs(found, expected)
    for values in (found, expected):
        weighted_sum(values).backward()
    expected = gradients(theirs)
    assert gradients(ours).keys() == expected.keys()
    for name, grad in gradients(ours).items():
        assert relative_error(oracle.laid_out_as(expected[name], grad), expected[name]) <= 1e-4, name


def embedded_tokens(model, run):
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].shape)):
        run()
    return sizes


@pytest.fixture
def adapter(model_folder, tmp_path):
    return oracle.save_adapter(model_folder(), tmp_path / "adapter")


def test_each_shared_token_is_computed_once_and_no_logits_are_made(model_folder, adapter, device):
    ours, outputs = load(adapter, device), []
    ours.register_forward_hook(lambda _, __, output: outputs.append(output.logits.shape))
    with own_code_calls(ours, "self_attn", "mlp") as own_calls:
        assert_alike(ours, oracle.adapted_model(model_folder(), adapter))
    assert own_calls == [] and outputs == [(1, 1, tiny.VOCABULARY)]
    # 5 6 7 8 9, and 20 21. The last token of a row predicts nothing.
    assert embedded_tokens(ours, lambda: logprobs(ours, ROWS[:6])) == [(1, 7)]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if isinstance(result := op(*args, **kwargs or {}), torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_no_tensor_grows_with_tokens_times_vocabulary(model_folder):
    model = anytune.add_lora(load(model_folder(vocab_size=4000), "cpu"), rank=2)
    rows = torch.randint(3, 4000, (24, 64), generator=torch.Generator().manual_seed(0))
    with LargestTensor() as largest:
        torch.cat(anytune.logprobs(model, rows, rows)).sum().backward()
    assert 4000 < largest.size <= rows.numel() * 4000 / 4


def test_gradients_add_up_over_calls_and_backward_passes_after_inference_mode(model_folder, adapter, device):
    ours, theirs, rows = load(adapter, device).train(), oracle.adapted_model(model_folder(), adapter), ROWS[:7]
    with torch.inference_mode():
        assert_same_logprobs(logprobs(ours, rows), expected := row_logprobs(theirs, rows))
    loss = weighted_sum(logprobs(ours, rows[:2]) + logprobs(ours, rows[2:]))
    loss.backward(retain_graph=True)
    loss.backward()
    (2 * weighted_sum(row_logprobs(theirs, rows))).backward()
    assert_same_gradients(ours, theirs)
    move_adapter(ours)
    assert_same_logprobs(logprobs(copy.deepcopy(ours), rows, adapter="start"), expected)


_DYNAMIC = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}
# The model, and the number of rows in each of its forward passes.
MODELS = {
    "a soft cap and a window": (FUSED["gemma2"], 1),
    "scaled logits": (FUSED["granite"], 1),
    "rope by length": (long_rope(16), 1),
    "a hybrid": (NEWER["qwen3_5"], 1),
    "shared keys and side inputs": (NEWER["gemma4"], 1),
    "padded": ({"family": "cohere", **FAMILIES["cohere"]}, len(ROWS)),
    "single rows": ({"family": "olmo", **_DYNAMIC}, 1),
}


@pytest.mark.parametrize("name", tiered(MODELS, quick=["a soft cap and a window", "padded"], rest="slow"))
def test_families(model_folder, tmp_path, device, name):
    config, batch_size = MODELS[name]
    base = model_folder(**config)
    adapter = oracle.save_adapter(base, tmp_path, linear_targets(config) if config in NEWER.values() else TARGETS)
    assert_alike(ours := load(adapter, device), oracle.adapted_model(base, adapter))
    assert {rows for rows, _ in embedded_tokens(ours, lambda: logprobs(ours))} == {batch_size}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_text_decoder_inside_a_multimodal_wrapper(tmp_path, device, kind):
    base = multimodal.save(kind, tmp_path / "base")
    with torch.no_grad():
        assert_same_logprobs(logprobs(load(base, device), ROWS[:7]), row_logprobs(multimodal.loaded(base), ROWS[:7]))


@pytest.mark.parametrize("cause", ["reference kernels", "a hook on the head", "a hook in a layer"])
def test_the_models_own_code_runs_where_it_must(model_folder, adapter, device, cause):
    ours = load(adapter, device, kernels="reference" if cause == "reference kernels" else "auto")
    theirs = oracle.adapted_model(model_folder(), adapter)
    for model in (ours, theirs.get_base_model()):
        if cause == "a hook on the head":
            model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
        elif cause == "a hook in a layer":
            model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y * 2)
    assert_alike(ours, theirs)


def test_a_peft_model_after_speed_up(model_folder, adapter, device):
    ours, theirs = (oracle.adapted_model(model_folder(), adapter) for _ in range(2))
    assert_alike(anytune.speed_up(ours.to(device)), theirs)
    with pytest.raises(anytune.InputError, match="disable_adapter"):
        logprobs(ours, adapter="none")
    with ours.disable_adapter():
        assert_same_logprobs(logprobs(ours), row_logprobs(oracle.base_model(model_folder()), ROWS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout_around_a_reference_pass(model_folder, tmp_path, device, reentrant):
    adapter = oracle.save_adapter(model_folder(), tmp_path, ["q_proj", "down_proj", "lm_head"])
    model = anytune.add_lora(load(model_folder(), device), dropout=0.5, init_adapter=adapter).train()

    def run():
        model.zero_grad()
        torch.manual_seed(0)
        loss = weighted_sum(logprobs(model))
        reference = logprobs(model, adapter="start")
        loss.backward()
        return gradients(model), reference

    expected, reference = run()
    assert_same_logprobs(reference, row_logprobs(oracle.adapted_model(model_folder(), adapter), ROWS))
    oracle.set_checkpointing(model, True, use_reentrant=reentrant)
    run()
    assert_same_gradients(model, expected)
    assert model.training


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["q_proj", "lm_head"]], ids=["frozen", "adapted head"])
@pytest.mark.parametrize(("precision", "factor"), [("bf16", 1), ("fp16", 1e-7), ("fp16", 2.0**16)])
def test_16_bits_keep_gradients_of_any_size(model_folder, tmp_path, device, targets, precision, factor):
    tiny.skip_unless_supported(device, SIXTEEN_BITS[precision])
    adapter = oracle.save_adapter(model_folder(), tmp_path, targets)
    ours, theirs = load(adapter, device, precision=precision), oracle.adapted_model(model_folder(), adapter)
    found = logprobs(ours, ROWS[:7])
    assert {row.dtype for row in found} == {torch.float32}
    (weighted_sum(found) * factor).backward()
    weighted_sum(row_logprobs(theirs, ROWS[:7])).backward()
    assert_same_gradients(ours, theirs, TOLERANCES[precision], factor)


@torch.no_grad()
def move_adapter(model):
    for parameter in oracle.trainable(model).values():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)


def assert_switches(ours, start, base, rows=ROWS[:7]):
    """After the adapter has moved, each switch gives its model, and leaves a pending backward as it was."""
    move_adapter(ours)
    ours.zero_grad()
    weighted_sum(current := logprobs(ours, rows)).backward()
    expected = gradients(ours)
    ours.zero_grad()
    pending = weighted_sum(logprobs(ours, rows))
    for which, theirs in (("start", start), ("none", base)):
        found = logprobs(ours, rows, adapter=which)
        assert_same_logprobs(found, row_logprobs(theirs, rows))
        assert not found[0].requires_grad and relative_error(found[0], current[0]) > 1e-3
    pending.backward()
    assert all(torch.equal(grad, expected[name]) for name, grad in gradients(ours).items())
    assert all(map(torch.equal, logprobs(ours, rows), current))


_METHODS = methods.CASES | methods.FOREIGN
_QUICK = ["dora on nf4", "whole tables that were tied"]
_SLOW = ["embedding and head", "all biases", "biases and whole layer norms", "tables that stay tied"]


@pytest.mark.parametrize("name", tiered(_METHODS, quick=_QUICK, slow=_SLOW))
def test_each_method_trains_and_switches(model_folder, tmp_path, device, name):
    case = _METHODS[name]
    base = model_folder(**case.base)
    ours = anytune.load_adapter(load(base, device, quantize=case.quantize), adapter := case.adapter(base, tmp_path))
    assert_alike(ours, start := case.oracle(base, adapter))
    assert_switches(ours, start, oracle.base_model(base, nf4=case.quantize == "nf4"))


def test_adapters_on_experts_and_routers_train_and_switch(model_folder, tmp_path, device):
    base = model_folder(**mixtures.MODELS["gpt_oss"])
    ours = load(adapter := mixtures.adapter("gpt_oss", base, tmp_path), device)
    assert_alike(ours, start := mixtures.loaded_by_peft(base, adapter), ROWS[:7])
    assert_switches(ours, start, oracle.base_model(base))


def test_token_rows_train_and_switch(tmp_path, device):
    base = new_tokens.save_model(tmp_path / "base", vocab_size=new_tokens.GROWN, tie_word_embeddings=True)
    adapter = new_tokens.save_adapter(base, tmp_path / "adapter", [6, 20, 50])
    assert_alike(ours := load(adapter, device), start := new_tokens.adapted_model(base, adapter), ROWS[:7])
    assert_switches(ours, start, oracle.base_model(base))


@pytest.mark.slow
def test_without_its_adapter_a_grown_vocabulary_keeps_the_bases_rows(model_folder, tmp_path, device):
    grown = oracle.base_model(model_folder())
    grown.resize_token_embeddings(tiny.VOCABULARY + 2)
    start = get_peft_model(grown, LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]))
    # Only the base's own rows move, so PEFT's original tables are what the bare base should have.
    for name, weight in oracle.trainable(start).items():
        weight.data[: tiny.VOCABULARY if "lora" not in name else 0] += 0.1
    start.save_pretrained(tmp_path, save_embedding_layers=False)
    bare = copy.deepcopy(start)
    with bare.disable_adapter():
        assert_switches(anytune.load_adapter(load(model_folder(), device), tmp_path), start.eval(), bare.eval())


@pytest.mark.parametrize("keys", [{"modules_to_save": "lm_head,norm"}, {"method": "dora"}], ids=str)
def test_a_new_adapter_starts_at_its_base(model_folder, device, keys):
    folder = model_folder(dtype=torch.bfloat16, tie_word_embeddings=True)
    base = oracle.base_model(folder)
    assert_switches(anytune.add_lora(load(folder, device), rank=2, **keys), base, base)


def test_loftq_starts_away_from_its_base(model_folder, tmp_path, device):
    ours = anytune.add_lora(load(model_folder(), device, quantize="nf4"), rank=4, init="loftq")
    anytune.save_adapter(ours, tmp_path)
    start, base = oracle.adapted_model(model_folder(), tmp_path, nf4=True), oracle.base_model(model_folder(), nf4=True)
    assert relative_error(row_logprobs(start, ROWS)[0], row_logprobs(base, ROWS)[0]) > 1e-3
    assert_switches(ours, start, base)


def test_the_start_is_that_of_the_adapter_that_was_put_on_last(model_folder, tmp_path, device):
    base = model_folder()
    first, second = (oracle.save_adapter(base, tmp_path / str(r), r=r, modules_to_save=["lm_head"]) for r in (2, 3))
    ours = anytune.load_adapter(load(first, device), second)
    assert_switches(ours, oracle.adapted_model(base, second), oracle.base_model(base))


def test_a_full_fine_tune_has_gradients_but_no_reference(model_folder, device):
    ours, theirs = (oracle.base_model(model_folder(attention_bias=True)) for _ in range(2))
    assert_alike(anytune.speed_up(ours.to(device)), theirs)
    with pytest.raises(anytune.InputError, match=r"starting value of 'model\.embed_tokens\.weight'.*second model"):
        logprobs(ours, adapter="start")


def test_rows_may_be_tensors_and_need_no_gradients(adapter, device):
    model = load(adapter, device)
    with torch.no_grad():
        input_ids, labels = ([torch.tensor(getattr(row, x)) for row in ROWS] for x in ("input_ids", "labels"))
        found = anytune.logprobs(model, input_ids, labels)
    assert_same_logprobs(found, logprobs(model))
    assert not any(row.requires_grad for row in found) and anytune.logprobs(model, [], []) == []
    (nothing,) = anytune.logprobs(model, [[5, 6]], [[-100, -100]])
    nothing.sum().backward()
    assert nothing.shape == (0,) and not any(grad.any() for grad in gradients(model).values())


@pytest.mark.parametrize("as_array", [torch.tensor, np.array])
def test_an_array_may_be_padded_on_the_right_but_not_on_the_left(model_folder, as_array):
    model = load(model_folder(), "cpu")
    pad = model.generation_config.pad_token_id = 9
    rows = [Example("", [5, 6, 7], [-100, 6, 7]), Example("", [8, 6], [-100, 6])]
    found = anytune.logprobs(model, as_array([[5, 6, 7], [8, 6, pad]]), as_array([[-100, 6, 7], [-100, 6, -100]]))
    assert_same_logprobs(found, row_logprobs(oracle.base_model(model_folder()), rows))
    with pytest.raises(anytune.InputError, match=r"input_ids\[1\] starts with 9, which looks like padding"):
        anytune.logprobs(model, as_array([[5, 6, 7], [pad, 8, 6]]), as_array([[-100, 6, 7], [-100, -100, 6]]))


BAD_ROWS = {
    r"input_ids\[1\] has 257 tokens, but the model's context is 256": ([[5] * 256, [5] * 257],) * 2,
    "labels should be a list of rows.*False, as a mask would": ([[1, 2]], [torch.tensor([False, True])]),
    "input_ids has 2 rows, but labels has 1": ([[1, 2], [3, 4]], [[1, 2]]),
    r"labels\[0\] has 1 values, but input_ids\[0\] has 2.*unshifted": ([[1, 2]], [[2]]),
    r"input_ids\[1\] is empty": ([[1], []], [[1], []]),
    r"input_ids\[0\] has 331, which is none of the 331 token ids": ([[1, 331]], [[1, 2]]),
    r"input_ids\[0\] has -100": ([[1, -100]], [[1, 2]]),
    r"labels\[0\] has -1, which is neither -100 nor": ([[1, 2]], [[1, -1]]),
    "input_ids should be a list of rows.*'int' object is not iterable": ([1, 2], [1, 2]),
    "labels should be a list of rows.*'float'": ([[1, 2]], [torch.ones(2)]),
    "input_ids should be a list of rows.*'str'": (["a text"], [[1]]),
}


def test_bad_input_is_refused(model_folder):
    model = load(model_folder(), "cpu")
    for message, (input_ids, labels) in BAD_ROWS.items():
        with pytest.raises(anytune.InputError, match=message):
            anytune.logprobs(model, input_ids, labels)
    with pytest.raises(anytune.InputError, match="adapter is 'base', but should be 'current', 'start' or 'none'"):
        logprobs(model, adapter="base")
    with pytest.raises(anytune.InputError, match="load, add_lora or speed_up"):
        logprobs(oracle.base_model(model_folder()))


def test_the_dpo_example_learns_what_peft_does(model_folder, tmp_path, device, monkeypatch, capsys):
    example, add_lora = Path(__file__).parents[2] / "examples" / "dpo.py", anytune.add_lora

    def add_and_save(model, **keys):
        anytune.save_adapter(add_lora(model, **keys), tmp_path / "start")
        return model

    monkeypatch.setattr(anytune, "load", functools.partial(anytune.load, precision="fp32", device=str(device)))
    monkeypatch.setattr(anytune, "add_lora", add_and_save)
    monkeypatch.setattr("sys.argv", [example.name, str(model_folder()), str(tmp_path / "trained")])
    names = runpy.run_path(str(example))
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]

    rows = [Example("", *row) for row in zip(names["input_ids"], names["labels"], strict=True)]
    # Adam magnifies the rounding of a gradient near zero, so an oracle in fp32 would use up a third of the tolerance.
    theirs, expected = oracle.adapted_model(model_folder(), tmp_path / "start").double(), []
    optimizer = torch.optim.AdamW(oracle.trainable(theirs).values(), lr=names["optimizer"].defaults["lr"])
    reference = [row.sum().detach() for row in row_logprobs(oracle.base_model(model_folder()).double(), rows)]
    for _ in range(10):
        rewards = names["beta"] * (
            torch.stack([row.sum() for row in row_logprobs(theirs, rows)]) - torch.stack(reference)
        )
        (loss := F.softplus(rewards[1::2] - rewards[::2]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-4) and losses[-1] < losses[0] - 0.1
    trained = oracle.trainable(oracle.adapted_model(model_folder(), tmp_path / "trained"))
    errors = [relative_error(trained[name], weight) for name, weight in oracle.trainable(theirs).items()]
    print(f"losses off by {(torch.tensor(losses) - torch.tensor(expected)).abs().max():.1e}")
    print(f"the adapter off by {max(errors):.1e}")
    assert max(errors) <= 1e-4
    assert len(example.read_text(encoding="utf-8").splitlines()) < 50
