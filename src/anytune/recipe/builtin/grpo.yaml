# Learn from a reward on the model's own answers, with GRPO. Pass --reward, such as number or FILE.py:FUNCTION.
model: HuggingFaceTB/SmolLM2-360M-Instruct
objective: grpo
batch_size: 8
max_new_tokens: 256
min_steps: 20
eval_split: 0.05
keep_best: true
out: runs/grpo
