# Go on pre-training on plain text, with adapters on the embedding and head too.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rank: 64
alpha: 16
rslora: true
targets: [all-linear, embed_tokens, lm_head]
lr: 1.0e-4
eval_split: 0.02
out: runs/text
