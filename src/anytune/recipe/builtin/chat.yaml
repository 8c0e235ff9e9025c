# Teach a style or a task from chats or instructions, with LoRA.
model: HuggingFaceTB/SmolLM2-360M-Instruct
epochs: 2
min_steps: 40
eval_split: 0.05
keep_best: true
out: runs/chat
