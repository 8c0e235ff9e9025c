"""A recomputed layer that keeps attention's output and log-sum-exp."""

import gc
import random
import weakref
from unittest import mock

import pytest
import torch

from anytune.data.batching import Limits
from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.kernels.cpu import attention as c_kernel
from anytune.nn.recompute import Recompute, recomputed
from anytune.ops.attend import choice
from anytune.ops.attend.kept import KeptAttention
from anytune.ops.attend.plain import Scoring
from anytune.ops.layout import Layout
from tests.parity.compare import prepare
from tests.tiers import tiered
from tests.tiny import random_tree, relative_error

CASES = [("C", "rows"), ("C", "prefix"), ("C", "sinks"), ("Triton", "sinks")]
CASES += [(name, case) for name in ("Triton", "varlen_attn", "flash-attn") for case in ("rows", "prefix")]


@pytest.mark.any_device
@pytest.mark.parametrize(("name", "case"), tiered(CASES, quick=CASES[:3], slow=CASES[3:4]))
def test_a_back_end_keeps_its_output_alone_and_gives_the_same_gradients(device, name, case):
    function, why_not = choice._BACKENDS[name]
    dtype = torch.float32 if name == "C" else torch.float16
    if name == "Triton":
        pytest.importorskip("triton")
    elif reason := why_not(describe(device), choice.Need(dtype, 16)) or (name == "C" and device.type != "cpu"):
        pytest.skip(str(reason))
    make, layout = Samples(device, dtype), Layout.of((20, 9), device, (0, 12) if case == "prefix" else ())
    leaves = [make.normal(29, 4, 16).requires_grad_(), make.normal(2, dtype=torch.float32).requires_grad_()]
    leaves, grad = leaves if case == "sinks" else leaves[:1], make.normal(29, 2, 16)

    def gradients(kept):
        scoring, inputs, outputs = Scoring(0.3, sinks=leaves[1] if case == "sinks" else None, kept=kept), [], []

        def layer(x, is_replay):
            inputs.append(weakref.ref((joined := x * 2).untyped_storage()))
            outputs.append((out := function(*joined.split([2, 1, 1], dim=1), layout, scoring)).detach())
            return out.sin()

        out = recomputed(layer, leaves[0], offload=False)
        if name == "Triton":
            # Its interpreter leaves cycles behind.
            gc.collect()
        assert inputs[0]() is None
        # The second pass replays the layer again.
        first, second = (torch.autograd.grad(out, leaves, grad, retain_graph=True) for _ in range(2))
        return [*first, *second], len({x.data_ptr() for x in outputs})

    (expected, runs), (actual, kept_runs) = gradients(None), gradients(KeptAttention())
    assert (runs, kept_runs) == (3, 1)
    # Flash attention's backward sums in no fixed order.
    most = 0 if name in ("C", "Triton") else 2e-3
    assert all(relative_error(*pair) <= most for pair in zip(actual, expected, strict=True))


def test_a_step_has_the_same_bits_runs_attention_once_and_leaves_nothing_behind(recipe):
    ours, rows, results = prepare(recipe, dropout=0.1), random_tree(random.Random(0)), []
    if ours.plan["attention"].value != "C":
        pytest.skip("there is no C kernel")
    ours.step(1, rows, lr=0.01)
    forward, outputs = c_kernel.attention_forward, []

    def watched(*args):
        result = forward(*args)
        outputs.extend(weakref.ref(x.untyped_storage()) for x in result)
        return result

    for attention in range(3):
        ours.replan(limits=Limits(999), recompute=Recompute(mlps=2, layers=2, attention=attention))
        outputs.clear()
        gc.disable()
        try:
            with mock.patch.object(c_kernel, "attention_forward", watched):
                ours.step(2, rows, lr=0.0)
            assert len(outputs) == 2 * (4 - attention) and not any(x() is not None for x in outputs)
        finally:
            gc.enable()
        results.append([x.clone() for x in ours.gradients().values()])
    assert all(torch.equal(first, other) for first, *others in zip(*results, strict=True) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "forward"), [("h100", "_varlen_attn"), ("rtx4090-windows", "attention_forward_kernel")]
)
def test_on_a_simulated_gpu_attention_runs_once_and_takes_what_was_predicted(profile, forward):
    pytest.importorskip("triton")
    from tests.simulated_gpu import QWEN_06B, simulated_gpu
    from tests.training.test_gpu_path import Trainer, rows_of

    with simulated_gpu(profile) as gpu:
        trainer = Trainer(gpu, QWEN_06B, 4)
        for rows in (rows_of([12_000]), rows_of([448] * 16, 1024)):
            limits, peaks = Limits(len(rows[0]) + 448 * (len(rows) - 1)), []
            for attention in (0, 3):
                recompute = Recompute(mlps=4, layers=4, tile=4096, attention=attention)
                names = [event.name for event in trainer.run(rows, recompute, limits)]
                assert names.count(forward) == 8 - attention
                peaks.append(trainer.predicted_and_simulated(rows, recompute, limits))
            predicted, simulated = (more - fewer for fewer, more in zip(*peaks, strict=True))
            assert predicted == pytest.approx(simulated, rel=0.01)
