"""Each preference objective against TRL's own trainer, which gets our ids and labels and a step as one batch."""

import math
from collections import Counter

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from anytune.data.batching import Limits, every_micro_batch
from tests import oracle, tiny
from tests.families import FUSED, NEWER, long_rope
from tests.parity.compare import row_logprobs
from tests.preferences import OBJECTIVES, Steps, keys_for
from tests.tiers import grid
from tests.tiny import relative_error

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore")]

TOLERANCE = 1e-4


def trl_trainer(model, recipe, folder):
    """It takes the model as it is now for its reference. Its own rows are never used."""
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    weights = {"desirable_weight": recipe.desirable_weight, "undesirable_weight": recipe.undesirable_weight}
    trainer, config, own = {
        "dpo": (DPOTrainer, DPOConfig, {}),
        "ipo": (DPOTrainer, DPOConfig, {"loss_type": "ipo"}),
        "orpo": (ORPOTrainer, ORPOConfig, {}),
        "simpo": (CPOTrainer, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": recipe.simpo_gamma}),
        "kto": (KTOTrainer, KTOConfig, weights),
    }[recipe.objective]
    args = config(output_dir=folder, beta=recipe.beta, use_cpu=True, bf16=False, report_to="none", **own)
    rows = Dataset.from_list([{"prompt": "the ship", "chosen": " sails", "rejected": " north"}] * 2)
    return trainer(model=model, args=args, train_dataset=rows, processing_class=tiny.tokenizer())


def trl_batch(trainer, objective, units):
    def prompt(row):
        return row.input_ids[: row.first_label]

    def answer(row):
        return [label for label in row.labels if label != -100]

    if objective == "kto":
        rows = [row for (row,) in units]
        # TRL gives each row the answer of the one before it in its batch.
        return trainer.data_collator(
            [
                {"prompt_ids": prompt(row), "completion_ids": answer(row), "label": row.extras["preferred"]}
                | {"KL_completion_ids": answer(rows[index - 1])}
                for index, row in enumerate(rows)
            ]
        )
    if objective in ("dpo", "ipo"):
        assert all(prompt(chosen) == prompt(rejected) for chosen, rejected in units)
        rows = [{"prompt_ids": prompt(x), "chosen_ids": answer(x), "rejected_ids": answer(y)} for x, y in units]
        return trainer.data_collator(rows)
    batch = {}
    for side, rows in zip(("chosen", "rejected"), zip(*units, strict=True), strict=True):
        columns = {"input_ids": [x.input_ids for x in rows], "attention_mask": [[1] * len(x) for x in rows]}
        for name, values in (columns | {"labels": [x.labels for x in rows]}).items():
            filler = -100 if name == "labels" else 0
            batch[f"{side}_{name}"] = pad_sequence(list(map(torch.tensor, values)), True, filler)
    return batch


def trl_metrics(trainer):
    logged = (getattr(trainer, "_metrics", None) or trainer._stored_metrics)["train"]
    names = {"margin": "rewards/margins", "accuracy": "rewards/accuracies", "kl": "kl"}
    found = {ours: float(logged[theirs][-1]) for ours, theirs in names.items() if logged.get(theirs)}
    logged.clear()
    return found


def assert_learns_as_trl(keys, start, tmp_path):
    """Returns the lines of metrics."""
    is_nf4 = keys["quantize"] == "nf4"
    if start == "trained":
        keys = {key: x for key, x in keys.items() if key not in ("rank", "alpha")}
        keys["init_adapter"] = oracle.save_adapter(keys["model"], tmp_path / "start")
    ours = Steps(keys, Limits(150, max_cached_prefix=150))
    recipe, theirs = ours.job.recipe, oracle.base_model(keys["model"], nf4=is_nf4)
    if start == "trained":
        theirs = oracle.adapted_model(keys["model"], keys["init_adapter"], nf4=is_nf4)
    else:
        theirs = get_peft_model(theirs, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=4))
    expected = oracle.trainable(theirs)
    for name, weight in expected.items():
        weight.data.copy_(ours.stepper.parameters[name])
    trainer, lines = trl_trainer(theirs, recipe, tmp_path / "trl"), []
    optimizer = torch.optim.AdamW(expected.values(), lr=recipe.lr, weight_decay=0)
    for units, line in zip(ours.units, ours, strict=True):
        optimizer.zero_grad()
        loss = trainer.compute_loss(theirs.train(), trl_batch(trainer, recipe.objective, units))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(expected.values(), recipe.max_grad_norm)
        # While a fresh B is zero, so is the gradient of A.
        pairs = {name: (grad, expected[name].grad) for name, grad in ours.gradients().items()}
        errors = {name: relative_error(x, y) if x.any() or y.any() else 0.0 for name, (x, y) in pairs.items()}
        print(f"{recipe.objective}, step {line['step']}: loss {line['loss']:.6f}, off by ", end="")
        print(f"{abs(line['loss'] - loss.item()):.1e}, gradients by {max(errors.values()):.1e}")
        assert line["loss"] == pytest.approx(loss.item(), abs=TOLERANCE)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=TOLERANCE)
        assert errors.keys() == expected.keys() and all(error <= TOLERANCE for error in errors.values()), errors
        metrics = trl_metrics(trainer)
        if line["step"] == 1:
            # Margins of zero are ties, which rounding breaks.
            metrics.pop("accuracy", None)
        assert "margin" in metrics and {name: line[name] for name in metrics} == pytest.approx(metrics, abs=TOLERANCE)
        # AdamW turns a gradient near its eps into a whole step, so rounding there would part the two models.
        for name, grad in ours.gradients().items():
            expected[name].grad.copy_(grad)
        optimizer.step()
        lines.append(line)
    assert len(lines) == 3
    return lines


@grid(
    objective=OBJECTIVES,
    start=["fresh", "trained"],
    quantize=["none", "nf4"],
    quick=[(objective, "trained", "none") for objective in OBJECTIVES] + [("dpo", "fresh", "nf4")],
    rest="slow",
)
def test_loss_metrics_and_every_gradient_are_trls(recipe, tmp_path, objective, start, quantize):
    lines = assert_learns_as_trl(keys_for(objective, recipe) | {"quantize": quantize}, start, tmp_path)
    if objective == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) != lines[1]["loss"]
    if objective == "kto":
        assert any(line["kl"] > 1e-3 for line in lines), "a KL of zero would hide its estimate"


def figures_of(steps):
    """Each step's metrics and gradients."""
    names = ("loss", "grad_norm", "margin", "chosen_logprob", "rejected_logprob")
    return [([line[name] for name in names], steps.gradients()) for line in steps]


def assert_same_figures(found, expected):
    for (metrics, gradients), (expected_metrics, expected_gradients) in zip(found, expected, strict=True):
        assert metrics == pytest.approx(expected_metrics, abs=TOLERANCE, rel=TOLERANCE)
        assert all(relative_error(x, expected_gradients[name]) <= TOLERANCE for name, x in gradients.items())


@grid(objective=[*OBJECTIVES, "kto on pairs"], quick=["dpo", "orpo"], rest="slow")
def test_any_token_budget_and_no_sharing_give_the_same_result(recipe, tmp_path, objective):
    keys = keys_for(objective.split()[0], recipe) | {"system": " ".join(tiny.WORDS)}
    keys |= {"init_adapter": oracle.save_adapter(keys["model"], tmp_path / "start"), "lr": 1e-4}
    if objective == "kto on pairs":
        keys["data"] = keys_for("dpo", recipe)["data"]
    expected, seen = figures_of(Steps(keys, Limits(10_000))), Counter()
    for changes, limits in [
        ({}, Limits(1)),
        ({"recompute": "all"}, Limits(1, max_cached_prefix=999)),
        ({}, Limits(140, max_cached_prefix=20)),
        ({"share_prefix": False}, Limits(1)),
        ({"share_prefix": False}, Limits(10_000)),
        ({"kernels": "reference"}, None),
    ]:
        steps = Steps(keys | changes, limits)
        for batches, long_units, their_rows in map(steps.stepper.scorer.lay_out, steps.units):
            seen.update({"whole": len(batches), "long": len(long_units)})
            seen["cached"] += any(batch.continuations for batch in (*batches, *their_rows))
            largest = max(steps.stepper.scorer.limits.max_tokens, steps.job.splits.longest_row)
            assert all(x.tokens <= largest for x in every_micro_batch([y.source for y in (*batches, *their_rows)]))
        assert_same_figures(figures_of(steps), expected)
    assert seen["whole"] and seen["cached"] and (seen["long"] or objective == "kto"), seen


OWN_LAYERS = {
    "gpt2 with dropout": {"family": "gpt2"},
    "opt with dropout": {"family": "opt", "ffn_dim": 88, "word_embed_proj_dim": 48},
    "cohere": {"family": "cohere", "logit_scale": 0.5},
}
FAMILIES = FUSED | NEWER | OWN_LAYERS


@grid(family=FAMILIES, quick=["gpt2 with dropout"], slow=["opt with dropout", "qwen3_5", "qwen3_moe", "gemma3"])
def test_dpo_in_every_family_is_that_of_its_own_layers_without_dropout(recipe, model_folder, family):
    keys = keys_for("dpo", recipe, count=8) | {"model": model_folder(**FAMILIES[family]), "dropout": 0.3}
    ours = Steps(keys | {"recompute": "all", "max_grad_norm": 0}, Limits(90, max_cached_prefix=90))
    targets = list(ours.job.start.modules)
    theirs = get_peft_model(oracle.base_model(keys["model"]), LoraConfig(target_modules=targets, r=4)).eval()
    expected, steps = oracle.trainable(theirs), iter(ours)
    for units in ours.units:
        for name, weight in expected.items():
            weight.data.copy_(ours.stepper.parameters[name])
        rows = [row for unit in units for row in unit]
        with torch.no_grad(), theirs.disable_adapter():
            reference = torch.stack([x.sum() for x in row_logprobs(theirs, rows)])
        ratios = (torch.stack([x.sum() for x in row_logprobs(theirs, rows)]) - reference).view(-1, 2)
        theirs.zero_grad()
        (loss := torch.nn.functional.softplus(0.2 * (ratios[:, 1] - ratios[:, 0])).mean()).backward()
        assert next(steps)["loss"] == pytest.approx(loss.item(), abs=TOLERANCE)
    assert all(relative_error(x, expected[name].grad) <= TOLERANCE for name, x in ours.gradients().items())
    if family in OWN_LAYERS:
        layers = [x for x in ours.stepper.network.model.modules() if getattr(x, "gradient_checkpointing", False)]
        assert layers and all(layer.training for layer in layers), "transformers would not recompute them"


def test_ktos_mismatched_rows_get_the_rope_of_their_own_length(recipe, model_folder, tmp_path):
    """They are longer than any row of the data, and than LongRoPE's switch."""
    long, short = " ".join(tiny.WORDS * 2), "the ship"
    rows = [{"prompt": x, "completion": y, "label": x == long} for x, y in [(long, short), (short, long)] * 6]
    keys = keys_for("kto", recipe) | {"data": rows}
    longest = max(map(len, Steps(keys).job.splits.training))
    ours = Steps(keys | {"model": (base := model_folder(**long_rope(longest + 1)))})
    next(iter(ours))
    mismatched = [row for (row,) in ours.ready.objective._mismatched(ours.units[0])]
    assert ours.stepper.workspace.packing.shares and max(map(len, mismatched)) > longest + 1
    expected = [x.sum().item() for x in row_logprobs(oracle.base_model(base), mismatched)]
    assert [ours.ready.objective.reference.logprobs[x.digest] for x in mismatched] == pytest.approx(expected, abs=1e-3)
