"""Each attention back end against the textbook formula in fp64, and the choice among them."""

import functools
import itertools
import random
import sys
import types

import pytest
import torch

from anytune.hardware.device import describe
from anytune.hardware.selection import named_device
from anytune.hardware.self_tests import Samples
from anytune.kernels import visits, why_no_kernels
from anytune.ops.attend import choice, fast, plain
from anytune.ops.attend.choice import Need, attend, choose_attention
from anytune.ops.attend.fast import flash_attn_attention, triton_attention, varlen_attention
from anytune.ops.attend.plain import Scoring, sdpa_attention, tiled_attention
from anytune.ops.layout import Layout
from tests import stand_ins
from tests.oracle import textbook_attention
from tests.tiers import tiered
from tests.tiny import relative_error, skip_unless_supported

CPU = torch.device("cpu")
# Longer than the kernels' tiles, a single token, and a tile's edge.
LENGTHS = (203, 1, 33, 96)
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
# Rows as their tokens. The first 70 of each are in the prefix KV cache, and the rows fork at many depths.
TREE = [
    [0] * 200 + [1] * 40,
    [0] * 200 + [2],
    [0] * 101 + [3] * 170,
    [0] * 101 + [3] * 17 + [4] * 9,
    [0] * 70 + [5] * 3,
]
TREE_LAYOUT = {"lengths": (170, 1, 170, 9, 3), "shared": (70, 200, 101, 118, 70)}


def check_tree(function, scoring, device=CPU, dtype=torch.float32, gradients=True, counts=(6, 2, 2)):
    """Against whole rows, each with a copy of the queries, keys and values of its prefixes."""
    make, nodes = Samples(device, dtype), {}
    index = torch.tensor([nodes.setdefault(tuple(row[: i + 1]), len(nodes)) for row in TREE for i in range(len(row))])
    first_copies = torch.tensor([index.tolist().index(node) for node in range(70, len(nodes))])
    joined, grad = (
        make.normal(len(nodes), sum(counts), 16).requires_grad_(gradients),
        make.normal(len(nodes) - 70, counts[0], 16),
    )
    wide = joined.detach().cpu().double().requires_grad_()
    q, k, v = joined.split(counts, dim=1)
    out = function(q[70:], k, v, Layout.of(device=device, **TREE_LAYOUT), scoring)
    rows = wide[index].split(counts, dim=1)
    expected = textbook_attention(*rows, list(map(len, TREE)), scoring.scale, scoring.window, scoring.cap)[first_copies]
    assert relative_error(out, expected) < TOLERANCES[dtype]
    if gradients:
        out.backward(grad)
        expected.backward(grad.cpu().double())
        pairs = zip(joined.grad.split(counts, dim=1), wide.grad.split(counts, dim=1), strict=True)
        assert all(relative_error(*pair) < TOLERANCES[dtype] for pair in pairs)


def check(function, scoring, device=CPU, dtype=torch.float32, shape=(6, 2, 16)):
    make, (heads, kv_heads, head_dim) = Samples(device, dtype), shape
    counts = [heads, kv_heads, kv_heads]
    joined = make.normal(sum(LENGTHS), sum(counts), head_dim).requires_grad_()
    wide, grad = joined.detach().cpu().double().requires_grad_(), make.normal(sum(LENGTHS), heads, head_dim)
    out = function(*joined.split(counts, dim=1), Layout.of(LENGTHS, device), scoring)
    expected = textbook_attention(*wide.split(counts, dim=1), LENGTHS, scoring.scale, scoring.window, scoring.cap)
    out.backward(grad)
    expected.backward(grad.cpu().double())
    assert out.dtype == dtype
    pairs = [(out, expected), *zip(joined.grad.split(counts, dim=1), wide.grad.split(counts, dim=1), strict=True)]
    assert all(relative_error(*pair) < TOLERANCES[dtype] for pair in pairs)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("dtype", "shape", "window"),
    tiered(
        itertools.product(TOLERANCES, [(4, 4, 64), (6, 2, 22), (3, 1, 136)], [None, 2, 150]),
        quick=[(torch.float32, (6, 2, 22), None), (torch.float32, (3, 1, 136), 150), (torch.bfloat16, (4, 4, 64), 2)],
    ),
    ids=str,
)
@pytest.mark.parametrize("function", [attend, sdpa_attention, tiled_attention])
def test_output_and_gradients(device, function, dtype, shape, window, monkeypatch, several_threads):
    skip_unless_supported(device, dtype)
    monkeypatch.setattr(plain, "_TILE", 64)
    check(function, Scoring(0.2, window), device, dtype, shape)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("dtype", "window"), tiered(itertools.product(TOLERANCES, [None, 2, 110]), quick=[(torch.float32, 110)]), ids=str
)
@pytest.mark.parametrize("function", [attend, sdpa_attention, tiled_attention])
def test_shared_and_cached_prefixes(device, function, dtype, window, monkeypatch, several_threads):
    skip_unless_supported(device, dtype)
    monkeypatch.setattr(plain, "_TILE", 64)
    check_tree(function, Scoring(0.2, window), device, dtype)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("dtype", "window", "cap"),
    tiered(itertools.product(TOLERANCES, [None, 40], [1.5, 50.0]), quick=[(torch.float32, 40, 1.5)]),
    ids=str,
)
def test_a_soft_cap(device, dtype, window, cap):
    skip_unless_supported(device, dtype)
    check(attend, Scoring(0.3, window, cap), device, dtype)
    check_tree(attend, Scoring(0.3, window, cap), device, dtype)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("scoring", "shape"),
    [(Scoring(0.2), (1, 1, 64)), pytest.param(Scoring(0.3, 150, 1.5), (2, 1, 22), marks=pytest.mark.slow)],
    ids=["plain", "window and cap"],
)
def test_the_triton_kernel(device, scoring, shape):
    pytest.importorskip("triton")
    check(triton_attention, scoring, device, torch.float16, shape)
    if scoring.window:
        check_tree(triton_attention, scoring, device, torch.float16, counts=(1, 1, 1))


@pytest.mark.slow
@pytest.mark.any_device
def test_the_triton_kernel_sums_the_parts_of_a_prefix_that_many_rows_see(device):
    pytest.importorskip("triton")
    layout, make = Layout.of([50] * 13, device, [0] + [10] * 12), Samples(device, torch.float16)
    joined, grad = make.normal(650, 3, 16).requires_grad_(), make.normal(650, 1, 16)
    outs = [x(*joined.split(1, dim=1), layout, Scoring(0.3)) for x in (triton_attention, tiled_attention)]
    assert relative_error(*(torch.autograd.grad(out, joined, grad)[0] for out in outs)) < TOLERANCES[torch.float16]
    jobs = layout.tables.get(None, "by_key", 64, 64, visits.SLOTS)[: 11 * visits.JOB_FIELDS].view(11, -1)
    assert jobs[:, -1].max() > 1


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (attend, torch.float32),
        (attend, torch.bfloat16),
        (tiled_attention, torch.float32),
        (triton_attention, torch.half),
    ],
    ids=["chosen", "chosen in bf16", "tiled", "Triton"],
)
def test_sinks(device, function, dtype):
    """A sink scales a query's output by the share that it leaves to the keys."""
    skip_unless_supported(device, dtype)
    if function is triton_attention:
        pytest.importorskip("triton")
    make, lengths = Samples(device, dtype), (70, 1, 9)
    ours = [make.normal(80, 8, 16).requires_grad_(), make.normal(4, dtype=torch.float32).add_(1).requires_grad_()]
    joined, sinks = wide = [x.detach().cpu().double().requires_grad_() for x in ours]
    out = function(*ours[0].split([4, 2, 2], dim=1), Layout.of(lengths, device), Scoring(0.3, 20, sinks=ours[1]))
    q, k, v = joined.split([4, 2, 2], dim=1)
    seen = torch.block_diag(*(torch.ones(n, n).tril().triu(-19) for n in lengths))
    totals = ((torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(2, 1)) * 0.3).exp() * seen[:, None]).sum(-1)
    expected = textbook_attention(q, k, v, lengths, 0.3, 20, None) * (totals / (totals + sinks.exp()))[..., None]
    grad = make.normal(*out.shape)
    pairs = zip(
        torch.autograd.grad(out, ours, grad), torch.autograd.grad(expected, wide, grad.cpu().double()), strict=True
    )
    assert all(relative_error(*pair) < TOLERANCES[dtype] for pair in [(out, expected), *pairs])


def test_the_c_kernel_on_random_rows_groups_windows_and_threads(lanes, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    draw, make = random.Random(0), Samples(CPU, torch.float32)
    for _ in range(25):
        torch.set_num_threads(draw.choice([1, 1, 2, 5]))
        kv_heads, group, dim = draw.choice([1, 2, 3]), draw.choice([1, 3, 7, 20]), draw.choice([2, 9, 40, 64, 80])
        lengths, shared = [draw.choice([1, 5, 33, 130]) for _ in range(draw.randint(1, 3))], [draw.choice([0, 101])]
        for length in lengths[:-1]:
            shared.append(draw.randint(0, shared[-1] + length))
        layout = Layout.of(lengths, CPU, shared)
        scoring = Scoring(0.3, draw.choice([None, 1, 7, 100]), draw.choice([None, 2.0]))
        joined = make.normal(layout.cached + layout.tokens, (group + 2) * kv_heads, dim).requires_grad_()
        q, k, v = joined.split([group * kv_heads, kv_heads, kv_heads], dim=1)
        outs = [x(q[layout.cached :], k, v, layout, scoring) for x in (fast.c_attention, tiled_attention)]
        grad = make.normal(*outs[0].shape)
        grads = [torch.autograd.grad(out, joined, grad, retain_graph=True)[0] for out in outs]
        assert max(relative_error(*outs), relative_error(*grads)) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("head", range(3), ids=["query", "key", "value"])
def test_an_overflow_stays_visible_and_inside_its_row(head, value):
    joined = Samples(CPU, torch.float32).normal(70, 3, 16).abs()
    joined[20, head, 3] = value
    out = attend(*joined.requires_grad_().split(1, dim=1), Layout.of((40, 30), CPU), Scoring(0.3))
    for result in (out, *torch.autograd.grad(out, joined, torch.ones_like(out))):
        assert not result[20].isfinite().all() and result[40:].isfinite().all()


def test_the_c_kernel_passes_its_self_test_with_a_soft_cap():
    if reason := why_no_kernels(describe(CPU), torch.float32):
        pytest.skip(reason)
    assert choose_attention(describe(CPU), Need(torch.float32, 16, True, True, True)).backend == "C"


@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.full), 40])
def test_varlen_attn_is_asked_for_causal_rows_and_the_right_window(monkeypatch, window):
    stand_ins.flash_kernel(monkeypatch)
    check(varlen_attention, Scoring(0.3, window), dtype=torch.float16)
    check_tree(varlen_attention, Scoring(0.3, window), dtype=torch.float16)


@pytest.mark.parametrize(
    "scoring",
    [pytest.param(Scoring(0.3), marks=pytest.mark.full), Scoring(0.3, 40, 1.5)],
    ids=["plain", "window and cap"],
)
def test_flash_attn_is_asked_for_causal_rows_and_the_right_window(monkeypatch, scoring):
    def flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, max_q, max_k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0
    ):
        assert causal and window_size[1] <= 0 and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        queries, keys = cu_q.diff().tolist(), cu_k.diff().tolist()
        return textbook_attention(q, k, v, queries, softmax_scale, window_size[0] + 1, softcap, keys)

    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    check(flash_attn_attention, scoring)
    check_tree(flash_attn_attention, scoring)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("scoring", [Scoring(0.3), Scoring(0.3, 40, 1.5)], ids=["plain", "window and cap"])
def test_flex_attention_forward(monkeypatch, scoring):
    """It has no backward on a CPU."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(fast, "_compiled_flex", fast._compiled_flex.__wrapped__)
    q, k, v = Samples(CPU, torch.float32).normal(sum(LENGTHS), 10, 16).split([6, 2, 2], dim=1)
    expected = textbook_attention(q, k, v, LENGTHS, scoring.scale, scoring.window, scoring.cap)
    assert relative_error(fast.flex_attention(q, k, v, Layout.of(LENGTHS, CPU), scoring), expected) < 1e-5
    check_tree(fast.flex_attention, scoring, gradients=False)


@pytest.mark.parametrize("window", [None, 1, 129, 300])
@pytest.mark.parametrize(
    "rows", [*({"lengths": x} for x in [(3,), (128, 128), (500, 1, 140, 255)]), TREE_LAYOUT], ids=str
)
def test_flex_attention_visits_the_blocks_that_torch_finds_in_its_mask(rows, window):
    from torch.nn.attention.flex_attention import create_block_mask

    mask = fast.block_mask(Layout.of(device=CPU, **rows), window)
    ours, needed = mask.to_dense(), create_block_mask(mask.mask_mod, 1, 1, *mask.shape[2:], CPU).to_dense()
    # Between two rows' windows may lie keys that neither sees.
    assert (ours >= needed).all() if window and "shared" in rows else torch.equal(ours, needed)


def test_the_last_resort_keeps_no_scores_for_backward():
    kept = []
    q = torch.randn(2000, 1, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        tiled_attention(q, q, q, Layout.of([2000], CPU), Scoring(1.0))
    assert 0 < max(kept) <= q.numel()


@pytest.mark.parametrize(
    ("profile", "need", "backend", "reason"),
    [
        ("h100", Need(torch.bfloat16, 128), "varlen_attn", "a run times it against Triton"),
        ("mi250x", Need(torch.bfloat16, 128, windowed=True), "varlen_attn", "a run times it against Triton"),
        ("a100-80gb", Need(torch.bfloat16, 208), "varlen_attn", "a run times it against Triton"),
        ("rtx4090", Need(torch.bfloat16, 208), "Triton", "cannot train heads of 208"),
        ("a100-80gb", Need(torch.bfloat16, 512), "Triton", "cannot train heads of 512"),
        ("h100", Need(torch.bfloat16, 640), "flex", "cannot train heads of 640"),
        ("b200", Need(torch.bfloat16, 128, capped=True), "Triton", "no soft cap"),
        ("mi300x", Need(torch.bfloat16, 64, sinks=True), "Triton", "no sinks"),
        ("h100", Need(torch.float32, 128, capped=True), "flex", "only 16 bits"),
        ("h100", Need(torch.float32, 64, sinks=True), "tiled", "no sinks"),
        ("h100", Need(torch.float32, 128), "SDPA", "only 16 bits"),
        ("rtx4090-windows", Need(torch.bfloat16, 128), "Triton", "torch for Windows is built without it"),
        ("t4", Need(torch.float16, 128), "SDPA", "does not run on sm_75"),
        ("t4", Need(torch.float16, 128, capped=True), "flex", "does not run on sm_75"),
        ("rx6600", Need(torch.float16, 128), "flex", "does not run on gfx1032"),
        ("apple-m2", Need(torch.bfloat16, 128), "tiled", "its memory is quadratic"),
        ("cpu-avx2", Need(torch.float32, 64), "C", ""),
        ("cpu-avx2", Need(torch.float32, 64, capped=True), "C", ""),
    ],
)
def test_the_choice(profile, need, backend, reason):
    chosen = choose_attention(named_device(profile), need)
    assert chosen.backend == backend and (reason in chosen.reason if reason else not chosen.reason)


def test_a_back_end_that_lets_rows_see_each_other_is_passed_over(monkeypatch, capsys):
    def leaky(q, k, v, layout, scoring):
        return tiled_attention(q, k, v, Layout.of([layout.tokens], CPU), scoring)

    monkeypatch.setitem(choice._BACKENDS, "C", (leaky, lambda device, need: ""))
    assert choose_attention(describe(CPU), Need(torch.float32, 16)).backend == "SDPA"
    assert "C attention is off: its results differ" in capsys.readouterr().err


def test_a_back_end_that_pairs_first_queries_with_first_keys_is_passed_over_for_shared_prefixes_alone(monkeypatch):
    def top_left(q, k, v, layout, scoring):
        return tiled_attention(q, k[: len(q)], v[: len(q)], Layout.of(layout.lengths, CPU), scoring)

    monkeypatch.setitem(choice._BACKENDS, "C", (top_left, lambda device, need: ""))
    chosen = [choose_attention(describe(CPU), Need(torch.float32, 16, shared=x)).backend for x in (False, True)]
    assert chosen == ["C", "SDPA"]
