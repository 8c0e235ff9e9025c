"""The typed recipe, and reading it from YAML, flags and keywords. This package needs no torch.

The groups below sort the recipe's keys by what they decide, and so by whether a run passes them on and whether they
may change on a resume. They are here, apart from `schema.py`, because the model library must not import pydantic.
"""

# Where and how training runs, and what it reports. None changes what is learned.
RUNTIME_KEYS = frozenset({
    "trust_remote_code", "precision", "device", "kernels", "tf32", "memory_limit", "recompute", "share_prefix",
    "out", "overwrite", "resume", "save_every", "keep_checkpoints", "eval_every", "samples", "log_to",
    "processes", "shard", "wandb_project", "wandb_entity", "wandb_name", "call_timeout", "save_rollouts",
    "fetch_images", "feature_cache",
})  # fmt: skip
# Which base model is loaded.
BASE_MODEL_KEYS = frozenset({"model", "revision"})
# How the base model is changed as it loads.
BASE_VARIANT_KEYS = frozenset({"quantize", "rope_scaling"})
# Keys that name things which may move, so that a resume compares their contents.
COMPARED_BY_CONTENT = BASE_MODEL_KEYS | {"init_adapter", "targets", "data", "eval_data", "inherit", "teacher"}
# Keys that name the user's functions.
CODE_KEYS = ("reward", "tools", "metrics")

# Keys that a run stores in its tokenizer.
TOKENIZER_KEYS = frozenset({"chat_template", "template_args", "eos_token"})
# Which fields of a row are its question and its answer.
COLUMN_KEYS = frozenset({"columns", "classify"})
# What a prompt needs beside the tokenizer and the system prompt. Uploads and exports keep these keys.
PUBLISHED_KEYS = COLUMN_KEYS | {"alpaca_preamble", "processor_args"}
# How a row becomes tokens and labels. A run's own values apply to any rows that it is evaluated on.
LABELLING_KEYS = PUBLISHED_KEYS | {
    "system", "empty_system_turn", "share_system", "train_on", "max_length", "long_rows", "long_text", "blank_answers",
}  # fmt: skip
# Every key whose only effect is on the tokens and labels.
DATA_KEYS = TOKENIZER_KEYS | LABELLING_KEYS | {"split", "subset", "max_rows", "skip_bad_rows", "eval_split", "encoding"}

# Keys that a run of format 1 lacks, and gains when it is read.
MIGRATED_KEYS = frozenset({
    "encoding", "long_text", "blank_answers", "alpaca_preamble", "empty_system_turn", "share_system", "inherit",
    "objective",
})  # fmt: skip
