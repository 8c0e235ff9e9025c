"""adamw8bit against torch's AdamW and bitsandbytes' AdamW8bit, and what either optimiser decays."""

import json
from pathlib import Path

import bitsandbytes
import pytest
import torch
from safetensors.torch import load_file

from anytune.cli.chat import DEMO_RECIPE
from anytune.errors import InputError
from anytune.ops.adamw8bit import decoded
from anytune.planner.footprint import state_bytes
from anytune.training.optimizers import AdamW8bit, make_optimizer
from tests import tiny
from tests.parity.compare import prepare
from tests.tiny import relative_error
from tests.training.test_resume import assert_resumes_to_the_same_bits

OPTIMIZERS = ["adamw", "adamw8bit"]


def follow(kinds, gradients, size):
    """A parameter for each kind of optimiser, after the same gradients; and the optimisers."""
    parameters = [torch.zeros(size, requires_grad=True) for _ in kinds]
    optimizers = [kind([x], lr=1e-2, weight_decay=0.1) for kind, x in zip(kinds, parameters, strict=True)]
    for grad in gradients:
        for parameter, optimizer in zip(parameters, optimizers, strict=True):
            parameter.grad = grad.clone()
            optimizer.step()
    return parameters, optimizers


@pytest.mark.parametrize(("decades", "most", "times_theirs"), [(0, 0.03, 2.5), (4, 0.08, 0.25)])
def test_it_stays_near_adamws_path(decades, most, times_theirs):
    """Neighbours' gradients differ by so many decades. Beside bitsandbytes' code, ours is coarser and wider."""
    torch.manual_seed(0)
    size = 8192
    sizes, drift = 10 ** (-decades * torch.rand(size)), 0.3 * torch.randn(size)
    gradients = (sizes * (drift + torch.randn(size)) for _ in range(200))
    (exact, ours, theirs), _ = follow([torch.optim.AdamW, AdamW8bit, bitsandbytes.optim.AdamW8bit], gradients, size)
    errors = relative_error(ours, exact), relative_error(theirs, exact)
    print("off AdamW's path by {:.1%}, and bitsandbytes by {:.1%}".format(*errors))
    assert errors[0] < min(most, times_theirs * errors[1])


def test_the_first_update_is_adamws_also_for_a_transposed_parameter():
    torch.manual_seed(0)
    start, grad = torch.randn(2, 30, 20).transpose(1, 2)
    exact, ours = (start.clone().requires_grad_() for _ in range(2))
    for kind, parameter in ((torch.optim.AdamW, exact), (AdamW8bit, ours)):
        parameter.grad = grad
        kind([parameter], lr=0.1, weight_decay=0.5).step()
    assert not ours.is_contiguous() and relative_error(ours, exact) < 1e-6


def test_a_second_moment_follows_changes_far_smaller_than_a_code():
    """One value holds its block's scale still. Rounding to the nearest code would hold all the others too."""
    first, later = torch.ones(256), torch.zeros(256).index_fill_(0, torch.tensor(0), 1000**-0.5)
    _, optimizers = follow([torch.optim.AdamW, AdamW8bit], [first] + [later] * 700, 256)
    exact, ours = (next(iter(optimizer.state.values())) for optimizer in optimizers)
    square = decoded(ours["first"], ours["second"], ours["scales"])[1]
    assert square.mean().item() == pytest.approx(exact["exp_avg_sq"].mean().item(), rel=0.05)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_models_own_norms_and_biases_do_not_decay(optimizer):
    shapes = {"up.weight": (2, 2), "up.lora_A.weight": (2, 2), "up.lora_magnitude_vector": 2, "up.bias": 2, "norm": 2}
    parameters = {name: torch.ones(shape, requires_grad=True) for name, shape in shapes.items()}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    make_optimizer(optimizer, parameters, 100.0).step()
    assert [x.mean().item() for x in parameters.values()] == pytest.approx([0.9, 0.9, 0.9, 1, 1])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_planner_knows_the_size_of_the_state(recipe, optimizer):
    ours = prepare(recipe, optimizer=optimizer)
    ours.step(1, ours.steps[0], 1e-3)
    held = sum(x.nbytes for name, x in ours.stepper.moments().items() if not name.endswith(".step"))
    assert held == state_bytes(optimizer, [x.numel() for x in ours.stepper.parameters.values()])


@pytest.mark.any_device
def test_an_fp16_overflow_leaves_no_trace_in_the_state(recipe):
    calm, overflowing = (prepare(recipe, precision="fp16", optimizer="adamw8bit") for _ in range(2))
    overflowing.stepper.loss_scale = 2.0**20
    overflowing.step(1, overflowing.steps[0], 1e-3)
    assert overflowing.stepper.loss_scale < 2.0**20
    calm.stepper.loss_scale = overflowing.stepper.loss_scale
    calm.step(1, calm.steps[0], 1e-3)
    expected, actual = ({**x.stepper.moments(), **x.stepper.parameters} for x in (calm, overflowing))
    torch.testing.assert_close(actual, expected)


def test_a_resumed_run_ends_with_the_same_bits(recipe):
    assert_resumes_to_the_same_bits(recipe | {"epochs": 2, "optimizer": "adamw8bit", "weight_decay": 0.1}, stops=(2,))


def test_a_state_of_another_size_is_refused():
    (parameter,), (optimizer,) = follow([AdamW8bit], [torch.ones(300)], 300)
    optimizer.state[parameter]["scales"] = torch.ones(1, 2)
    with pytest.raises(InputError, match="not that of adamw8bit"):
        optimizer.step()


@pytest.mark.full
def test_a_real_model_ends_within_1_percent_of_adamws_held_out_loss(online, output_of, tmp_path):
    rows, losses, sizes = tiny.read_jsonl(Path(DEMO_RECIPE["data"])), {}, {}
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", rows[::5])
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [row for row in rows if row not in rows[::5]])
    flags = (
        "--model",
        DEMO_RECIPE["model"],
        "--system",
        DEMO_RECIPE["system"],
        "--data",
        data,
        "--eval-data",
        held_out,
        *("--lr", 2e-4),
    )
    flags += ("--batch-size", 4, "--samples", 0, "--precision", "fp32", "--save-every", 7)
    for optimizer in OPTIMIZERS:
        output_of("train", *flags, "--optimizer", optimizer, "--out", run := tmp_path / optimizer)
        summary = json.loads((run / "run.json").read_bytes())["summary"]
        state = load_file(max(run.glob("checkpoints/*/optimizer.safetensors")))
        losses[optimizer], sizes[optimizer] = summary["eval_loss"], sum(x.nbytes for x in state.values())
        assert summary["eval_loss"] < 0.8 * summary["first_eval_loss"]
    for name in OPTIMIZERS:
        print(f"{name}: held-out loss {losses[name]:.4f}, with {sizes[name] / 2**20:.1f} MiB of state")
    gap, share = losses["adamw8bit"] / losses["adamw"] - 1, sizes["adamw8bit"] / sizes["adamw"]
    print(f"adamw8bit ends {gap:+.2%} from AdamW's loss, with {share:.1%} of its state")
    assert abs(gap) < 0.01 and share < 0.26
