"""The engine shares prefixes, stops where it should, and goes on when memory, time or fp16 run out."""

import random
from dataclasses import replace

import pytest
import torch

import anytune
from anytune import TrainingError
from anytune.inference.engine import own_runner, slots
from anytune.inference.engine.rows import Request, Row, Stops
from anytune.inference.sampling import Sampling
from anytune.kernels.cpu import projection as cpu_projection
from anytune.kernels.cpu.graphs import Graphs
from anytune.models.linears import compute_of
from anytune.nn.kv_cache import Step
from tests import oracle, tiny
from tests.inference.engines import Opened, assert_same, requests
from tests.tiers import grid
from tests.training.test_overflow import RARE, overflowing


def skip_without_int16(keys):
    if keys.get("precision") == "int16" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("int16 needs AVX2")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_shared_prefix_is_computed_once_even_for_a_later_request(model_folder, family):
    opened = Opened(model_folder(family))
    engine, counts = opened.engine(110), opened.tokens_embedded()
    for rows in (range(9), [9]):
        list(engine.completions(Request([*range(3, 103), 110 + row], 1) for row in rows))
    # The fused layers also embed a token to learn the stream's dtype.
    assert sum(counts) == 100 + 10 + (family == "llama")


def test_samples_of_a_prompt_store_it_once(model_folder):
    engine, request = Opened(model_folder()).engine(104, cache_tokens=360), Request(list(range(3, 103)), 4)
    for _ in range(8):
        engine.add(request)
    assert len(engine.step()) == 8


def test_a_seeded_request_gives_the_same_whatever_else_runs(model_folder):
    opened = Opened(model_folder())
    settings = [Sampling(1.0, seed=1), Sampling(2.0, 0.9, seed=2), Sampling(), Sampling(0.7, top_k=5, seed=-2)]
    asked = [replace(x, sampling=settings[index % 4], max_new_tokens=12) for index, x in enumerate(requests())]
    alone = [opened.complete([request])[0] for request in asked]
    assert_same(opened.complete(asked), alone)
    assert_same(opened.complete(asked, longest_row=64, cache_tokens=70, step_tokens=9), alone)
    assert opened.complete([replace(asked[0], sampling=Sampling(1.0, seed=3))])[0].ids != alone[0].ids


@grid(keys=[{"precision": "bf16"}, {"precision": "int16"}, {"quantize": "int8"}], quick=[1], slow=[0, 2])
def test_other_arithmetic_stays_near_fp32(model_folder, tmp_path, keys):
    skip_without_int16(keys)
    adapter, asked = oracle.save_adapter(model_folder(), tmp_path / "adapter"), [Request([5, 6, 7] * 9, 2)] * 12
    exact, found = (Opened(adapter, **x).complete(asked)[-1] for x in ({}, keys))
    assert found.logprobs[0] == pytest.approx(exact.logprobs[0], abs=5e-3 if "int16" in keys.values() else 0.1)


@grid(keys=[{}, {"quantize": "nf4"}], quick=[0], slow=[1])
def test_int16_prepacks_its_weights_only_for_many_rows_and_in_ample_memory(model_folder, tmp_path, keys):
    skip_without_int16({"precision": "int16"})
    adapter = oracle.save_adapter(model_folder(), tmp_path / "adapter")
    opened, exact = Opened(adapter, precision="int16", **keys), Opened(adapter, **keys)
    size = 2 * sum(x.in_features * x.out_features for x in opened.model.modules() if isinstance(x, torch.nn.Linear))
    plans = {(9, 1 << 28): True, (8, 1 << 28): False, (9, 4 * size - 1): False}
    assert {sizes: opened.trained.engine(100, *sizes).plan.prepacks for sizes in plans} == plans
    assert not exact.engine().plan.prepacks
    asked, expected = requests(rows=9), exact.complete(requests(rows=9))
    for prepacks in (False, True):
        engine, before = opened.engine(prepacks=prepacks), set(cpu_projection._copies)
        ended = dict(engine.completions(asked))
        assert bool(set(cpu_projection._copies) - before) == prepacks
        for index, completion in enumerate(expected):
            assert ended[index].ids == completion.ids
            assert ended[index].logprobs == pytest.approx(completion.logprobs, abs=5e-3)


@grid(
    family=["llama", "qwen3", "qwen2", "gemma3_text", "qwen3_moe"],
    keys=[{}, {"precision": "int16"}, {"precision": "int16", "quantize": "nf4"}],
    quick=[1, 3],
    slow=[2, 7, 9, 12],
)
def test_replayed_steps_give_the_same_bits(model_folder, tmp_path, monkeypatch, family, keys):
    skip_without_int16(keys)
    opened, steps = Opened(oracle.save_adapter(model_folder(family), tmp_path / "adapter"), **keys), []
    assert opened.engine().plan.prepacks == bool(keys)
    # The long row outgrows the narrowest table of slots.
    asked = [*(replace(x, max_new_tokens=4 * x.max_new_tokens) for x in requests()), Request([7, 8, 9] * 80, 40)]
    attend = Step.attend
    monkeypatch.setattr(Step, "attend", lambda *args: steps.append(args[0]) or attend(*args))
    replayed, in_python = opened.complete(asked, longest_row=300), len(set(steps))
    monkeypatch.setattr(Graphs, "run", lambda _, function, inputs: function())
    assert opened.complete(asked, longest_row=300) == replayed
    assert in_python < 20 or family not in ("llama", "qwen3")


def test_slots_are_neither_lost_nor_handed_out_twice(monkeypatch):
    monkeypatch.setattr(slots, "MOST_IDLE", 20)
    draw, cache, contents, rows = random.Random(0), slots.Slots(60), {}, []
    for _ in range(3000):
        tree, tokens = draw.randrange(2), draw.choices(range(2), k=draw.randrange(12))
        if (found := cache.share(tree, tokens, 1)) is not None:
            wanted = [(tree, *tokens[: end + 1]) for end in range(len(tokens))]
            assert all(contents[slot] == x for slot, x in zip(found, wanted, strict=True) if cache.is_filled(slot))
            cache.fill(filled := found[: draw.choice([len(found), draw.randrange(12)])])
            contents |= zip(filled, wanted, strict=False)
            own = cache.take()
            assert own not in {slot for row in [*rows, found] for slot in row} and own < 60
            contents[own] = None
            rows.append([*found, own])
        while rows and draw.random() < 0.48:
            cache.release(rows.pop(draw.randrange(len(rows))))
        assert cache.available == 60 - len({slot for row in rows for slot in row})


def test_the_slots_that_are_written_stop_growing(monkeypatch):
    monkeypatch.setattr(slots, "MOST_IDLE", 20)
    cache, seen = slots.Slots(10_000), set()
    for token in range(100):
        cache.fill(found := cache.share(0, [token] * 10, 0))
        cache.release(found)
        seen.update(found)
    assert len(seen) <= 31


@pytest.mark.parametrize(
    ("written", "stops", "text"),
    [
        ("the ship 🚢 sails", [], "the ship 🚢 sails"),
        ("the ship 🚢 sails", ["ils", "p 🚢"], "the shi"),
        ("the ship sails", ["ship sank"], "the ship sails"),
        ("the ship", ["ships"], "the ship"),
        ("aaab", ["aab"], "a"),
    ],
)
def test_text_only_grows_and_never_shows_part_of_a_stop_or_of_a_character(written, stops, text):
    tokenizer = tiny.tokenizer()
    row = Row(Request(tokenizer("é")["input_ids"], 99, Stops({2}, stops)), tokenizer.decode)
    for token in [*tokenizer(written)["input_ids"], 2]:
        if not row.is_done:
            row.append(token, 0.0, [])
            assert text.startswith(row.text)
    assert (row.text, row.finished) == (text, True)


def test_a_row_that_is_cancelled_frees_its_place(model_folder):
    engine = Opened(model_folder()).engine(rows=1)
    first, second, third = (engine.add(Request([5, 6 + row], 50)) for row in range(3))
    assert engine.step() == [first]
    engine.cancel(second)
    engine.cancel(first)
    assert engine.step() == [third] and first.is_done and not first.finished


def test_a_lack_of_memory_takes_fewer_rows(model_folder, capsys):
    opened, asked = Opened(model_folder()), requests()
    expected = opened.complete(asked)

    def refuse(_, inputs):
        if len(inputs[0]) > 40:
            raise torch.OutOfMemoryError("out of memory")

    opened.model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert_same(opened.complete(asked), expected)
    assert "ran out of memory" in capsys.readouterr().err
    assert len(opened.complete([Request([5] * 90, 1)])[0].ids) == 1
    opened.model.get_input_embeddings().register_forward_pre_hook(lambda module, x: refuse(module, [range(99)]))
    with pytest.raises(torch.OutOfMemoryError):
        opened.complete(asked)


def test_a_small_vocabulary_passes_the_self_tests(model_folder):
    model, _ = anytune.load(model_folder("gpt2", vocab_size=20), device="cpu", precision="fp32")
    assert own_runner.why_no_batches(model) == own_runner.why_no_cache(model) == ""


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_when_time_is_up_completions_are_cut_and_no_more_begin(model_folder, kernels):
    opened, asked = Opened(model_folder(), kernels=kernels), [Request([5, 6, 7 + row], 90) for row in range(3)]
    ((index, completion),) = opened.engine(rows=1).completions(asked, seconds=0)
    assert index == 0 and not completion.finished and completion.ids == opened.complete(asked)[0].ids[:12]


def test_a_model_that_fails_the_self_tests_reads_each_row_whole(model_folder, capsys):
    opened, asked = Opened(model_folder("gpt2")), requests()
    expected = Opened(model_folder("gpt2")).complete(asked)

    def forget_positions(_, args, keys):
        return args, keys | {"position_ids": torch.arange(keys["input_ids"].shape[1])[None]}

    opened.model.register_forward_pre_hook(forget_positions, with_kwargs=True)
    assert_same(opened.complete(asked), expected)
    assert "results differ" in own_runner.why_no_batches(opened.model) and "whole row" in capsys.readouterr().err


@pytest.mark.full
def test_padding_does_not_take_a_batch_past_the_context(model_folder):
    sizes = {"head_dim": ..., "num_key_value_heads": ..., "attention_types": [[["global"], 2]], "num_layers": 2}
    opened = Opened(model_folder("gpt_neo", max_position_embeddings=32, **sizes))
    asked = [Request([7, 8], 12), Request(list(range(3, 33)), 2)]
    assert_same(opened.complete(asked), [opened.complete([x])[0] for x in asked])


def test_an_overflow_of_fp16_goes_on_in_fp32_if_it_may(tmp_path, capsys):
    opened = Opened(overflowing(tmp_path, always=False), precision="fp16")
    first, second = (Request(tiny_ids, 6) for tiny_ids in map(opened.trained.encoder.text_ids, ("the", f"the {RARE}")))
    with pytest.raises(TrainingError, match="not finite"):
        opened.complete([second])
    compute_of(opened.model).may_upcast, engine = True, opened.engine()
    running = engine.add(first)
    engine.step()
    joined = engine.add(second)
    while engine.running or engine.waiting:
        engine.step()
    assert "overflows fp16" in capsys.readouterr().err and opened.trained.network().dtype == torch.float32
    assert [running.ids, joined.ids] == [x.ids for x in opened.complete([first, second])]
