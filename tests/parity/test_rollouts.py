"""GRPO and distillation against TRL's own trainers, which get our completions in place of their own samples."""

from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from anytune.data.batching import Limits
from anytune.inference.rollouts.player import Player
from tests import oracle, tiny
from tests.families import FUSED, NEWER
from tests.int16 import on_x86
from tests.preferences import Steps
from tests.rollouts import keys_for, level, prompts, vowels
from tests.tiers import grid, slow
from tests.tiny import relative_error

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore")]

TOLERANCE = 1e-4
SMALL = Limits(40, max_cached_prefix=150)


def sometimes(completions, level, **_):
    return [None if len(text) % 3 == 0 else len(text) / 10 for text in completions]


async def lengths(completion_ids, **_):
    return list(map(len, completion_ids))


# Our keys, and TRL's where they differ. A high rate and a narrow clip make the ratios matter within three steps.
REUSED = {"iterations": 3, "epsilon": 0.02, "lr": 3e-4}
OPTIONS = {
    "defaults": {},
    "no deviation": {"scale_rewards": False},
    "cut-off completions masked": {"mask_cut_off": True},
    "temperature": {"temperature": 0.7},
    "KL penalty": {"beta": 0.3},
    "KL penalty from a trained adapter, on NF4": {"beta": 0.3, "init_adapter": True, "quantize": "nf4"},
    "several updates": REUSED,
    "a higher upper clip": REUSED | {"epsilon_high": 0.06},
    "sequence-level ratios": REUSED | {"importance_sampling_level": "sequence", "epsilon": 0.025},
    "weighted rewards": {"reward": [vowels, sometimes, lengths], "reward_weights": [1, -2, 0.25]},
    "rewards that may not apply": {"reward": [sometimes]},
    "all at once": REUSED | {"beta": 0.1, "temperature": 1.3, "mask_cut_off": True, "scale_rewards": False},
}


@pytest.fixture
def played(monkeypatch):
    """The rollouts of each batch."""
    batches, play = [], Player.play
    monkeypatch.setattr(Player, "play", lambda self, some, scorer: batches.append(some) or play(self, some, scorer))
    return batches


def their_model(ours, keys):
    is_nf4 = keys.get("quantize") == "nf4"
    if "init_adapter" in keys:
        theirs = oracle.adapted_model(keys["model"], keys["init_adapter"], nf4=is_nf4)
    else:
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=list(ours.job.start.modules), r=4)
        theirs = get_peft_model(oracle.base_model(keys["model"], nf4=is_nf4), config)
    for name, weight in (trained := oracle.trainable(theirs)).items():
        weight.data.copy_(ours.stepper.parameters[name])
    return theirs, trained


def their_batch(trainer, rollouts):
    """TRL decodes, rewards and weighs the completions itself."""
    with (
        patch.object(trainer, "_tokenize_prompts", return_value=([x.prompt.input_ids for x in rollouts], None)),
        patch.object(trainer, "_generate_single_turn", return_value=trainer.sampled([x.ids for x in rollouts])),
    ):
        trainer.model.train()
        return trainer._generate_and_score_completions([dict(x.task["columns"]) for x in rollouts])


def their_arguments(recipe, rows, folder):
    sizes = {"per_device_train_batch_size": rows, "max_completion_length": recipe.max_new_tokens}
    return sizes | {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "temperature": recipe.temperature,
    }


def assert_same_step(name, ours, line, loss, expected, optimizer):
    """Then makes our update on their model."""
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(expected.values(), ours.job.recipe.max_grad_norm)
    pairs = {key: (grad, expected[key].grad) for key, grad in ours.gradients().items()}
    errors = {key: relative_error(x, y) if x.any() or y.any() else 0.0 for key, (x, y) in pairs.items()}
    print(f"{name}, step {line['step']}: loss {line['loss']:.6f}, off by {abs(line['loss'] - loss.item()):.1e}", end="")
    print(f", gradients by {max(errors.values()):.1e}")
    assert line["loss"] == pytest.approx(loss.item(), abs=TOLERANCE)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=TOLERANCE) != 0
    assert errors.keys() == expected.keys() and max(errors.values()) <= TOLERANCE, errors
    for key, grad in ours.gradients().items():
        expected[key].grad.copy_(grad)
    optimizer.step()


@grid(option=OPTIONS, quick=["defaults", "all at once"], rest="slow")
def test_grpos_loss_metrics_and_gradients_are_trls(recipe, model_folder, tmp_path, played, option):
    from trl import GRPOConfig, GRPOTrainer

    keys = keys_for("grpo", recipe, model_folder, count=9) | {"reward": [level], "max_steps": 3} | OPTIONS[option]
    if "init_adapter" in keys:
        keys["init_adapter"] = oracle.save_adapter(keys["model"], tmp_path / "start")
    ours = Steps(keys, SMALL)
    (theirs, expected), recipe = their_model(ours, keys), ours.job.recipe
    same = ("beta", "epsilon", "epsilon_high", "importance_sampling_level", "scale_rewards")
    config = GRPOConfig(
        **their_arguments(recipe, recipe.batch_size * recipe.generations, tmp_path / "trl"),
        **{key: getattr(recipe, key) for key in same},
        reward_weights=keys.get("reward_weights"),
        num_generations=recipe.generations,
        num_iterations=recipe.iterations,
        mask_truncated_completions=recipe.mask_cut_off,
    )
    rows = Dataset.from_list(prompts(9))
    trainer = GRPOTrainer(theirs, keys["reward"], config, rows, processing_class=tiny.tokenizer())
    trainer.sampled, trainer.current_gradient_accumulation_steps = lambda ids: (ids, None, None), 1
    optimizer, lines = torch.optim.AdamW(expected.values(), lr=recipe.lr, weight_decay=0), []
    for line in ours:
        if len(lines) % recipe.iterations == 0:
            # The tiny model's many end tokens are ordinary ones to its tokenizer, and TRL would decode them.
            texts = [x.text for x in played[-1]]
            with patch.object(trainer.processing_class, "batch_decode", return_value=texts):
                batch = their_batch(trainer, played[-1])
        assert_same_step(option, ours, line, trainer.compute_loss(theirs, batch), expected, optimizer)
        names = {"reward": "reward", "reward_std": "reward_std", "kl": "kl", "cut_off": "completions/clipped_ratio"}
        names["completion_tokens"] = "completions/mean_length"
        if recipe.iterations > 1 and recipe.importance_sampling_level == "token":
            names["clipped"] = "clip_ratio/region_mean"
        logged = {key: x[-1] for key, name in names.items() if (x := trainer._metrics["train"].get(name))}
        assert len(logged) >= 4 and {key: line[key] for key in logged} == pytest.approx(logged, abs=TOLERANCE)
        lines.append(line)
    assert len(lines) == 3 and all(0 < line["cut_off"] < 1 for line in lines)
    assert recipe.iterations == 1 or 0 < lines[-1]["clipped"] < 1, "the clip has to take part"
    assert not recipe.beta or lines[-1]["kl"] > 1e-4
    assert keys["reward"] != [level] or all(line["flat_groups"] > 0 for line in lines)


@pytest.mark.parametrize(
    "options",
    [{}, slow({"beta": 0}), slow({"beta": 0.3}), slow({"temperature": 1.6}), slow({"quantize": "nf4"})],
    ids=str,
)
def test_distillation_on_samples_is_trls(recipe, model_folder, tmp_path, played, options):
    from trl import DistillationConfig, DistillationTrainer

    keys = keys_for("distill", recipe, model_folder, count=9) | options
    keys["teacher_quantize"] = keys.get("quantize", "none")
    ours = Steps(keys, SMALL)
    (theirs, expected), recipe = their_model(ours, keys), ours.job.recipe
    beta = {"beta": options["beta"]} if "beta" in options else {}
    trainer = DistillationTrainer(
        model=theirs,
        teacher_model=oracle.base_model(keys["teacher"], nf4="quantize" in options),
        args=DistillationConfig(**their_arguments(recipe, recipe.batch_size, tmp_path / "trl"), **beta),
        train_dataset=Dataset.from_list(prompts(9)),
        processing_class=tiny.tokenizer(),
    )
    trainer.sampled, trainer.current_gradient_accumulation_steps = lambda ids: ids, 1
    optimizer = torch.optim.AdamW(expected.values(), lr=recipe.lr, weight_decay=0)
    for line in ours:
        loss = trainer.compute_loss(theirs, their_batch(trainer, played[-1]))
        assert_same_step(f"distill {options}", ours, line, loss, expected, optimizer)
    assert len(played) == 3


def plain_divergence(student, teacher, rows):
    """The mean KL over the rows' trained tokens, from transformers' whole logits. It is reversed on a sample."""
    total = 0
    for row, is_sample in rows:
        ids, is_trained = torch.tensor([row.input_ids]), torch.tensor(row.labels[1:]) != -100
        own, taught = (x(input_ids=ids).logits[0, :-1, : tiny.VOCABULARY][is_trained] for x in (student, teacher))
        first, second = (torch.distributions.Categorical(logits=x) for x in (own, taught.detach()))
        total += torch.distributions.kl_divergence(*((first, second) if is_sample else (second, first))).sum()
    return total / sum(row.label_count for row, _ in rows)


TEACHERS = {
    "the usual": {},
    "a mixed file": {"data": [*tiny.chats(2), *prompts(5), *tiny.chats(2, seed=1)]},
    "labels in a shared prefix": {"system": " ".join(tiny.WORDS * 2), "train_on": "all", "recompute": "all"},
    "an adapted head": {"targets": "q_proj,lm_head"},
    "no kernels": {"kernels": "reference"},
    "a teacher with its own layers": {"teacher": {"family": "cohere", "logit_scale": 0.5}},
    "a recurrent teacher": {"teacher": NEWER["qwen3_5"], "system": " ".join(tiny.WORDS)},
    "a padded head": {"teacher": {"vocab_size": 384}},
    "soft caps": {"model": FUSED["gemma2"], "teacher": FUSED["gemma2"] | {"hidden_size": 64}},
    "a student with its own layers": {"model": {"family": "cohere", "logit_scale": 0.5}},
}


@grid(case=TEACHERS, quick=["the usual", "a mixed file", "labels in a shared prefix"], rest="slow")
def test_distillation_on_answers_is_a_plain_forward_kl(recipe, model_folder, played, case):
    keys = keys_for("distill", recipe, model_folder) | {"data": tiny.chats(9)}
    keys |= {key: model_folder(**x) if isinstance(x, dict) else x for key, x in TEACHERS[case].items()}
    ours = Steps(keys, SMALL)
    (theirs, expected), teacher = their_model(ours, keys), oracle.base_model(keys["teacher"])
    optimizer = torch.optim.AdamW(expected.values(), lr=keys["lr"], weight_decay=0)
    for units, line in zip(ours.units, ours, strict=True):
        rows = [(row, False) for (row,) in units if not row.task] + [(x.row(), True) for x in played[-1]]
        assert_same_step(case, ours, line, plain_divergence(theirs, teacher, rows), expected, optimizer)
    assert len(played) == 3 and any(played) == (case == "a mixed file")


def sampler_gaps(keys):
    """For each sampled token of three steps, how far its log-probability in the update is from the sampler's."""
    ours, gaps = Steps(keys | {"reward": [vowels]}), []
    objective, loss = ours.ready.objective, type(ours.ready.objective).loss

    def watched(scores):
        sampled = {tuple(x["prompt_ids"] + x["completion_ids"]): x["logprobs"] for x in objective.rollout_lines}
        for (row,), (own,) in zip(scores.units, scores.logprobs(), strict=True):
            gaps.append((own.detach().cpu() - torch.tensor(sampled[tuple(row.input_ids)])).abs())
        return loss(objective, scores)

    objective.loss = watched
    assert len(list(ours)) == 3
    return torch.cat(gaps)


SAMPLERS = {"llama": {"temperature": 0.7}, "dora": {"method": "dora"}, "nf4": {"quantize": "nf4"}}
SAMPLERS |= {"full": {"method": "full"}, "gpt2": {"model": {"family": "gpt2"}}}
SAMPLERS |= {name: {"model": config} for name, config in (FUSED | NEWER).items() if name != "llama"}


@grid(case=SAMPLERS, quick=["llama"], slow=["dora", "nf4", "full", "gpt2", "gemma2", "qwen3_5"])
def test_the_sampler_and_the_update_agree_as_the_weights_change(recipe, model_folder, case):
    changes = {key: model_folder(**x) if isinstance(x, dict) else x for key, x in SAMPLERS[case].items()}
    gaps = sampler_gaps(keys_for("grpo", recipe, model_folder) | {"lr": 5e-3} | changes)
    assert len(gaps) > 100 and gaps.max() <= TOLERANCE


@pytest.mark.parametrize(("precision", "most"), [pytest.param("int16", 1e-2, marks=on_x86), slow("bf16", 0.2)])
def test_in_16_bits_they_differ_only_by_rounding(recipe, model_folder, device, precision, most):
    if device.type != "cpu" and precision == "int16":
        pytest.skip("int16 is for CPUs")
    assert sampler_gaps(keys_for("grpo", recipe, model_folder) | {"precision": precision}).max() <= most


@grid(objective=["grpo", "distill"], quick=["grpo"], rest="slow")
def test_any_token_budget_and_no_sharing_give_the_same_result(recipe, model_folder, objective):
    keys = keys_for(objective, recipe, model_folder, count=9) | {"system": " ".join(tiny.WORDS), "lr": 1e-4}

    def figures(limits, **changes):
        return [(line["loss"], steps.gradients()) for steps in [Steps(keys | changes, limits)] for line in steps]

    expected = figures(Limits(10_000))
    for found in (figures(Limits(1, 999), recompute="all"), figures(Limits(1), share_prefix=False)):
        for (loss, gradients), (expected_loss, expected_gradients) in zip(found, expected, strict=True):
            assert loss == pytest.approx(expected_loss, abs=TOLERANCE)
            moved = {name: x for name, x in gradients.items() if x.any()}
            assert moved and all(relative_error(x, expected_gradients[name]) <= TOLERANCE for name, x in moved.items())
