"""Generation in batches gives the text of each prompt alone, also when memory, time or fp16 run out."""

import random
from types import SimpleNamespace

import pytest
import torch

from anytune.inference import generation
from anytune.inference.generation import BatchGenerator, Prompt, generate
from anytune.inference.trained_model import TrainedModel
from anytune.models.linears import compute_of
from tests import tiny
from tests.tiers import tiered
from tests.training.test_overflow import RARE, overflowing

DYNAMIC = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 500.0}


def opened(folder, **keys):
    trained = TrainedModel(str(folder), {"device": "cpu", "precision": "fp32", **keys})
    return trained.network(), trained.encoder.replies


def prompts(shared=20, rows=5):
    """One is a copy, and one ends inside the start that the others share."""
    draw = random.Random(0)
    start = draw.choices(range(3, tiny.VOCABULARY), k=shared)
    ids = [start + draw.choices(range(3, tiny.VOCABULARY), k=draw.choice([1, 4, 30])) for _ in range(rows)]
    return [Prompt(x, draw.choice([1, 4, 6])) for x in [*ids, ids[0], start[:-2] or [7]]]


def alone(network, replies, asked):
    return {i: generate(network.model, torch.tensor([x.ids]), replies, x.max_new_tokens) for i, x in enumerate(asked)}


@pytest.mark.parametrize(
    ("family", "config", "why_not"),
    tiered(
        [
            ("llama", {}, ""),
            ("mistral", {"sliding_window": 7}, ""),
            ("gemma2", {"sliding_window": 7}, ""),
            ("gpt2", {}, ""),
            ("llama", {"rope_parameters": DYNAMIC}, "RoPE"),
            ("mamba", {}, "linear_attention"),
        ],
        quick=[1, 4],
        slow=[3],
    ),
)
def test_completions_are_those_of_each_row_alone(model_folder, family, config, why_not):
    network, replies = opened(model_folder(family, **config))
    generator = BatchGenerator(network, replies, cache_tokens=200)
    assert why_not in generator.why_not_batched and bool(why_not) == bool(generator.why_not_batched)
    asked = prompts()
    assert dict(generator.completions(asked)) == alone(network, replies, asked)


@pytest.mark.full
def test_rows_that_share_nothing_and_prompts_read_in_parts(model_folder, monkeypatch):
    monkeypatch.setattr(generation, "_TOKENS_IN_A_CALL", 20)
    monkeypatch.setattr(generation, "_ROWS_SORTED", 3)
    network, replies = opened(model_folder())
    asked = prompts(shared=0)
    assert dict(BatchGenerator(network, replies, 1000).completions(asked)) == alone(network, replies, asked)


def test_a_shared_prefix_is_computed_once_and_a_batch_stays_within_its_tokens(model_folder):
    network, replies = opened(model_folder())
    shapes = []
    network.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    asked = [Prompt([*range(3, 103), 110 + row], 1) for row in range(9)]
    assert len(list(BatchGenerator(network, replies, cache_tokens=4 * 102).completions(asked))) == 9
    assert shapes == [(1, 100), (4, 1), (4, 1), (1, 1)]


def test_a_lack_of_memory_takes_fewer_rows(model_folder, capsys):
    network, replies = opened(model_folder())
    asked = prompts()
    expected = alone(network, replies, asked)

    def refuse(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")

    network.model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert dict(BatchGenerator(network, replies, 1000).completions(asked)) == expected
    assert "ran out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_when_time_is_up_completions_are_cut_and_no_more_begin(model_folder, kernels):
    network, replies = opened(model_folder(), kernels=kernels)
    asked = [Prompt([5, 6, 7 + row], 100) for row in range(3)]
    ((index, completion),) = BatchGenerator(network, replies, cache_tokens=1).completions(asked, seconds=0)
    assert not completion.finished and {index: completion} == alone(network, replies, [Prompt(asked[0].ids, 12)])


def test_a_model_that_fails_the_self_test_generates_a_row_at_a_time(model_folder):
    network, _ = opened(model_folder("gpt2"))
    network.model.register_forward_pre_hook(lambda _, x, keys: (x, keys | {"position_ids": None}), with_kwargs=True)
    assert "results differ" in generation.why_not_batched(network)


def test_a_batch_that_overflows_fp16_starts_again_in_fp32(tmp_path, capsys):
    network, replies = opened(overflowing(tmp_path, always=False), precision="fp16")
    compute_of(network.model).may_upcast = True
    asked = [Prompt(replies.tokenizer(text)["input_ids"], 3) for text in (f"the {RARE}", "the ship")]
    answers = dict(BatchGenerator(network, replies, 1000).completions(asked))
    assert "overflows fp16" in capsys.readouterr().err and answers == alone(network, replies, asked)


def test_an_overflow_in_the_middle_of_a_completion_goes_on_in_fp32(tmp_path):
    network, replies = opened(overflowing(tmp_path, always=False), precision="fp16")
    compute_of(network.model).may_upcast = True
    tokens, shown = iter(replies.tokenizer(f"the {RARE} ship sails")["input_ids"]), []
    scripted = SimpleNamespace(draw=lambda scores: next(tokens, 2) if scores.isfinite().all() else pytest.fail())
    completion = generate(network.model, torch.tensor([[5, 6]]), replies, 20, shown.append, scripted)
    assert completion == (f"the {RARE} ship sails<|end|>", True) and "".join(shown) == f"the {RARE} ship sails"
    assert network.dtype == torch.float32


@pytest.mark.full
def test_padding_does_not_take_a_batch_past_the_context(model_folder):
    sizes = {"head_dim": ..., "num_key_value_heads": ..., "attention_types": [[["global"], 2]], "num_layers": 2}
    network, replies = opened(model_folder("gpt_neo", max_position_embeddings=32, **sizes))
    asked = [Prompt([7, 8], 12), Prompt(list(range(3, 33)), 2)]
    assert dict(BatchGenerator(network, replies, 1000).completions(asked)) == alone(network, replies, asked)
