"""Whole runs whose template has tokens that the base lacks, or never learned."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import anytune
from anytune.data.splits import Splits
from anytune.errors import InputError, TrainingError
from anytune.models.adapters.lora import Lora, attached_lora
from anytune.planner.search import Planner
from anytune.training.divergence import check_learned
from anytune.training.new_tokens import special_tokens, with_room_for_new_tokens
from tests import new_tokens, oracle, tiny
from tests.new_tokens import BASE, CLOSE, GROWN, OPEN, UNUSED, logits
from tests.parity.compare import LOSS_TOLERANCE, prepare
from tests.tiers import tiered
from tests.tiny import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}


def zero_rows(model):
    model.get_input_embeddings().weight[[OPEN, CLOSE]] = 0


def plan_of(run):
    return json.loads((run / "run.json").read_bytes())["plan"]


def rows_of(prepared):
    return attached_lora(prepared.stepper.network.model).tokens.trained


@pytest.mark.parametrize(
    ("model", "targets"),
    tiered(
        [
            (TIED, "all-linear"),
            ({"family": "phi"}, "all-linear"),
            (TIED, "lm_head,q_proj"),
            ({}, "lm_head,q_proj"),
            ({"vocab_size": GROWN, "change": zero_rows}, "all-linear"),
        ],
        slow=[0],
    ),
    ids=["tied", "untied with a bias", "LoRA on a tied head", "LoRA on the head", "never trained"],
)
def test_a_run_loads_everywhere_with_the_same_logits(recipe, tmp_path, model, targets):
    folder, run = new_tokens.save_model(tmp_path / "model", **model), recipe["out"]
    result = anytune.train(**recipe | {"model": folder, "targets": targets, "eval_data": recipe["data"]})
    theirs = new_tokens.adapted_model(folder, run)
    rows = prepare(recipe, model=folder, out=tmp_path / "other").job.splits.training
    assert abs(oracle.mean_loss(theirs, rows).item() - result.eval_loss) <= LOSS_TOLERANCE
    assert all(
        len(x) < BASE for name, x in load_file(run / "adapter_model.safetensors").items() if "lora_B" not in name
    )

    ours, tokenizer = anytune.load(run, precision="fp32")
    assert ours.config.vocab_size == len(tokenizer) == GROWN
    assert (ours.lm_head.weight is ours.get_input_embeddings().weight) == (model == TIED)
    anytune.save_adapter(ours, tmp_path / "again")
    assert {path.name for path in (tmp_path / "again").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    for loaded in (
        ours,
        AutoPeftModelForCausalLM.from_pretrained(run),
        new_tokens.adapted_model(folder, tmp_path / "again"),
        anytune.load_adapter(oracle.base_model(folder), run),
    ):
        assert relative_error(logits(loaded), logits(theirs)) < 1e-5


@pytest.mark.slow
def test_the_commands_read_the_rows_and_init_adapter_continues_them(recipe, tmp_path, command):
    folder, run = new_tokens.save_model(tmp_path / "model"), recipe["out"]
    first = anytune.train(**recipe | {"model": folder, "eval_data": recipe["data"]})
    assert plan_of(run)["tokens"] == {
        "value": f"trainable rows for <|open|>, <|unused|>, <|close|>; the vocabulary grows from {BASE} to {GROWN}",
        "reason": "new",
    }
    outcome = command("eval", run, "--json", data=recipe["data"], precision="fp32")
    assert abs(json.loads(outcome.out)["loss"] - first.eval_loss) <= LOSS_TOLERANCE
    assert command("chat", run, prompt="the ship", max_new_tokens=3).code == 0

    # Only the run's tokenizer now knows the new tokens.
    tiny.tokenizer().save_pretrained(folder)
    ours = prepare(recipe, model=folder, init_adapter=run, out=tmp_path / "second")
    assert ours.plan["tokens"].reason == "from init_adapter"
    assert abs(ours.step(1, ours.job.splits.training, 0.0).loss - first.eval_loss) <= LOSS_TOLERANCE


def test_new_rows_start_apart_and_the_end_token_from_the_bases(recipe, tmp_path):
    folder = new_tokens.save_model(tmp_path / "model")
    ours, again = (prepare(recipe, model=folder, seed=seed) for seed in (0, 1))
    assert list(rows_of(ours)) == ["model.embed_tokens", "lm_head"]
    for name, rows in rows_of(ours).items():
        assert rows.ids == (OPEN, UNUSED, CLOSE) and torch.equal(rows.values, rows_of(again)[name].values)
        end = ours.stepper.network.model.get_submodule(name).weight[2]
        assert [relative_error(row, end) < 0.2 for row in rows.values] == [False, False, True]
        assert relative_error(rows.values[0], rows.values[1]) > 0.5
    assert ours.job.meta_model.config.vocab_size == BASE


def test_a_row_that_only_the_embedding_never_learned_keeps_its_value_in_the_head(recipe, tmp_path):
    ours = prepare(recipe, model=new_tokens.save_model(tmp_path / "model", vocab_size=GROWN, change=zero_rows))
    assert ours.plan["tokens"].value == "trainable rows for <|open|>, <|close|>"
    assert ours.plan["tokens"].reason == "never trained, near zero"
    assert torch.equal(rows_of(ours)["lm_head"].values, ours.stepper.network.model.lm_head.weight[[OPEN, CLOSE]])
    assert rows_of(ours)["model.embed_tokens"].values.norm(dim=1).min() > 0.1


def test_a_base_that_ends_answers_with_the_token_is_left_as_it_is(recipe, tmp_path):
    def change(model):
        zero_rows(model)
        model.lm_head.bias[CLOSE] = 20

    ours = prepare(recipe, model=new_tokens.save_model(tmp_path / "model", "phi", vocab_size=GROWN, change=change))
    assert "tokens" not in ours.plan and not rows_of(ours)


def test_a_random_model_gets_no_rows(recipe):
    ours = prepare(recipe)
    assert ours.job.special.old and "tokens" not in ours.plan
    assert all(".lora_" in name for name in ours.stepper.parameters)


def test_tokens_added_in_spare_rows_are_new_and_those_of_held_out_rows_grow_the_vocabulary(recipe, tmp_path):
    rows = prepare(recipe, model=new_tokens.save_model(tmp_path / "model")).job.splits.training
    padded, exact = tiny.model(vocab_size=GROWN + 9), tiny.model(vocab_size=BASE)
    special = special_tokens(
        padded, new_tokens.tokenizer(), BASE, Splits(rows, (), frozenset({OPEN, CLOSE})), Lora(), None
    )
    assert (special.new, special.old, set(special.ends)) == ({OPEN, CLOSE}, set(), {CLOSE})
    assert special_tokens(exact, new_tokens.tokenizer(), BASE, Splits([], rows), Lora(), None).new == {
        OPEN,
        UNUSED,
        CLOSE,
    }


def test_init_adapter_makes_nothing_else_trainable(recipe, tmp_path, monkeypatch):
    folder = new_tokens.save_model(tmp_path / "zeros", vocab_size=GROWN, change=zero_rows)
    ours = prepare(recipe, model=folder, init_adapter=oracle.save_adapter(folder, tmp_path / "start"))
    assert not rows_of(ours) and ours.plan["tokens"].value.startswith(
        "no trainable rows for <|open|>, <|close|>, since"
    )

    monkeypatch.setattr("anytune.training.prepare.load_model", pytest.fail)
    with pytest.raises(InputError, match=r"token '<\|open\|>'.* has no embedding in the model or in adapter"):
        prepare(recipe, model=new_tokens.save_model(tmp_path / "small"), init_adapter=tmp_path / "start")


def test_the_prediction_counts_a_resize(recipe):
    sizing = prepare(recipe).job.planner.sizing
    size, width = sizing.meta_model.get_input_embeddings().weight.shape
    lora = with_room_for_new_tokens(sizing.meta_model, sizing.lora, frozenset({size + 9999}))
    plain, grown = (Planner.of(replace(sizing, lora=x)).footprint for x in (sizing.lora, lora))
    assert (
        grown.resident.weight_bytes - plain.resident.weight_bytes
        == grown.resident.trained_bytes - plain.resident.trained_bytes
        == 2 * 10_000 * width * 4
    )
    assert grown.vocabulary == size + 10_000 and grown.resident.loading_bytes >= grown.vocabulary * width * 4


def test_rows_count_as_learning_and_must_be_finite(recipe, tmp_path):
    result = attached_lora(prepare(recipe, model=new_tokens.save_model(tmp_path / "model")).stepper.network.model)
    start, rows = replace(result, tokens=copy.deepcopy(result.tokens)), result.tokens.trained["lm_head"].values.data
    with pytest.raises(TrainingError, match="changed no weight"):
        check_learned(start, result)
    rows += 1
    check_learned(start, result)
    rows[0, 0] = torch.nan
    with pytest.raises(TrainingError, match="not finite"):
        check_learned(start, result)


@pytest.mark.full
def test_on_a_simulated_gpu_rows_add_no_wait_and_no_gradient_of_a_whole_table():
    pytest.importorskip("triton")
    from tests.simulated_gpu import LLAMA_8B, simulated_gpu
    from tests.training.test_gpu_path import rows_of as rows_of_lengths

    sizes, rows, peaks, trained = replace(LLAMA_8B, layers=2), rows_of_lengths([300, 200]), [], []
    for added in (0, 2):
        with simulated_gpu("h100") as gpu:
            sizing = gpu.sizing(sizes, rows)
            last = len(sizing.meta_model.get_input_embeddings().weight) - 1 + added
            sizing = replace(sizing, lora=with_room_for_new_tokens(sizing.meta_model, sizing.lora, frozenset({last})))
            stepper = gpu.load(sizes, sizing)
            # The step raises if the host waits for the device.
            gpu.step(stepper, rows)
            peaks.append(gpu.peak_bytes)
            trained.append(len(stepper.parameters))
    assert trained[1] > trained[0]
    # A whole table is about 1 GiB.
    assert peaks[1] - peaks[0] < 32 << 20
