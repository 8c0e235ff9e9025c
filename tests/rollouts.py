"""Model-written prompts and rewards for tiny models."""

import random

from tests import tiny

REWARDS_FILE = '''
def vowels(completions, **kwargs):
    return [sum(map(text.count, "aeiou")) for text in completions]


def level(completions, level, **kwargs):
    """Equal within a group for every third row."""
    return [len(text) % 5 * own for text, own in zip(completions, level)]
'''
_functions = {}
exec(REWARDS_FILE, _functions)
vowels, level = _functions["vowels"], _functions["level"]


def prompts(count, seed=0):
    draw = random.Random(seed)
    texts = (" ".join(draw.choices(tiny.WORDS, k=draw.choice([2, 5, 19]))) for _ in range(count))
    return [{"prompt": f"{text} {index}", "level": index % 3} for index, text in enumerate(texts)]


def keys_for(objective, recipe, model_folder, count=7):
    """The keys of a run on prompts at a constant rate. The model often ends a completion before the limit."""
    folder = recipe["out"].parent
    keys = recipe | {"shuffle": False, "schedule": "constant", "warmup_steps": 0, "lr": 1e-3, "batch_size": 3}
    keys |= {"data": tiny.write_jsonl(folder / "prompts.jsonl", prompts(count)), "max_new_tokens": 12}
    keys["model"] = model_folder(eos_token_id=list(range(2, 24)))
    if objective == "distill":
        return keys | {"teacher": model_folder("qwen2", hidden_size=64, head_dim=16, num_hidden_layers=3)}
    (file := folder / "rewards.py").write_text(REWARDS_FILE, encoding="ascii")
    return keys | {"reward": f"{file}:level", "generations": 4}
