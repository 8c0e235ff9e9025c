"""The recipe's keys by what they decide, and so by whether they travel with a run and may change in a resume."""

# Where and how it runs, and what it reports.
OF_RUNNING = frozenset({
    "trust_remote_code", "precision", "device", "kernels", "tf32", "memory_limit", "recompute", "share_prefix",
    "out", "overwrite", "resume", "save_every", "keep_checkpoints", "eval_every", "samples", "log_to",
    "processes", "shard", "wandb_project", "wandb_entity", "wandb_name",
})  # fmt: skip
# Which base, and in what form.
OF_PLACE, OF_WEIGHTS = frozenset({"model", "revision"}), frozenset({"quantize", "rope_scaling"})
# These name things that may move, so a resume compares their contents.
BY_CONTENT = OF_PLACE | {"init_adapter", "targets", "data", "eval_data", "inherit"}

# A run has these in its tokenizer.
OF_TOKENIZER = frozenset({"chat_template", "template_args", "eos_token"})
# Which fields of a row are its question and its answer.
OF_COLUMNS = frozenset({"columns", "classify"})
# What asking needs beside the tokenizer and the system prompt. Uploads and exports keep these.
PUBLIC = OF_COLUMNS | {"alpaca_preamble"}
# How a row becomes tokens and labels. A run's own apply to any rows that it is evaluated on.
OF_ENCODING = PUBLIC | {
    "system", "empty_system_turn", "share_system", "train_on", "max_length", "long_rows", "long_text", "blank_answers",
}  # fmt: skip
# All that matter only where they change a token or a label.
OF_DATA = OF_TOKENIZER | OF_ENCODING | {"split", "subset", "max_rows", "skip_bad_rows", "eval_split", "encoding"}

# A recipe of format 1 gains these when it is read.
MIGRATED = frozenset(
    {"encoding", "long_text", "blank_answers", "alpaca_preamble", "empty_system_turn", "share_system", "inherit"}
)
