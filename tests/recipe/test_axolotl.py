import pytest

from anytune import InputError
from anytune.recipe.files import make_recipe, plain_values
from tests.recipe.theirs import AXOLOTL

DEFAULTS = plain_values(make_recipe(None, {}))
MEANT = DEFAULTS | {
    "model": "bases/harbour",
    "out": "runs/harbour",
    "data": "logs.jsonl",
    "eval_split": 0.2,
    "quantize": "nf4",
    "rank": 6,
    "alpha": 9,
    "batch_size": 6,
    "lr": 4e-3,
    "epochs": 2,
    "optimizer": "adamw8bit",
    "columns": {"messages": "log", "role": "who", "content": "said"},
    # What Axolotl does where the file says nothing.
    "objective": "sft",
    "seed": 42,
    "max_length": 512,
    "long_rows": "drop",
}
UNADAPTED = {key: DEFAULTS[key] for key in ("rank", "alpha", "quantize")}

# A later key wins, so these lines are added to the file.
HONOURED = {
    "": {},
    "learning_rate:": {"lr": 2e-4},
    "adapter: lora\nload_in_4bit: false\nload_in_8bit: true": {"quantize": "int8"},
    "adapter:\nload_in_4bit:": UNADAPTED | {"method": "full"},
    "peft_use_dora: true\npeft_use_rslora: true\nlora_dropout: 0.1": {"method": "dora", "rslora": True, "dropout": 0.1},
    "lora_target_parameters: [mlp.experts.down_proj]": {"targets": ("all-linear", "mlp.experts.down_proj")},
    "peft: {loftq_config: {loftq_bits: 4}}": {"init": "loftq"},
    "lora_modules_to_save: [lm_head]\nlora_model_dir: old": {"modules_to_save": ("lm_head",), "init_adapter": "old"},
    "lora_target_linear:\nlora_target_modules: [q_proj, v_proj]": {"targets": ("q_proj", "v_proj")},
    "lora_target_modules: [q_proj, lm_head]": {"targets": ("all-linear", "lm_head")},
    "revision_of_model: 0123456\nmodel_type: LlamaForCausalLM": {"revision": "0123456"},
    "overrides_of_model_config: {rope_scaling: {type: linear, factor: 2}}": {
        "rope_scaling": {"rope_type": "linear", "factor": 2}
    },
    "rope_scaling: {type: , factor: }\nneftune_noise_alpha:\nadam_beta2: 0.999\nadam_epsilon: 1e-8\ngptq: false": {},
    "adam_beta2: 0.95\nearly_stopping_patience: 3": {"adam_beta2": 0.95, "patience": 3, "keep_best": True},
    "lr_scheduler: constant\nwarmup_steps: 5": {"schedule": "constant", "warmup_steps": 0},
    "lr_scheduler: constant_with_warmup\nwarmup_steps: 5": {"schedule": "constant", "warmup_steps": 5},
    "warmup_ratio: 0.2\nweight_decay: 0.1\nmax_grad_norm: 0.3": {
        "warmup_ratio": 0.2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.3,
    },
    "excess_length_strategy: truncate": {"long_rows": "cut"},
    "special_tokens: {eos_token: <over>, bos_token: <s>}": {"eos_token": "<over>"},
    "sample_packing:\nnum_epochs: 0.5\nmax_steps: 9\ncurriculum_sampling: true": {
        "epochs": 1,
        "max_steps": 9,
        "shuffle": False,
    },
    "bf16: true": {"precision": "bf16"},
    "bf16: auto\nfp16: true": {"precision": "fp16"},
    "bf16: false": {"precision": "fp32", "tf32": True},
    "eval_steps: 5\nload_best_model_at_end: true": {"eval_every": 5, "keep_best": True},
    "val_set_size: 0\neval_steps: 5\nload_best_model_at_end: true": {"eval_split": None},
    "test_datasets: [{path: held.jsonl, type: chat_template, split: train}]": {
        "eval_data": "held.jsonl",
        "eval_split": None,
    },
    "save_steps: 50\nsave_total_limit: 3": {"save_every": 50, "keep_checkpoints": 3},
    "wandb_project: sea\nuse_tensorboard: true": {"log_to": ("tensorboard", "wandb"), "wandb_project": "sea"},
    "wandb_project: sea\nwandb_entity: crew\nwandb_name: 7\nwandb_watch:": {
        "log_to": ("wandb",),
        "wandb_project": "sea",
        "wandb_entity": "crew",
        "wandb_name": "7",
    },
    "wandb_project: sea\nwandb_mode: disabled": {},
    "plugins: [axolotl.integrations.liger.LigerPlugin]\nliger_rope: true\ndeepspeed: zero2.json": {},
    "chat_template: chatml\ntokens: [<|im_start|>]\nspecial_tokens: {eos_token: <|im_end|>, pad_token: <p>}": {
        "chat_template": "chatml"
    },
    "chat_template: qwen3\nchat_template_kwargs: {enable_thinking: false}": {
        "chat_template": "qwen3",
        "template_args": {"enable_thinking": False},
    },
    "chat_template_jinja: own.jinja\ntrain_on_inputs: true": {"chat_template": "own.jinja", "train_on": "all"},
    "chat_template: chatml\ndatasets: [{path: a/b, type: alpaca, name: c, split: 'dev[:9]'}]": {
        "data": "a/b",
        "subset": "c",
        "split": "dev",
        "max_rows": 9,
        "chat_template": "alpaca",
        "columns": None,
    },
    "datasets: [{path: json, data_files: [a.json, b.json], type: completion, field: body}]": {
        "data": ("a.json", "b.json"),
        "columns": {"text": "body"},
    },
    "datasets: [{path: a.json, type: sharegpt}]": {
        "data": "a.json",
        "columns": {"messages": "conversations"},
        "chat_template": "vicuna",
    },
    "chat_template: chatml\ndatasets: [{path: a.json, type: sharegpt}]": {
        "data": "a.json",
        "columns": {"messages": "conversations"},
        "chat_template": "chatml",
        "system": "You are a helpful assistant.",
    },
    "default_system_message: Hush.": {"system": "Hush."},
    "default_system_message: Hush.\ndatasets: [{path: a.json, type: alpaca}]": {
        "data": "a.json",
        "columns": None,
        "chat_template": "alpaca",
    },
    "datasets: [{path: a.json, type: {format: '{instruction}', system_format: '<{system}>'}}]": {
        "data": "a.json",
        "chat_template": "bare",
        "columns": {"prompt": "{instruction}", "response": "output", "system": "<{system}>{|}"},
    },
    "deepspeed: {optimizer: {type: AdamW, params: {lr: auto}}, gradient_clipping: 1.0}": {},
    "datasets: [{path: a.json, type: chat_template}, {path: b.json, type: chat_template, field_messages: log}]": {
        "data": ("a.json", "b.json"),
        "columns": {"messages": "log"},
    },
    "datasets: [{path: a.json, type: {field_instruction: q, format: 'Q: {instruction} A:', system_prompt: Hush.}}]": {
        "data": "a.json",
        "chat_template": "bare",
        "system": "Hush.",
        "columns": {"prompt": "Q: {q} A:", "response": "output"},
    },
}


@pytest.mark.parametrize("lines", HONOURED)
def test_what_is_honoured(resolve, lines):
    assert resolve(AXOLOTL + lines) == MEANT | HONOURED[lines]


def chat(keys):
    return f"datasets: [{{path: a.json, type: chat_template, {keys}}}]"


# The lines, what the message says, and flags with which the recipe is accepted.
REFUSED = [
    ("rl: grpo", "This is a GRPO recipe", None),
    ("rl_beta: 0.2", "rl_beta is not a key", None),
    ("processor_type: AutoProcessor", "vision", None),
    ("neftune_noise_alpha: 5", "neftune_noise_alpha is 5, but anytune has no NEFTune", None),
    ("liger_use_token_scaling: true", "liger_use_token_scaling is true", None),
    ("dataloader_drop_last: true", "dataloader_drop_last is true", None),
    ("plugins: [own.Plugin]", "imports no code", None),
    ("train_on_input: false", "Did you mean 'train_on_inputs'?", None),
    ("datasets.0.path: other.json", "datasets.0.path is not a key", None),
    ("tokens: [<ship>]", "tokens is <ship>", None),
    ("special_tokens: {bos_token: <ahoy>}", "special_tokens.bos_token is <ahoy>", None),
    ("max_steps: 21", "count rows, not packs", {"max_steps": 21}),
    ("excess_length_strategy: raise", "cuts or drops", {"long_rows": "cut"}),
    ("deepspeed: absent.json", "cannot be read", None),
    ("chat_template: metharme", "cannot write a template of that name", {"chat_template": "chatml"}),
    ("chat_template: tokenizer_default_fallback_llava", "cannot write a template", {"chat_template": "own"}),
    (chat("message_field_training: learn"), "reads a turn's train or training", None),
    (chat("message_field_training_detail: spans"), "reads a turn's train_detail", None),
    (chat("message_field_training: train, roles_to_train: []"), "roles_to_train is []", {"train_on": "assistant"}),
    (chat("train_on_eos: all"), "datasets.0.train_on_eos is all", None),
    ("overrides_of_model_config: {num_hidden_layers: 2}", "overrides_of_model_config.num_hidden_layers", None),
    ("model_type: AutoModelForSequenceClassification", "causal language models", None),
    (chat("train_on_eos: last"), "datasets.0.train_on_eos is last", None),
    (chat("roles: {user: [captain]}"), "datasets.0.roles", None),
    (chat("roles_to_train: [user]"), "datasets.0.roles_to_train is user", {"train_on": "all"}),
    ("optimizer: lion_8bit", "optimizer is lion_8bit", {"optimizer": "adamw"}),
    ("lr_scheduler: one_cycle", "lr_scheduler is one_cycle", {"schedule": "linear"}),
    ("num_epochs: 1.5", "Pass --epochs or --max-steps", {"max_steps": 3}),
    ("val_set_size: 100", "val_set_size is 100", {"eval_split": 0.1}),
    ("load_in_4bit: false", "QLoRA needs it", {"quantize": "nf4"}),
    ("peft_init_lora_weights: pissa", "peft_init_lora_weights is pissa", {"init": "default"}),
    ("lora_target_linear:\nlora_target_modules: '.*_proj'", "no pattern", {"targets": "q_proj"}),
    ("resume_from_checkpoint: checkpoint-5", "resumes only its own runs", {"init_adapter": "checkpoint-5"}),
    ("wandb_project: sea\nwandb_mode: offline", "WANDB_MODE", {"log_to": "wandb"}),
    ("chat_template: jinja", "chat_template is jinja, which needs it", {"chat_template": "own.jinja"}),
    ("datasets: [{path: a.json, type: oasst}]", "datasets.0.type is oasst", {"columns": "prompt=a,response=b"}),
    (
        "datasets: [{path: a.json, type: alpaca}, {path: b.json, type: chat_template}]",
        "one chat_template applies to all data",
        {"chat_template": "chatml"},
    ),
    ("test_datasets: [{path: b.json, type: alpaca}]", "a chat_template of their own", {"eval_split": 0.1}),
    (
        chat("split: test") + "\ntest_datasets: [{path: a.json, type: chat_template}]",
        "is trained on",
        {"eval_split": 0.1},
    ),
    ("datasets: [{path: a.txt, type: completion}]", "each line of a text file", {"data": "a.txt"}),
    ("deepspeed: {optimizer: {type: AdamW, params: {lr: 0.1}}}", "optimiser settings", {"optimizer": "adamw"}),
    ("deepspeed: {gradient_clipping: 0.3}", "gradient_clipping of 0.3", {"max_grad_norm": 0.3}),
]


@pytest.mark.parametrize(("lines", "message", "flags"), REFUSED)
def test_what_is_refused(resolve, lines, message, flags):
    with pytest.raises(InputError) as refusal:
        resolve(AXOLOTL + lines)
    assert message in str(refusal.value)
    if flags:
        assert resolve(AXOLOTL + lines, **flags)["lr"] == MEANT["lr"]


def test_data_sets_keep_their_own_splits(resolve):
    def listed(key, *splits):
        return f"{key}: [{', '.join(f'{{path: a/b, type: alpaca, split: {x!r}}}' for x in splits)}]\n"

    found = resolve(AXOLOTL + listed("datasets", "train[:90%]", "extra[:7]") + listed("test_datasets", "train[90%:]"))
    assert found["data"] == ({"path": "a/b", "split": "train[:90%]"}, {"path": "a/b", "split": "extra", "max_rows": 7})
    assert (found["split"], found["eval_data"]) == ("train", {"path": "a/b", "split": "train[90%:]"})


def test_a_flag_that_settles_a_disagreement_hides_no_other_key(resolve):
    entries = "datasets: [{path: a.json, type: alpaca, weight: 2}, {path: b.json, type: chat_template}]"
    with pytest.raises(InputError, match=r"datasets\.0\.weight is not a key"):
        resolve(AXOLOTL + entries, chat_template="chatml")


def test_data_files_are_not_looked_for_inside_a_local_path(resolve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.json").touch()
    for path in ("rows", "rows/a.json"):
        assert resolve(AXOLOTL + chat("data_files: rows/a.json"), f"datasets.0.path={path}")["data"] == "rows/a.json"


def test_a_schedule_in_deepspeeds_file_is_refused(resolve, tmp_path):
    (file := tmp_path / "zero.json").write_text('{"scheduler": {"type": "WarmupDecayLR"}}', encoding="utf-8")
    with pytest.raises(InputError, match=r"has a scheduler.*--schedule"):
        resolve(AXOLOTL, f"deepspeed={file}")


@pytest.mark.parametrize(
    "lines",
    [
        chat("message_field_training: training, message_field_training_detail: train_detail"),
        chat("roles_to_train: [gpt, assistant], train_on_eos: turn, train_on_eot: turn"),
        chat("roles_to_train: [user], train_on_eos: all") + "\ntrain_on_inputs: true",
    ],
)
def test_marks_and_roles_that_anytune_honours_are_accepted(resolve, lines):
    assert resolve(AXOLOTL + lines)["train_on"] == ("all" if "train_on_inputs" in lines else "assistant")


def test_the_end_token_belongs_to_the_files_model(resolve):
    assert resolve(AXOLOTL + "special_tokens: {eos_token: <|im_end|>}", model="other")["eos_token"] is None


def test_a_key_for_a_logger_is_not_printed(resolve, capsys):
    resolve(AXOLOTL + "comet_api_key: hush-hush")
    told = capsys.readouterr().err
    assert "comet_api_key" in told and "hush-hush" not in told
