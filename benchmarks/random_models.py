"""Saves a random hybrid or expert model of about 150M parameters, for `benchmarks.race --model FOLDER`.

No published model of either kind is so small. Each has the proportions of its family, and SmolLM2's tokenizer.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONFIGS: dict[str, dict[str, Any]] = {
    # Three Gated DeltaNet layers, then one of full attention.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "intermediate_size": 2304,
        "num_attention_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "moe_intermediate_size": 192,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "num_attention_heads": 8,
        "head_dim": 128,
    },
}


def save(kind: str, folder: Path, tokenizer: Any, layers: int) -> int:
    """Returns the number of its parameters."""
    tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    shared = {"num_key_value_heads": 2, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    config = AutoConfig.for_model(
        **_CONFIGS[kind], **shared, **tokens, num_hidden_layers=layers, vocab_size=len(tokenizer)
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_models", description=__doc__)
    parser.add_argument("kind", choices=_CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=12, choices=range(4, 65, 4), metavar="N", help="a multiple of 4")
    args = parser.parse_args()
    if args.folder.exists() and (args.folder.is_file() or any(args.folder.iterdir())):
        parser.error(f"'{args.folder}' is not an empty folder")
    values = save(args.kind, args.folder, AutoTokenizer.from_pretrained(_TOKENIZER), args.layers)
    print(f"{args.folder}: {values / 1e6:.0f}M parameters in bf16")


if __name__ == "__main__":
    main()
