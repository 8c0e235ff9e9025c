import pytest

from anytune import InputError
from tests.recipe.test_axolotl import DEFAULTS
from tests.recipe.theirs import AXOLOTL_DPO

PAIR = {"chosen": "chosen", "rejected": "rejected"}
MEANT = DEFAULTS | {
    "model": "bases/harbour",
    "out": "runs/harbour",
    "data": "pairs.jsonl",
    "objective": "dpo",
    "rank": 6,
    "alpha": 9,
    "batch_size": 2,
    "lr": 4e-6,
    "chat_template": "chatml",
    "columns": {"prompt": "question", **PAIR},
    # What Axolotl does where the file says nothing.
    "beta": 0.1,
    "seed": 42,
    "max_length": 512,
    "long_rows": "drop",
}
KTO = {"objective": "kto", "columns": {"prompt": "question", "response": "completion", "label": "label"}}


def data(keys):
    return f"datasets: [{{path: pairs.jsonl, {keys}}}]"


HONOURED = {
    "": {},
    "dpo_beta: 0.2": {"beta": 0.2},
    "dpo_beta: 0.2\nrl_beta: 0.3": {"beta": 0.3},
    "trl: {beta: 0.4}\nrl_beta: 0.3": {"beta": 0.4},
    "dpo_loss_type: [sigmoid]\ndpo_loss_weights: [1.0]\ndpo_label_smoothing: 0\ndpo_use_weighting: false": {},
    "precompute_ref_log_probs: true\nrl_adapter_ref_model: true\nref_model: bases/harbour": {},
    "train_on_inputs: true\nmax_prompt_len: 64\nchat_template_kwargs: {enable_thinking: false}\nsimpo_gamma: 2": {},
    "dpo_loss_type: [ipo]": {"objective": "ipo"},
    "rl: ipo": {"objective": "ipo"},
    "rl: orpo\norpo_alpha: 0.05\nlora_model_dir: old": {"objective": "orpo", "beta": 0.05, "init_adapter": "old"},
    "rl: simpo\nrl_beta: 2\nsimpo_gamma: 1.4\ncpo_alpha: 0": {"objective": "simpo", "beta": 2, "simpo_gamma": 1.4},
    "rl: kto\nkto_desirable_weight: 0\nkto_undesirable_weight: 1.5": KTO | {"undesirable_weight": 1.5},
    data("type: llama3"): {"chat_template": "llama3", "columns": None},
    data("type: chat_template.default, field_messages: log, field_chosen: good, roles: {user: [user]}"): {
        "chat_template": None,
        "columns": {"prompt": "log", "chosen": "good", "rejected": "rejected"},
    },
    data("type: chat_template, chat_template: gemma, message_property_mappings: {role: who, content: content}"): {
        "chat_template": "gemma",
        "columns": {"messages": "messages", "role": "who", **PAIR},
    },
    "rl: orpo\nchat_template: chatml\n" + data("type: chat_template.argilla"): {"objective": "orpo", "columns": PAIR},
    data("split: train"): {"chat_template": "bare", "columns": {"prompt": "prompt", **PAIR}},
    data("type: {field_prompt: q, prompt_format: 'Q: {prompt}', field_chosen: a, chosen_format: ' {chosen}</s>'}"): {
        "chat_template": "bare",
        "columns": {"prompt": "Q: {q}", "chosen": " {a}", "rejected": "rejected"},
    },
    "datasets: [{path: a.json, type: chatml.intel}, {path: b.json, type: chatml.ultra}]": {
        "data": ("a.json", "b.json"),
        "columns": None,
    },
    "test_datasets: [{path: held.jsonl, type: chatml.icr}]": {"eval_data": "held.jsonl"},
}


@pytest.mark.parametrize("lines", HONOURED)
def test_what_is_honoured(resolve, lines):
    assert resolve(AXOLOTL_DPO + lines) == MEANT | HONOURED[lines]


# The lines, what the message says, and flags with which the recipe is accepted.
REFUSED = [
    ("dpo_loss_type: [hinge]", "dpo_loss_type is hinge", {"objective": "dpo"}),
    ("dpo_loss_type: [sigmoid, sft]", "dpo_loss_type is sigmoid,sft", None),
    ("dpo_loss_weights: [0.5]", "dpo_loss_weights is 0.5", None),
    ("dpo_label_smoothing: 0.1", "no label smoothing", None),
    ("dpo_use_weighting: true", "dpo_use_weighting is true", None),
    ("dpo_ld_alpha: 0", "dpo_ld_alpha is 0", None),
    ("rpo_alpha: 1", "rpo_alpha is 1", None),
    ("rl: simpo\ncpo_alpha: 1", "cpo_alpha is 1", None),
    ("trl: {sync_ref_model: true}", "trl.sync_ref_model is not a key", None),
    ("ref_model: bases/other", "the model that training starts from", None),
    ("lora_model_dir: old", "does not load this one", {"init_adapter": "old"}),
    ("rl: kto\nmicro_batch_size: 1", "batch_size is 1", {"batch_size": 2}),
    ("rl: kto\n" + data("type: chatml.icr"), "datasets.0.type is chatml.icr", {"data": "own.json"}),
    (data("type: own.rows"), "datasets.0.type is own.rows", {"columns": "prompt=a,chosen=b,rejected=c"}),
    (data("type: {prompt_format: '<q>{topic}'}"), "only {prompt} and {system}", {"chat_template": "bare"}),
    (data("type: chat_template.default, roles: {user: [captain]}"), "datasets.0.roles", None),
]


@pytest.mark.parametrize(("lines", "message", "flags"), REFUSED)
def test_what_is_refused(resolve, lines, message, flags):
    with pytest.raises(InputError) as refusal:
        resolve(AXOLOTL_DPO + lines)
    assert message in str(refusal.value)
    if flags:
        assert resolve(AXOLOTL_DPO + lines, **flags)["lr"] == MEANT["lr"]


@pytest.mark.parametrize(("lines", "is_told"), [("", True), ("cpo_alpha: 0", False)])
def test_simpo_tells_that_it_leaves_out_the_likelihood(resolve, capsys, lines, is_told):
    resolve(f"{AXOLOTL_DPO}rl: simpo\n{lines}")
    assert ("likelihood is left out" in capsys.readouterr().err) == is_told


def test_another_objective_keeps_only_the_keys_that_it_reads(resolve):
    assert resolve(AXOLOTL_DPO + "rl: simpo\nrl_beta: 2\nsimpo_gamma: 1.4", objective="dpo") == MEANT | {"beta": 2}
