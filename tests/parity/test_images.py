"""Rows with images against transformers' own processor and model with PEFT, which get each row alone."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from anytune.data.batching import Limits, every_micro_batch
from anytune.inference.engine import scheduler
from anytune.inference.engine.own_runner import PaddedRunner
from anytune.inference.engine.rows import Request
from anytune.inference.engine.scheduler import Engine
from tests import oracle, seeing
from tests.parity.compare import prepare
from tests.seeing import KINDS, ROWS
from tests.tiers import grid
from tests.tiny import own_code_calls, relative_error

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore")]

TOLERANCE = 1e-4
REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def their_loss(model, processor, rows, folder, examples):
    """The answers' mean loss, backpropagated if gradients are on. Also checks the tokens and labels of `examples`."""
    total, count = 0.0, sum(label != -100 for example in examples for label in example.labels)
    for row, example in zip(rows, examples, strict=True):
        inputs = seeing.inputs_of(processor, row["messages"], folder)
        ids = inputs["input_ids"][0]
        start = seeing.inputs_of(processor, row["messages"][:-1], folder, as_prompt=True)["input_ids"].shape[1]
        # The line break after the end token is the template's.
        assert example.input_ids == ids.tolist()
        assert example.labels == [-100] * start + ids[start:-1].tolist() + [-100]
        logits = model(**inputs, use_cache=False).logits[0]
        loss = F.cross_entropy(logits[start - 1 : -2], ids[start:-1], reduction="sum") / count
        if torch.is_grad_enabled():
            # Row by row, since a real tower's activations take gigabytes for each.
            loss.backward()
        total += loss.item()
    return total


def assert_same_step(ours, theirs, processor, folder, rows=ROWS):
    examples = list(ours.job.splits.training)
    expected = oracle.trainable(theirs)
    loss = their_loss(theirs, processor, rows, folder, examples)
    result = ours.step(1, examples, 0.0)
    found = {name: grad for name, grad in ours.gradients().items() if grad is not None}
    assert found.keys() == {name for name, x in expected.items() if x.grad is not None}
    errors = {name: relative_error(grad, expected[name].grad) for name, grad in found.items()}
    print(f"loss off by {abs(result.loss - loss):.1e}, {len(errors)} gradients by {max(errors.values()):.1e}")
    assert abs(result.loss - loss) <= TOLERANCE
    assert max(errors.values()) <= TOLERANCE, errors


def pair(base, keys, tmp_path, with_tower):
    adapter = seeing.save_adapter(base, tmp_path / "adapter", with_tower)
    ours = prepare(keys, model=base, init_adapter=adapter, max_grad_norm=0)
    return ours, seeing.adapted(base, adapter)


@pytest.mark.parametrize("with_tower", [False, True], ids=["frozen", "train_vision"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_has_the_loss_and_gradients_of_its_rows_alone(kind, with_tower, seeing_folder, image_recipe, tmp_path):
    ours, theirs = pair(base := seeing_folder(kind), image_recipe, tmp_path, with_tower)
    ours.replan(limits=Limits(1000))
    assert ours.stepper.network.packing == "flat" and ours.job.recipe.train_vision == with_tower
    with own_code_calls(ours.stepper.network.model.get_decoder(), "self_attn", "linear_attn") as calls:
        assert_same_step(ours, theirs, seeing.processor_of(base), tmp_path / "data")
    assert not calls


@pytest.mark.parametrize("kind", KINDS)
def test_train_vision_adapts_every_projection_that_images_go_through(kind, seeing_folder, image_recipe, tmp_path):
    theirs = seeing.adapted(
        base := seeing_folder(kind), seeing.save_adapter(base, tmp_path / "adapter", with_tower=True)
    )
    assert (
        prepare(image_recipe, model=base, train_vision=True).stepper.parameters.keys()
        == oracle.trainable(theirs).keys()
    )


_WAYS = {
    "a cached prefix": ({}, Limits(64, max_cached_prefix=1000)),
    "a cached prefix that would end inside an image": ({}, Limits(64, max_cached_prefix=20)),
    "recomputed layers": ({"recompute": "all"}, Limits(1000)),
    "own layers": ({"kernels": "reference"}, Limits(1000)),
}


@grid(kind=["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"], way=_WAYS, quick=range(4, 12), rest="slow")
def test_the_plan_changes_nothing(kind, way, seeing_folder, image_recipe, tmp_path):
    keys, limits = _WAYS[way]
    rows = [seeing.chat(f"Answer {x}", "a.png", f"Question {x}, in so many words?") for x in range(4)] + ROWS
    keys = image_recipe | keys | {"data": seeing.write_rows(tmp_path / "data", rows), "batch_size": len(rows)}
    ours, theirs = pair(base := seeing_folder(kind), keys, tmp_path, with_tower=True)
    ours.replan(limits=limits)
    batches = [batch.source for batch in ours.batches(ours.job.splits.training)]
    assert any(x.continuations for x in every_micro_batch(batches)) == ("prefix" in way)
    assert_same_step(ours, theirs, seeing.processor_of(base), tmp_path / "data", rows)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma4"])
def test_a_16_bit_checkpoint_computes_as_in_fp32(kind, seeing_folder, image_recipe, tmp_path):
    ours, theirs = pair(base := seeing_folder(kind, torch.bfloat16), image_recipe, tmp_path, with_tower=True)
    assert_same_step(ours, theirs, seeing.processor_of(base), tmp_path / "data")


def test_rows_share_an_image_only_if_it_is_the_same(image_recipe):
    ours = prepare(image_recipe, batch_size=5)
    ours.replan(limits=Limits(1000))
    same_question, other_question, other_image = (ours.job.splits.training[index] for index in (0, 3, 4))
    (span,) = same_question.images
    assert same_question.input_ids == other_image.input_ids

    def shared(*rows):
        (batch,) = ours.batches(rows)
        return max(batch.source.starts)

    assert shared(same_question, other_question) > span.end
    assert shared(same_question, other_image) == next(span.placeholders).start


@grid(
    kind=KINDS,
    way=["auto", "reference", "padded"],
    quick=[(x, "auto") for x in KINDS] + [(x, way) for x in ("qwen3_vl", "gemma3") for way in ("reference", "padded")],
    rest="slow",
)
def test_generation_has_transformers_log_probabilities(kind, way, seeing_folder, image_recipe, tmp_path, monkeypatch):
    kernels = "reference" if way == "reference" else "auto"
    if way == "padded":
        monkeypatch.setattr(scheduler, "why_no_fused_decoding", lambda *_: "a test says so")
    ours, theirs = pair(base := seeing_folder(kind), image_recipe | {"kernels": kernels}, tmp_path, with_tower=True)
    network, processor = ours.stepper.network, seeing.processor_of(base)
    prompts = [row.prompt(row.first_label) for row in ours.job.splits.training]
    engine = Engine(network.model.eval(), network.logit_transform, ours.job.audit.encoder.tokenizer, 1 << 28, 400)
    if way == "padded" and kind in ("qwen3_vl", "gemma3"):
        assert isinstance(engine._new_runner(), PaddedRunner)
    # Steps then end inside images.
    engine.plan = replace(engine.plan, step_tokens=11)
    completions = dict(engine.completions([Request(x.input_ids, 4, images=x.images) for x in prompts]))
    for index, row in enumerate(ROWS):
        inputs, ids = (
            seeing.inputs_of(processor, row["messages"][:-1], tmp_path / "data", as_prompt=True),
            completions[index].ids,
        )
        # A sampled placeholder is an ordinary token, which transformers could not be told.
        ids = ids[: next((i + 1 for i, x in enumerate(ids) if x >= 260), len(ids))]
        length, more = inputs["input_ids"].shape[1], torch.tensor([ids[:-1]], dtype=torch.int64)
        fill = {"input_ids": more, "attention_mask": torch.ones_like(more)}
        longer = {
            k: torch.cat([x, fill.get(k, 0 * more)], 1) for k, x in inputs.items() if k in fill or "type_ids" in k
        }
        with torch.no_grad():
            logprobs = theirs(**{**inputs, **longer}, use_cache=False).logits[0, length - 1 :].log_softmax(-1)
        assert logprobs.argmax(-1).tolist() == ids
        assert completions[index].logprobs[: len(ids)] == pytest.approx(logprobs.amax(-1).tolist(), abs=TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize("with_tower", [False, True], ids=["frozen", "train_vision"])
def test_the_real_smolvlm(with_tower, image_recipe, tmp_path, online):
    from transformers import AutoProcessor

    # The wide images are then split into two tiles and an overview.
    args = {"size": {"longest_edge": 768}}
    rows = ROWS[:3] if with_tower else ROWS
    keys = image_recipe | {"processor_args": args, "data": seeing.write_rows(tmp_path / "data", rows)}
    ours, theirs = pair(REAL, keys, tmp_path, with_tower)
    if with_tower:
        theirs.base_model.model.model.vision_model.gradient_checkpointing_enable({"use_reentrant": False})
        theirs.train()
    assert_same_step(ours, theirs, AutoProcessor.from_pretrained(REAL, **args), tmp_path / "data", rows)
