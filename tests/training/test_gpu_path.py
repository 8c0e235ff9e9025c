"""What a step asks of a GPU, counted on a simulated one: waits, launches, decodes, bytes and memory."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from anytune.data.batching import Limits, StepUnits
from anytune.data.examples import IGNORED, Example, Units
from anytune.hardware.device import send
from anytune.nn.recompute import Recompute
from anytune.ops.attend.fast import has_enable_gqa
from anytune.ops.attend.plain import Scoring, keeping_no_copies, tiled_attention
from anytune.ops.autograd import Function
from anytune.ops.inventory import LayerShape
from anytune.ops.layout import Layout
from anytune.planner.search import Planner
from tests.oracle import textbook_attention
from tests.simulated_gpu import GPU, LLAMA_8B, QWEN_06B, Sizes, SynchronisedError, simulated_gpu

SIZES = {"8B": LLAMA_8B, "0.6B": QWEN_06B}
WHOLE_STEP = Limits(1 << 20)
WITH_GROUPED_HEADS = pytest.mark.skipif(not has_enable_gqa(), reason="this torch's varlen_attn needs its keys repeated")


def levels(layers, tile=4096):
    return {
        "nothing": Recompute(cheap_ops=False),
        "cheap ops": Recompute(),
        "some MLPs": Recompute(mlps=layers // 2, tile=tile),
        "some layers": Recompute(mlps=layers, layers=layers // 2, tile=tile),
        "all layers": Recompute(mlps=layers, layers=layers, tile=tile),
        "offload": Recompute(mlps=layers, layers=layers, tile=tile, offload=True),
    }


def rows_of(lengths, prefix=0, prefix_is_target=True):
    """Each computes the shared prefix and then `length` tokens of its own."""
    rows = []
    for index, length in enumerate(lengths):
        ids = [0] * prefix + [index + 1] * (length + 1)
        rows.append(Example("", ids, ids if prefix_is_target else [IGNORED] * (prefix + 1) + ids[prefix + 1 :]))
    return rows


class Trainer:
    """A model on the simulated GPU, after the first step has made the optimiser's state."""

    def __init__(self, gpu, sizes, layers, **options):
        self.gpu, self.sizes, self.options = gpu, replace(sizes, layers=layers), options
        first, before = rows_of([8]), gpu.live_bytes
        self.sizing = gpu.sizing(self.sizes, first, **options)
        self.stepper = gpu.load(self.sizes, self.sizing)
        self.run(first)
        self.resident_bytes = gpu.live_bytes - before

    def run(self, rows, recompute=None, limits=WHOLE_STEP, upcoming=()):
        workspace = self.stepper.workspace
        workspace.memory = replace(workspace.memory, limits=limits, recompute=recompute or Recompute())
        return self.gpu.step(self.stepper, rows, upcoming)

    def predicted_and_simulated(self, rows, recompute, limits):
        """The peak's bytes beyond those that are there between steps."""
        sizing = replace(self.sizing, rows=rows, batch_size=len(rows), longest_row=max(map(len, rows)))
        before = self.gpu.live_bytes
        self.run(rows, recompute, limits)
        return Planner.of(sizing).plan_with(limits, recompute).activation_bytes, self.gpu.peak_bytes - before


@pytest.fixture
def gpu():
    with simulated_gpu("h100") as gpu:
        yield gpu


def launches(events):
    return sum(event.launches for event in events)


WAITS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "a branch": lambda x: bool(x.any()),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 0],
    "an index from the host": lambda x: x[torch.arange(2)],
    "a plain copy": lambda x: torch.ones(2).to(GPU),
    "memory that is not pinned": lambda x: torch.ones(2).to(GPU, non_blocking=True),
    "a blocking copy": lambda x: torch.ones(2).pin_memory().to(GPU),
    "a tensor of values": lambda x: torch.tensor([1, 2], device=GPU),
}


@pytest.mark.parametrize("name", WAITS)
def test_the_simulation_notices_a_wait(gpu, name):
    with gpu.running():
        x = send(torch.ones(2), GPU)
        with pytest.raises(SynchronisedError):
            WAITS[name](x)


@pytest.mark.parametrize(
    ("dtype", "nf4", "dropout"), [(torch.bfloat16, False, 0.0), (torch.float16, True, 0.1)], ids=["bf16", "fp16"]
)
def test_the_host_waits_once_when_all_is_queued(gpu, dtype, nf4, dropout):
    trainer = Trainer(gpu, QWEN_06B, 2, dtype=dtype, nf4=nf4, dropout=dropout)
    held = Limits(64, max_cached_prefix=100)
    cases = [
        (rows_of([40, 50]), Limits(64)),
        (rows_of([30] * 3, 100), WHOLE_STEP),
        (rows_of([30] * 3, 100, prefix_is_target=False), held),
    ]
    assert StepUnits(Units(cases[2][0]), trainer.stepper.workspace.packing).micro_batches(held)[0].continuations
    for recompute, (rows, limits) in itertools.product(levels(2, tile=100).values(), cases):
        names = [event.name for event in trainer.run(rows, recompute, limits, upcoming=rows_of([9]))]
        assert names.count("read") == 1 and names[-1] == "read"
        assert "upload" in names[names.index("_fused_adamw_") :]
        assert "_varlen_attn_backward" in names and ("randint" in names) == bool(dropout)
        assert ("download" in names) == recompute.offload


def test_a_step_starts_on_the_batch_that_the_last_one_laid_out(gpu):
    trainer, rows = Trainer(gpu, QWEN_06B, 2), rows_of([40, 50])
    trainer.run(rows_of([9]), upcoming=rows)
    assert "upload" not in [event.name for event in trainer.run(rows)]


@pytest.mark.parametrize(
    ("options", "prefix", "most"),
    [
        ({}, 0, {"nothing": 44, "cheap ops": 47, "all layers": 63}),
        ({"nf4": True}, 0, {"nothing": 52, "all layers": 71}),
        ({"dtype": torch.float16}, 300, {"nothing": 56}),
        ({"dropout": 0.1}, 0, {"nothing": 48}),
    ],
    ids=["LoRA", "QLoRA", "shared prefix", "dropout"],
)
@WITH_GROUPED_HEADS
def test_launches_per_layer(gpu, options, prefix, most):
    """Forward and backward, with adapters on all seven projections."""
    rows, trainers = rows_of([200] * 4, prefix), [Trainer(gpu, LLAMA_8B, layers, **options) for layers in (2, 3)]
    counted = {}
    for level in most:
        two, three = (launches(trainer.run(rows, levels(3)[level])) for trainer in trainers)
        counted[level] = three - two
    assert all(counted[level] <= most[level] for level in most), counted


@pytest.mark.parametrize("nf4", [False, True])
def test_projections_of_one_input_are_one_matmul(gpu, nf4):
    layer, tokens = LLAMA_8B.layer, 100
    events = Trainer(gpu, LLAMA_8B, 2, nf4=nf4).run(rows_of([tokens]))
    # An adapter's matmuls have a side as short as its rank.
    base = [x for x in events if x.is_matmul and min(x.read[-1].shape) > tokens]
    qkv, gate_up = (layer.heads + 2 * layer.kv_heads) * layer.head_dim, 2 * layer.intermediate
    forward = Counter(x.written[0].shape[1] for x in base if not x.in_backward)
    backward = Counter(x.read[-1].shape[0] for x in base if x.in_backward)
    # o and down are as wide as the stream, and the head's backward runs in forward.
    assert forward == {qkv: 2, gate_up: 2, layer.hidden: 4 + 1, LLAMA_8B.vocabulary: 1}
    # Nothing needs the gradient of the first layer's input.
    assert backward == {qkv: 1, gate_up: 2, layer.hidden: 4}
    assert launches(base) == len(base)


def test_each_nf4_weight_is_decoded_once_a_pass_into_the_same_buffers(gpu):
    trainer, buffers = Trainer(gpu, LLAMA_8B, 3, nf4=True), set()
    for recompute in levels(3, tile=100).values():
        decodes = [x for x in trainer.run(rows_of([300]), recompute) if x.name == "nf4_decode_kernel"]
        # A launch reads five tensors for each weight, of which the packed bytes are the first.
        times = Counter((packed.storage, x.in_backward) for x in decodes for packed in x.read[::5])
        assert len({x.read[0].storage for x in decodes}) == 3 * 4
        assert set(times.values()) == {1} and len({weight for weight, _ in times}) == 3 * 7
        buffers |= {x.written[0].storage for x in decodes}
    # For q/k/v, o, gate/up and down.
    assert len(buffers) == 4


def element_wise_bytes(gpu, sizes, recomputes, **options):
    """For one more token in one more layer, outside matmuls and attention."""
    totals = Counter()
    for layers in (2, 3):
        trainer = Trainer(gpu, sizes, layers, **options)
        for recompute, tokens in itertools.product(recomputes, (256, 512)):
            events = trainer.run(rows_of([tokens]), recompute)
            moved = sum(x.bytes for x in events if not (x.is_matmul or x.is_attention))
            totals[recompute] += moved if (layers == 3) == (tokens == 512) else -moved
    return [totals[recompute] / 256 for recompute in recomputes]


@pytest.mark.parametrize("name", SIZES)
@WITH_GROUPED_HEADS
def test_bytes_moved_outside_matmuls_and_attention(gpu, name):
    layer = SIZES[name].layer
    queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    # In 16-bit values, read and written.
    norms, activation = 2 * 2 * layer.hidden, 3 * layer.intermediate
    norms_backward, activation_backward = 2 * 4 * layer.hidden, 5 * layer.intermediate
    joining_gradients = 2 * (queries + 2 * keys)
    rope = 2 * (2 * (queries + keys) + 2 * layer.head_dim)
    once = norms + activation + norms_backward + activation_backward + joining_gradients + rope
    kept, recomputed = element_wise_bytes(gpu, SIZES[name], [Recompute(cheap_ops=False), Recompute()])
    assert 0 < kept <= 2 * once and kept < recomputed <= 2 * (once + norms + activation)


def test_adapters_add_no_pass_over_a_layer_s_output(gpu):
    """With one adapter in the first layer, the others still have a backward."""
    level = [Recompute(cheap_ops=False)]
    bare = element_wise_bytes(gpu, QWEN_06B, level, adapted="layers.0.self_attn.q_proj")
    assert element_wise_bytes(gpu, QWEN_06B, level) <= bare


def test_logits_are_passed_over_once_even_where_rows_share_targets(gpu):
    events = Trainer(gpu, QWEN_06B, 2).run(rows_of([30] * 3, 100))
    on_logits = [x.name for x in events if any(y.shape[-1:] == (QWEN_06B.vocabulary,) for y in x.written)]
    assert on_logits == ["addmm", "cross_entropy_kernel"]


@pytest.mark.parametrize(("level", "times"), [("nothing", 1), ("all layers", 2)])
def test_a_long_shared_prefix_does_not_make_attention_run_again(gpu, level, times):
    events = Trainer(gpu, QWEN_06B, 2).run(rows_of([30] * 8, 1000), levels(2)[level])
    assert [x.name for x in events].count("_varlen_attn") == 2 * times


class SavesItsInputs(Function):
    """As flash attention does."""

    @staticmethod
    def forward(ctx, q, k, v, layout):
        ctx.save_for_backward(q, k, v)
        ctx.attend = lambda *qkv: textbook_attention(*qkv, layout.lengths, 0.3, 0, key_lengths=layout.row_lengths)
        return ctx.attend(q, k, v).to(q.dtype)

    @staticmethod
    def backward(ctx, grad):
        return *torch.autograd.functional.vjp(ctx.attend, ctx.saved_tensors, grad)[1], None


def test_keys_that_backward_gathers_again_give_the_same_gradients():
    """The simulation has no values, so this runs on the CPU."""
    layout, generator = Layout.of((6, 3, 4), torch.device("cpu"), (5, 9, 2)), torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(size, 2, 8, generator=generator).requires_grad_() for size in (13, 18, 18, 13))
    outputs = keeping_no_copies(SavesItsInputs.apply)(q, k, v, layout), tiled_attention(q, k, v, layout, Scoring(0.3))
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), grad) for out in outputs))


# The planner allows for the fullest micro-batch that its limits admit, so each of these has one.
LOADS = {
    "short rows": (rows_of([512] * 4), Limits(2048)),
    "a long row": (rows_of([12_000]), Limits(1)),
    "a shared prefix": (rows_of([448] * 16, 1024), Limits(8192)),
    "a held prefix": (rows_of([*[256] * 16, 2048], 1024), Limits(4096, max_cached_prefix=1024)),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("name", SIZES)
@pytest.mark.full
def test_the_predicted_peak_is_within_15_percent(gpu, name, load):
    """Weights and activations are held to it apart, so that neither hides an error in the other."""
    trainer, (rows, limits) = Trainer(gpu, SIZES[name], 4, nf4=name == "8B"), LOADS[load]
    assert Planner.of(trainer.sizing).footprint.resident.total_bytes == pytest.approx(trainer.resident_bytes, rel=0.01)
    ratios = {}
    for level, recompute in levels(4).items():
        predicted, simulated = trainer.predicted_and_simulated(rows, recompute, limits)
        ratios[level] = round(predicted / simulated, 3)
    print(name, load, ratios)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


_HALF_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA3 = Sizes(LayerShape(2560, 10_240, 8, 4, 256), 34, 262_208, True, "gemma3_text", _HALF_WINDOWED)
# Each shape of layer that is not Llama's, with its compute dtype.
SHAPES = {
    "norms of heads": (replace(QWEN_06B, family="qwen3"), torch.bfloat16),
    "sandwich norms": (_GEMMA3, torch.bfloat16),
    "an fp32 stream": (_GEMMA3, torch.float16),
    "norms of outputs": (Sizes(LayerShape(4096, 11_008, 32, 32, 128), 32, 100_352, False, "olmo2"), torch.bfloat16),
    "joined projections and dropout": (
        Sizes(LayerShape(3072, 8192, 32, 32, 96), 32, 32_064, False, "phi3", {"resid_pdrop": 0.1}),
        torch.bfloat16,
    ),
    "multipliers": (
        Sizes(LayerShape(2048, 8192, 32, 8, 64), 40, 49_159, True, "granite", {"residual_multiplier": 0.22}),
        torch.bfloat16,
    ),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.full
def test_the_predicted_peak_of_each_shape_of_layer(gpu, name, load):
    """The step also runs with no wait, which the simulation would refuse."""
    (sizes, dtype), (rows, limits) = SHAPES[name], LOADS[load]
    trainer, ratios = Trainer(gpu, sizes, 4, dtype=dtype), {}
    for level, recompute in levels(4).items():
        predicted, simulated = trainer.predicted_and_simulated(rows, recompute, limits)
        ratios[level] = round(predicted / simulated, 3)
    print(name, load, ratios)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.parametrize(("dora", "dropout"), [(False, 0.05), (True, 0.0), (True, 0.05)])
@pytest.mark.slow
def test_the_predicted_peak_with_dora_and_dropout(gpu, dora, dropout):
    """The step also runs with no wait."""
    trainer, ratios = Trainer(gpu, LLAMA_8B, 2, nf4=True, dora=dora, dropout=dropout), {}
    for level, recompute in list(levels(2).items())[::2]:
        predicted, simulated = trainer.predicted_and_simulated(rows_of([4096] * 2), recompute, WHOLE_STEP)
        ratios[level] = round(predicted / simulated, 3)
    print(ratios)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("level", ["cheap ops", "offload"])
def test_memory_grows_at_most_linearly(gpu, level):
    trainer, recompute = Trainer(gpu, LLAMA_8B, 2, nf4=True), levels(2)[level]

    def peaks(length):
        # The last step's gradients go when this one starts, which would count as a saving.
        trainer.stepper.optimizer.zero_grad()
        return trainer.predicted_and_simulated(rows_of([length]), recompute, Limits(1))

    short, long = peaks(10_000), peaks(100_000)
    assert long[0] <= 10 * short[0] and long[1] <= 10 * short[1]
    assert long[0] == pytest.approx(long[1], rel=0.15)


@pytest.mark.full
def test_the_longest_row_that_is_promised_for_an_8b_qlora_fits_an_rtx4090():
    with simulated_gpu("rtx4090") as gpu:
        planner = Planner.of(gpu.sizing(LLAMA_8B, rows_of([8]), nf4=True))
        length = planner.longest_row_that_fits()
        plan = planner.smallest(length)
        assert length > 100_000 and plan.recompute.offload and plan.recompute.layers == LLAMA_8B.layers
        # A further layer adds its weights and nothing else, since its input is in the host. That spares running 32.
        two, three = (Trainer(gpu, LLAMA_8B, layers, nf4=True) for layers in (2, 3))
        peaks = [x.predicted_and_simulated(rows_of([length - 1]), plan.recompute, plan.limits)[1] for x in (two, three)]
        assert peaks[1] <= peaks[0]
        resident = two.resident_bytes + (LLAMA_8B.layers - 2) * (three.resident_bytes - two.resident_bytes)
        simulated = planner.free_memory.taken_bytes + resident + peaks[0]
        print(f"{length:,} tokens: predicted {plan.peak_bytes:,} bytes, simulated {simulated:,}")
        assert plan.peak_bytes / 1.15 <= simulated <= planner.free_memory.usable_bytes
