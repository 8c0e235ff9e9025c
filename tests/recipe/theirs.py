"""Recipes in the forms of torchtune and Axolotl."""

TORCHTUNE = """\
output_dir: runs/harbour
model:
  _component_: torchtune.models.llama3_1.lora_llama3_1_8b
  lora_attn_modules: [v_proj, output_proj]
  lora_rank: 12
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: bases/harbour
  checkpoint_files: {filename_format: "model-{}-of-{}.safetensors", max_filename: 00004}
  output_dir: ${output_dir}
  model_type: LLAMA3
tokenizer:
  _component_: torchtune.models.llama3.llama3_tokenizer
  path: ${checkpointer.checkpoint_dir}/original/tokenizer.model
  max_seq_len: 640
dataset:
  _component_: torchtune.datasets.alpaca_cleaned_dataset
  packed: False
optimizer:
  _component_: torch.optim.AdamW
  lr: 7e-5
  fused: True
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 9
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss
batch_size: 3
gradient_accumulation_steps: 5
epochs: 4
seed: 11
shuffle: False
compile: True
device: cuda
dtype: bf16
profiler:
  _component_: torchtune.training.setup_torch_profiler
  output_dir: ${output_dir}/traces
"""

# As of March 2024.
EARLY_TORCHTUNE = """\
batch_size: 2
epochs: 2
max_steps_per_epoch: 4
seed: null
device: cuda
dtype: bf16
output_dir: runs/early
resume_from_checkpoint: False
enable_activation_checkpointing: True
dataset: {_component_: torchtune.datasets.alpaca_dataset, use_clean: True}
tokenizer: {_component_: torchtune.models.llama2.llama2_tokenizer, path: bases/early/tokenizer.model}
optimizer: {_component_: torch.optim.AdamW, lr: 5e-3}
lr_scheduler: {_component_: torchtune.modules.get_cosine_schedule_with_warmup, num_warmup_steps: 10}
loss: {_component_: torch.nn.CrossEntropyLoss}
metric_logger:
  _component_: torchtune.utils.metric_logging.DiskLogger
  log_dir: ${output_dir}
model:
  _component_: torchtune.models.llama2.qlora_llama2_7b
  lora_attn_modules: [q_proj, k_proj, v_proj, output_proj]
  apply_lora_to_mlp: True
checkpointer:
  _component_: torchtune.utils.FullModelMetaCheckpointer
  checkpoint_dir: bases/early
  checkpoint_files: [consolidated.00.pth]
  adapter_checkpoint: null
  output_dir: bases/early
  model_type: LLAMA2
"""

AXOLOTL = """\
base_model: bases/harbour
output_dir: runs/harbour
datasets:
  - path: logs.jsonl
    type: chat_template
    field_messages: log
    message_property_mappings: {role: who, content: said}
val_set_size: 0.2
adapter: qlora
load_in_4bit: true
lora_r: 6
lora_alpha: 9
lora_target_linear: true
micro_batch_size: 2
gradient_accumulation_steps: 3
learning_rate: 4e-3
num_epochs: 2
optimizer: paged_adamw_8bit
sample_packing: true
flash_attention: true
tf32: true
wandb_project:
"""

TORCHTUNE_DPO = TORCHTUNE.replace("alpaca_cleaned_dataset\n  packed: False", "stack_exchange_paired_dataset").replace(
    "modules.loss.CEWithChunkedOutputLoss", "rlhf.loss.DPOLoss\n  beta: 0.3\n  label_smoothing: 0"
)

AXOLOTL_DPO = """\
base_model: bases/harbour
output_dir: runs/harbour
rl: dpo
datasets:
  - path: pairs.jsonl
    type: chatml.intel
adapter: lora
lora_r: 6
lora_alpha: 9
lora_target_linear: true
micro_batch_size: 2
learning_rate: 4e-6
train_on_inputs: false
remove_unused_columns: false
"""

ASKED = {"role": "user", "content": "tide"}
LOW, HIGH = ({"role": "assistant", "content": answer} for answer in ("low", "high"))
PAIR, CHATS = {"chosen": "low", "rejected": "high"}, {"chosen": [ASKED, LOW], "rejected": [ASKED, HIGH]}
LABELLED = {"completion": "low", "label": True}
# A row for each of the types chatml.NAME and llama3.NAME of Axolotl 0.21. Each asks "tide", and prefers "low".
PREFERENCE_ROWS = {
    ("dpo", "default"): {"instruction": "tide", "chosen_response": "low", "rejected_response": "high"},
    ("dpo", "argilla_chat"): CHATS,
    ("dpo", "icr"): {"system": "Hush", "input": "tide", "question": "wind", **PAIR},
    ("dpo", "intel"): {"system": "", "question": "tide", **PAIR},
    ("dpo", "prompt_pairs"): {"prompt": "tide", **PAIR},
    ("dpo", "ultra"): {"system": "Hush", "prompt": "tide", **CHATS},
    ("kto", "argilla"): {"instruction": "tide", **LABELLED},
    ("kto", "argilla_chat"): {"completion": [ASKED, LOW], "label": True},
    ("kto", "intel"): {"system": "Hush", "question": "tide", **LABELLED},
    ("kto", "prompt_pairs"): {"prompt": "tide", **LABELLED},
    ("kto", "ultra"): {"prompt": "tide", **LABELLED},
}
TURNS = {"chatml": "<|im_start|>{}\n{}<|im_end|>\n", "llama3": "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>"}


def written(family, row):
    """The texts that Axolotl trains for one of those rows."""
    turn = TURNS[family]
    prompt = (turn.format("system", row["system"]) if row.get("system") else "") + turn.format("user", "tide")
    return [prompt + turn.format("assistant", x).rstrip() for x in (["low"] if "label" in row else ["low", "high"])]
