"""Tiny multimodal checkpoints, laid out as the published ones are, and what transformers makes of them."""

import json
import re
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
import transformers

from benchmarks import tiny_models
from tests.exports.cases import on_disk


class Layout(NamedTuple):
    # How the published checkpoints' keys start, for the decoder's layers and for the towers.
    layers: str
    towers: tuple[str, ...]


_LLAVA = Layout("language_model.model.layers.", ("vision_tower.", "multi_modal_projector."))
_QWEN = Layout("model.language_model.layers.", ("model.visual.",))
LAYOUTS = {
    "gemma3": _LLAVA,
    "gemma4": Layout(
        _QWEN.layers, ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
    ),
    "mistral3": _LLAVA,
    "lfm2_vl": Layout(_QWEN.layers, ("model.vision_tower.", "model.multi_modal_projector.")),
    "qwen2_5_vl": Layout("model.layers.", ("visual.",)),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "llama4": Layout(_LLAVA.layers, ("vision_model.", "multi_modal_projector.")),
}
TEXT_SHARD, TOWER_SHARD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
IDS = torch.tensor([[1, 5, 80, 2, 70, 2, 1, 40, 41, 42, 43, 44]])


def save(kind, folder):
    """Save a tiny checkpoint of this kind, with its towers in a shard of their own."""
    if kind not in tiny_models.CLASSES:
        pytest.skip("this transformers lacks the family")
    model = tiny_models.save_tiny(kind, folder)
    if kind == "qwen3_5_moe":
        # Its experts are published in stacks, which transformers would write one by one.
        model.save_pretrained(folder, save_original_format=False)
    tensors, layout = on_disk(folder), LAYOUTS[kind]
    assert all(any(key.startswith(start) for key in tensors) for start in (layout.layers, *layout.towers))
    if kind.startswith("qwen3_5"):
        # A head that drafts further tokens, which transformers does not build.
        tensors["mtp.fc.weight"] = torch.randn(8, 8)
    places = {key: TOWER_SHARD if key.startswith(layout.towers) else TEXT_SHARD for key in tensors}
    (folder / "model.safetensors").unlink()
    for shard in (TEXT_SHARD, TOWER_SHARD):
        own = {key: x for key, x in tensors.items() if places[key] == shard}
        safetensors.torch.save_file(own, folder / shard, {"format": "pt"})
    files = {name: {"name": name} for name in PROCESSOR_FILES}
    files["chat_template.json"] = {"chat_template": tiny_models.tokenizer().chat_template}
    for name, values in (files | {"model.safetensors.index.json": {"metadata": {}, "weight_map": places}}).items():
        (folder / name).write_text(json.dumps(values), encoding="utf-8")
    return folder


def own_class(folder):
    (name,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    return getattr(transformers, name)


def loaded(folder):
    """Load the folder as the class that its config names, which must find every tensor and no others."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = own_class(folder).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS.to(model.device), use_cache=False).logits


def assert_keeps_all_but_the_text(kind, base, result):
    before, after = on_disk(base), on_disk(result)
    assert after.keys() == before.keys()
    kept = [key for key in before if key.startswith((*LAYOUTS[kind].towers, "mtp."))]
    assert all(after[key].dtype == before[key].dtype and torch.equal(after[key], before[key]) for key in kept)
    assert any(not torch.equal(after[key], before[key]) for key in before if re.search(r"\.q_proj\.weight", key))
    assert all((result / name).read_bytes() == (base / name).read_bytes() for name in PROCESSOR_FILES)
    assert own_class(result) is own_class(base)
