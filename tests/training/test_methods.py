"""Whole runs with each method: their folders, resumes, new tokens and refusals."""

import json
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import anytune
from anytune.errors import InputError
from tests import methods, new_tokens, oracle
from tests.exports import cases
from tests.parity.compare import LOSS_TOLERANCE, prepare
from tests.resuming import outcome_of, record_of, stop_after
from tests.tiers import tiered
from tests.tiny import relative_error

FULL = {"method": "full", "rank": 16, "alpha": 32, "lr": 1e-3}
MIXTRAL = {"family": "mixtral", "num_local_experts": 3}


def held_out_loss(model, recipe, tmp_path, /, **keys):
    rows = prepare(recipe, out=tmp_path / "other", **keys).job.splits.training
    return oracle.mean_loss(model, rows).item()


@pytest.mark.parametrize(
    "base", tiered([methods.TIED, MIXTRAL, methods.GPT2], quick=[0]), ids=["tied", "mixtral", "gpt2"]
)
def test_a_full_run_is_a_transformers_model_in_its_bases_layout(recipe, model_folder, tmp_path, command, base):
    folder = model_folder(**base, dtype=torch.bfloat16)
    run = anytune.train(**recipe | FULL | {"model": folder}, eval_data=recipe["data"], train_on="last")
    model = cases.loaded(run.path)
    assert AutoModelForCausalLM.from_pretrained(run.path).dtype == torch.float32
    assert abs(held_out_loss(model, recipe, tmp_path, model=folder, train_on="last") - run.eval_loss) <= LOSS_TOLERANCE
    assert run.eval_loss < record_of(run.path)["first_eval_loss"]
    assert cases.on_disk(run.path).keys() == cases.on_disk(folder).keys()
    assert not list(run.path.glob("adapter*"))
    # Both bring the run's own labelling.
    for name in (run.path, *(run.path / "checkpoints").iterdir()):
        result = command("eval", name, "--json", data=recipe["data"], precision="fp32", device="cpu")
        assert abs(json.loads(result.out)["loss"] - run.eval_loss) <= LOSS_TOLERANCE


@pytest.mark.slow
def test_a_full_run_is_exported_trained_on_and_replaced(recipe, tmp_path):
    keys = recipe | FULL
    run = anytune.train(**keys).path
    narrow = AutoModelForCausalLM.from_pretrained(cases.export(run, quant="bf16"))
    assert narrow.dtype == torch.bfloat16
    with pytest.raises(InputError, match="is a full fine-tune, so it has no adapter"):
        cases.export(run, "peft", out=tmp_path / "peft")
    for inside in (run, run / "checkpoints/step-000003"):
        with pytest.raises(InputError, match="also holds the model"):
            anytune.train(**keys | {"model": inside}, overwrite=True)
    # A checkpoint has no tokenizer of its own.
    for name, start in (("next", run), ("again", run / "checkpoints/step-000003")):
        anytune.train(**recipe | {"model": start, "out": tmp_path / name}, max_steps=1)
    anytune.train(**recipe, overwrite=True, max_steps=1)
    assert not (run / "config.json").exists() and not list(run.rglob("model.safetensors"))


@pytest.mark.parametrize(
    "keys",
    tiered(
        [
            FULL | {"optimizer": "adamw8bit", "keep_best": True, "eval_split": 0.2, "chat_template": "chatml"},
            {
                "method": "dora",
                "quantize": "nf4",
                "init": "loftq",
                "dropout": 0.2,
                "targets": "all-linear,embed_tokens",
            },
            {"modules_to_save": "embed_tokens,lm_head,norm", "chat_template": "chatml", "rope_scaling": "yarn:2"},
        ],
        slow=[0, 1],
    ),
    ids=["full", "dora", "modules"],
)
def test_a_resumed_run_has_the_same_bits(recipe, model_folder, tmp_path, keys):
    base = model_folder(**methods.TIED, vocab_size=new_tokens.BASE)
    keys = recipe | {"model": base, "epochs": 2, "samples": 1} | keys
    unbroken = anytune.train(**keys | {"out": tmp_path / "unbroken"}).path
    stop_after(3, **keys)
    run = anytune.train(**keys, resume=True).path
    assert outcome_of(run) == outcome_of(unbroken) and record_of(run)["resumed_at"] == [3]
    (result,) = run.glob("*model.safetensors")
    result.write_bytes(b"")
    assert outcome_of(anytune.train(run / "recipe.yaml", resume=True).path) == outcome_of(unbroken)


@pytest.mark.parametrize(
    ("base", "keys"),
    tiered(
        [
            (methods.TIED, FULL),
            ({"family": "phi"}, FULL),
            (methods.TIED, {"modules_to_save": methods.TABLES}),
            ({"family": "phi"}, {"modules_to_save": ["lm_head"]}),
            ({"family": "phi"}, {"bias": "all"}),
        ],
        slow=[2],
    ),
    ids=["full, tied", "full", "both tables", "the head", "the head's bias"],
)
def test_new_tokens_go_with_each_method(recipe, tmp_path, base, keys):
    folder = new_tokens.save_model(tmp_path / "model", **base)
    run = anytune.train(**recipe | keys | {"model": folder}, eval_data=recipe["data"])
    with warnings.catch_warnings(action="ignore"):
        theirs = cases.loaded(run.path) if keys is FULL else AutoPeftModelForCausalLM.from_pretrained(run.path)
    assert len(AutoTokenizer.from_pretrained(run.path)) == theirs.config.vocab_size == new_tokens.GROWN
    assert abs(held_out_loss(theirs, recipe, tmp_path, model=folder) - run.eval_loss) <= LOSS_TOLERANCE
    for model in (anytune.load(run, precision="fp32", device="cpu")[0], cases.loaded(cases.export(run.path))):
        assert relative_error(new_tokens.logits(model), new_tokens.logits(theirs)) < 1e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (FULL | {"quantize": "nf4"}, "trains the base's own weights, but quantize is 'nf4'"),
        (FULL | {"init_adapter": "somewhere"}, "cannot start from init_adapter"),
        ({"init": "loftq"}, "the base is not quantised"),
        ({"modules_to_save": "lm_haed"}, "matches no module with weights. Did you mean 'lm_head'"),
        ({"modules_to_save": "layers"}, "nothing is adapted"),
        ({"modules_to_save": "down_proj", "quantize": "nf4"}, "down_proj.weight', which is quantised"),
        ({"modules_to_save": "lm_head"}, "only one of its tied .* Set modules_to_save to embed_tokens,lm_head"),
        ({"method": "dora", "targets": "lm_head"}, "DoRA on the head"),
        ({"targets": "embed_tokens"}, "beside an adapter on the embedding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_do_not_go_together_are_refused_before_loading(recipe, tmp_path, keys, message):
    folder = new_tokens.save_model(tmp_path / "model", **methods.TIED)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        anytune.train(**recipe | {"model": folder} | keys)


def test_keys_that_a_method_cannot_use_are_named(recipe, command, model_folder):
    told = command("plan", model=recipe["model"], method="full", rank=8, dropout=0.1, lr=2e-3).err
    assert "does not use the recipe's rank, dropout" in told and "10 times above the usual 0.0002" in told
    plan = command("plan", model=model_folder(**methods.TIED), bias="all", modules_to_save="lm_head,o_proj")
    assert "bias 'all' trains nothing" in plan.err and "o_proj in modules_to_save will be fully trained" in plan.err
    assert "lm_head, o_proj fully trained" in plan.out and "no longer tied" in plan.out


@pytest.mark.slow
def test_a_run_takes_its_rope_scaling_everywhere(recipe, model_folder, tmp_path, command, capsys):
    short, parameters = model_folder(max_position_embeddings=32), {"rope_theta": 10000.0, "rope_type": "linear"}
    twin = model_folder(max_position_embeddings=128, rope_parameters=parameters | {"factor": 4.0})
    run = anytune.train(**recipe | {"model": short}, rope_scaling="linear:4", eval_data=recipe["data"])
    expected = cases.logits(oracle.adapted_model(twin, run.path))
    assert relative_error(cases.logits(oracle.adapted_model(short, run.path)), expected) > 0.01
    merged, portable = cases.loaded(cases.export(run.path)), cases.export(run.path, "peft", out=tmp_path / "peft")
    assert merged.config.max_position_embeddings == 128 and "cannot hold rope_scaling" in capsys.readouterr().err
    for model in (merged, *(anytune.load(x, precision="fp32", device="cpu")[0] for x in (run, portable))):
        assert relative_error(cases.logits(model), expected) < 1e-5
    result = command("eval", run.path, "--json", data=recipe["data"], precision="fp32", device="cpu")
    assert abs(json.loads(result.out)["loss"] - run.eval_loss) <= LOSS_TOLERANCE
    anytune.load_adapter(oracle.base_model(short), run)
    assert "was trained with rope_scaling" in capsys.readouterr().err
    assert "rope_scaling" in command("export", run.path, to="gguf-adapter", out=tmp_path / "gguf").err


@pytest.mark.full
def test_answers_before_training_are_the_bases(recipe, tmp_path):
    keys = recipe | {"samples": 1, "precision": "bf16", "lr": 0.05}
    runs = [anytune.train(**keys | extra | {"out": tmp_path / str(len(extra))}) for extra in ({}, FULL | {"lr": 0.05})]
    (lora,), (full,) = (record_of(run.path)["samples"] for run in runs)
    assert full["before"]["text"][:8] == lora["before"]["text"][:8] != full["after"]["text"][:8]
