# Learn from pairs of a chosen and a rejected answer, with DPO. It usually follows SFT: pass --init-adapter.
model: HuggingFaceTB/SmolLM2-360M-Instruct
objective: dpo
min_steps: 16
eval_split: 0.05
keep_best: true
out: runs/dpo
