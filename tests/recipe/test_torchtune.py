import pytest

from anytune import InputError
from anytune.recipe.files import make_recipe, plain_values
from tests.recipe.theirs import EARLY_TORCHTUNE, TORCHTUNE

DEFAULTS = plain_values(make_recipe(None, {}))
MEANT = DEFAULTS | {
    "model": "bases/harbour",
    "out": "runs/harbour",
    "data": "yahma/alpaca-cleaned",
    "max_length": 640,
    "rank": 12,
    "targets": ("v_proj", "o_proj"),
    "objective": "sft",
    "lr": 7e-5,
    "warmup_steps": 9,
    "batch_size": 15,
    "epochs": 4,
    "seed": 11,
    "shuffle": False,
    "device": "cuda",
    "precision": "bf16",
    # What torchtune does where the file says nothing.
    "alpha": 16,
    "weight_decay": 0.01,
    "max_grad_norm": 0,
    "train_on": "all",
    "chat_template": "llama3",
    "alpaca_preamble": True,
}
MODELS, DATA = "torchtune.models", "torchtune.datasets"
LOCAL = "dataset.source=json dataset.data_files=rows.json"
OF_LOCAL = {"data": "rows.json", "train_on": "assistant", "alpaca_preamble": False}
WANDB = "metric_logger._component_=torchtune.training.metric_logging.WandBLogger"
LLAMA2 = f"tokenizer={MODELS}.llama2.llama2_tokenizer"

HONOURED = {
    "": {},
    "~loss": {},
    "dataset.data_dir=part": {"data": "hf://datasets/yahma/alpaca-cleaned/part"},
    f"model={MODELS}.llama3_1.qlora_llama3_1_8b model.use_dora=True": {"quantize": "nf4", "method": "dora"},
    f"model={MODELS}.llama3_1.qlora_llama3_1_8b model.quantize_base=False": {},
    f"model={MODELS}.llama2.lora_llama2 model.num_layers=2 model.attn_dropout=0.0": {},
    "model.lora_alpha=3 model.lora_dropout=0.1 ~model.lora_rank": {"alpha": 3, "dropout": 0.1, "rank": 8},
    "model.lora_attn_modules=[] model.apply_lora_to_mlp=True model.apply_lora_to_output=True": {
        "targets": ("gate_proj", "up_proj", "down_proj", "lm_head")
    },
    f"model={MODELS}.phi3.lora_phi3_mini model.apply_lora_to_mlp=True": {
        "targets": ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
    },
    f"model={MODELS}.gemma.gemma_2b ~model.lora_rank ~model.lora_attn_modules": {
        "method": "full",
        **{key: DEFAULTS[key] for key in ("rank", "alpha", "targets")},
    },
    "checkpointer=torchtune.training.FullModelMetaCheckpointer checkpointer.checkpoint_files=[tuned.pth]": {
        "model": "bases/harbour/tuned.pth"
    },
    "optimizer=bitsandbytes.optim.PagedAdamW8bit optimizer.weight_decay=0": {
        "optimizer": "adamw8bit",
        "weight_decay": 0,
    },
    "optimizer=torch.optim.Adam ~optimizer.lr": {"lr": 1e-3, "weight_decay": 0},
    "optimizer.betas=[0.9,0.999] optimizer.eps=1e-8 clip_grad_norm=inf": {},
    "optimizer.betas=[0.8,0.95] optimizer.eps=1e-5": {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-5},
    "dataset.split=train[:10%]": {"split": "train[:10%]"},
    "clip_grad_norm=0.5 max_steps_per_epoch=7": {"max_grad_norm": 0.5, "max_steps_per_epoch": 7},
    "lr_scheduler=None": {"schedule": "constant", "warmup_steps": 0},
    WANDB: {"log_to": ("wandb",), "wandb_project": "torchtune"},
    f"{WANDB} metric_logger.project=sea metric_logger.entity=crew metric_logger.name=dawn": {
        "log_to": ("wandb",),
        "wandb_project": "sea",
        "wandb_entity": "crew",
        "wandb_name": "dawn",
    },
    "dataset.packed=True max_steps_per_epoch=20": {"max_steps_per_epoch": 20},
    "dataset.train_on_input=False dataset.packed=True": {"train_on": "assistant"},
    "dataset.split=test[:40] dataset.name=short": {"split": "test", "max_rows": 40, "subset": "short"},
    "dataset.source=./rows dataset.data_files=[a.json,/b.json]": {"data": ("./rows/a.json", "/b.json")},
    "dataset.column_map.output=reply": {"columns": {"instruction": "instruction", "response": "reply"}},
    f"dataset={DATA}.instruct_dataset {LOCAL} dataset.new_system_prompt=Hush": OF_LOCAL
    | {"columns": {"prompt": "input", "response": "output"}, "system": "Hush"},
    f"dataset={DATA}.chat_dataset {LOCAL} dataset.conversation_column=log dataset.conversation_style=openai": OF_LOCAL
    | {"columns": {"messages": "log"}},
    f"dataset={DATA}.text_completion_dataset {LOCAL} dataset.column=body": OF_LOCAL
    | {"columns": {"text": "body"}, "chat_template": None, "long_text": "cut"},
    f"dataset={DATA}.text_completion_dataset {LOCAL} tokenizer.max_seq_len=null": OF_LOCAL
    | {"columns": {"text": "text"}, "chat_template": None, "max_length": None},
    f"dataset={DATA}.samsum_dataset tokenizer.prompt_template=torchtune.data.SummarizeTemplate": {
        "data": "Samsung/samsum",
        "alpaca_preamble": False,
        "train_on": "assistant",
        "columns": {"prompt": "Summarize this dialogue:\n{dialogue}\n---\nSummary:\n", "response": "summary"},
    },
    f"dataset={DATA}.instruct_dataset {LOCAL} tokenizer.prompt_template.user=['{{Q}}','=']": OF_LOCAL
    | {"columns": {"prompt": "{{Q}}{input}=", "response": "output"}},
    f"dataset=[{{_component_:\xa0{DATA}.alpaca_dataset}},{{_component_:\xa0{DATA}.alpaca_cleaned_dataset}}]": {
        "data": ("tatsu-lab/alpaca", "yahma/alpaca-cleaned")
    },
    LLAMA2: {"chat_template": "llama2"},
    f"{LLAMA2} tokenizer.prompt_template=null": {"chat_template": "alpaca", "alpaca_preamble": False},
    f"tokenizer={MODELS}.qwen2_5.qwen2_5_tokenizer": {"chat_template": "chatml"},
    "~tokenizer": {"chat_template": None, "max_length": None},
}


def edits_of(line):
    """A no-break space stands for a space inside an edit."""
    return [edit.replace("\xa0", " ") for edit in line.split(" ") if edit]


@pytest.mark.parametrize("edits", HONOURED)
def test_what_is_honoured(resolve, edits):
    assert resolve(TORCHTUNE, *edits_of(edits)) == MEANT | HONOURED[edits]


def test_the_early_form_has_defaults_of_its_own(resolve):
    early = resolve(EARLY_TORCHTUNE)
    assert (early["dropout"], early["chat_template"], early["quantize"]) == (0.05, "alpaca", "nf4")
    assert (early["model"], early["data"], early["max_length"]) == ("bases/early", "yahma/alpaca-cleaned", None)
    later = resolve(EARLY_TORCHTUNE, "~dataset.use_clean")
    assert (later["data"], later["max_length"]) == ("tatsu-lab/alpaca", 512)


# The edits, what the message says, and flags with which the recipe is accepted.
REFUSED = [
    (
        "loss=torchtune.rlhf.loss.RSOLoss loss.gamma=0.5",
        "_component_ is torchtune.rlhf.loss.RSOLoss",
        {"objective": "sft"},
    ),
    (f"teacher_model._component_={MODELS}.llama3.llama3_8b", "knowledge distillation", None),
    ("quantizer._component_=torchtune.training.quantization.Int4WeightOnlyQATQuantizer", "(QAT)", None),
    (f"policy_model._component_={MODELS}.mistral.mistral_7b", "a PPO recipe", None),
    (f"model={MODELS}.llama3_2_vision.lora_llama3_2_vision_11b", "a vision recipe", None),
    (f"model={MODELS}.llama3_1.lora_llama3_1_9b", "lora_llama3_1_8b'?", None),
    ("loss=own.FocalLoss", "loss._component_ is own.FocalLoss", None),
    ("loss.label_smoothing=0.1", "loss.label_smoothing is 0.1", None),
    ("optimizer.betas=[0.9]", "optimizer.betas is 0.9", None),
    ("optimizer.momentum=0.5 profiler.x=${optimizer}", "optimizer.momentum is not a key", None),
    ("model.lora_rnak=4", "Did you mean 'model.lora_rank'?", None),
    ("max_steps=3", "Pass --max-steps", None),
    ("model.lora_rank=0", "rank (from model.lora_rank) is 0", {"rank": 2}),
    ("batch_size=many", "batch_size is many, but should be a whole number", None),
    ("batch_size=-1 gradient_accumulation_steps=-1", "should be a whole number from 1", None),
    ("shuffle=2", "should be true or false", None),
    ("dataset.filter_fn=own.short", "dataset.filter_fn is own.short", None),
    ("optimizer=torch.optim.SGD", "optimizer._component_ is torch.optim.SGD", {"optimizer": "adamw"}),
    ("optimizer=torch.optim.Adam optimizer.weight_decay=0.1", "Adam's decay", {"optimizer": "adamw"}),
    ("lr_scheduler.num_cycles=2", "lr_scheduler.num_cycles is 2", {"schedule": "cosine"}),
    ("model.lora_attn_modules=[w1]", "model.lora_attn_modules is w1", {"targets": "gate_proj"}),
    ("resume_from_checkpoint=True", "resumes only its own runs", {"resume": True}),
    ("checkpointer.checkpoint_files=[hf_model_0001_0.pt]", "these have other names", {"model": "other"}),
    ("dataset=own.rows dataset.depth=3", "dataset._component_ is own.rows", {"data": "rows.json"}),
    ("dataset.split=train+test", "dataset.split is train+test", {"max_rows": 5}),
    ("dataset.data_files=part.json", "single files of a Hub data set", {"data": "part.json"}),
    ("dataset.source=text dataset.data_files=a.txt", "each line of a text file", {"data": "a.txt"}),
    (f"{WANDB} metric_logger.mode=offline", "WANDB_MODE", {"log_to": "wandb"}),
    ("dataset.packed=True max_steps_per_epoch=21", "count rows, not packs", {"max_steps_per_epoch": 50}),
    (f"dataset={DATA}.slimorca_dataset dataset.new_system_prompt=Hush", "own system prompt", {"system": "Hush"}),
    ("tokenizer.prompt_template=own.Template", "tokenizer.prompt_template is own", {"chat_template": "chatml"}),
    (
        f"dataset=[{{_component_:\xa0{DATA}.alpaca_dataset}},{{_component_:\xa0{DATA}.slimorca_dataset}}]",
        "one train_on applies to all data",
        {"train_on": "all"},
    ),
]


@pytest.mark.parametrize(("edits", "message", "flags"), REFUSED)
def test_what_is_refused(resolve, edits, message, flags):
    with pytest.raises(InputError) as refusal:
        resolve(TORCHTUNE, *edits_of(edits))
    assert message in str(refusal.value)
    if flags:
        assert resolve(TORCHTUNE, *edits_of(edits), **flags)["lr"] == MEANT["lr"]


def test_all_refusals_come_at_once(resolve):
    with pytest.raises(InputError, match=r"(?s)optimizer\.amsgrad.*label_smoothing.*nonsense"):
        resolve(TORCHTUNE, "optimizer.amsgrad=True", "loss.label_smoothing=0.1", "nonsense=1")


def test_a_component_is_never_imported(resolve, tmp_path, monkeypatch):
    (tmp_path / "own_rows.py").write_text("raise SystemExit('imported')", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="imports no code"):
        resolve(TORCHTUNE, "dataset=own_rows.load")


def test_other_data_leaves_behind_what_belonged_to_the_data_set(resolve):
    edits = f"dataset={DATA}.samsum_dataset", "dataset.split=test[:4]", "dataset.train_on_input=True"
    assert resolve(TORCHTUNE, *edits, data="own.csv") == MEANT | {"data": "own.csv", "alpaca_preamble": False}
    turned = resolve(TORCHTUNE, *edits, "dataset.column_map={input: output, output: input}", data="own.csv")
    assert turned["columns"] == {"prompt": "output", "response": "input"}


def test_a_tokenizer_that_is_not_the_models_is_refused(resolve, tmp_path):
    for folder, content in (("base", b"own"), ("copy", b"own"), ("other", b"new")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tokenizer.model").write_bytes(content)
    base = f"checkpointer.checkpoint_dir={tmp_path / 'base'}"
    assert resolve(TORCHTUNE, base, f"tokenizer.path={tmp_path / 'copy/tokenizer.model'}")["model"].endswith("base")
    with pytest.raises(InputError, match="which differs"):
        resolve(TORCHTUNE, base, f"tokenizer.path={tmp_path / 'other/tokenizer.model'}")
