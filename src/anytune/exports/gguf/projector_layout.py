"""Where each weight of a vision tower goes in llama.cpp's `mmproj` file, and the tower's sizes in that file's keys."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.exports.gguf.files import GgufFile, dtype_read_from
from anytune.models.gguf_families import PROJECTORS, TOWER_ACTIVATIONS
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, split
from anytune.models.towers import tower_layers, vision_towers

_PATCHES, _PROJECTION = "v.patch_embd", "mm.input_projection"
_OUTSIDE_LAYERS = {
    **dict.fromkeys(("embeddings.patch_embedding", "patch_embed.proj"), _PATCHES),
    **dict.fromkeys(("embeddings.position_embedding", "pos_embed"), "v.position_embd"),
    **dict.fromkeys(("post_layernorm", "merger.ln_q", "merger.norm"), "v.post_ln"),
    **dict.fromkeys(("merger.mlp.0", "merger.linear_fc1"), "mm.0"),
    **dict.fromkeys(("merger.mlp.2", "merger.linear_fc2"), "mm.2"),
    "modality_projection.proj": "mm.model.fc",
    "mm_input_projection_weight": _PROJECTION,
    "mm_soft_emb_norm": "mm.soft_emb_norm",
}
_IN_LAYERS = {
    **{f"{norm}{x}": f"ln{x}" for norm in ("layer_norm", "norm") for x in "12"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "out")},
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.gate_proj": "ffn_gate",
    **dict.fromkeys(("mlp.fc1", "mlp.linear_fc1", "mlp.up_proj"), "ffn_up"),
    **dict.fromkeys(("mlp.fc2", "mlp.linear_fc2", "mlp.down_proj"), "ffn_down"),
}
# Qwen's towers have this built in.
_QWEN_EPSILON = 1e-6


@dataclass(frozen=True)
class TowerPlacement:
    """How one weight of the tower is stored: cut along `dim` into a tensor of `shape` for each name."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    model_shape: torch.Size
    dim: int = 0
    offset: float = 0.0

    @property
    def needs_fp32(self) -> bool:
        """Whether llama.cpp uses the tensor in anything but a matmul."""
        return len(self.shape) != 2 or self.names[0].startswith(("v.position_embd", _PROJECTION))

    def stored(self, weight: Blockwise) -> Iterator[tuple[str, Tensor]]:
        parts = (weight(torch.float32) + self.offset).chunk(len(self.names), self.dim)
        return zip(self.names, (part.reshape(self.shape) for part in parts), strict=True)

    def restored(self, file: GgufFile) -> Blockwise:
        def blocks() -> Iterator[Tensor]:
            joined = torch.stack([file.read(name) for name in self.names], self.dim)
            return split(joined.view(self.model_shape) - self.offset)

        return Blockwise(self.model_shape, dtype_read_from(file.index[self.names[0]].kind), blocks)


def tower_placements(source: ModelSource) -> dict[str, TowerPlacement]:
    """The placement of each weight, by transformers' name. SigLIP's pooling head has none, since no token needs it."""
    return {
        f"{path}.{name}": _placement(source, name.removeprefix("vision_model."), weight.shape)
        for path, tower in vision_towers(source.meta_model()).items()
        for name, weight in tower.named_parameters()
        if "head" not in name.split(".")
    }


def _placement(source: ModelSource, name: str, shape: torch.Size) -> TowerPlacement:
    parts = re.fullmatch(r"(?:(encoder\.layers|blocks|deepstack_merger_list)\.(\d+)\.)?(.+?)(?:\.(weight|bias))?", name)
    assert parts is not None
    stack, index, module, kind = parts[1], parts[2], parts[3], parts[4] or "weight"
    if stack == "deepstack_merger_list":
        layer = source.config.vision_config.deepstack_visual_indexes[int(index)]
        return TowerPlacement((f"v.deepstack.{layer}.{module.removeprefix('linear_')}.{kind}",), tuple(shape), shape)
    if (stem := (_IN_LAYERS if stack else _OUTSIDE_LAYERS).get(module)) is None:
        raise InputError(f"GGUF has no place for the tower's '{name}'. Export it with --to merged.")
    if stem == "attn_qkv" and PROJECTORS[source.config.model_type] != "qwen3vl_merger":
        names = tuple(f"v.blk.{index}.attn_{x}.{kind}" for x in "qkv")
        return TowerPlacement(names, (shape[0] // 3, *shape[1:]), shape)
    if stem == _PATCHES and len(shape) == 5:
        # llama.cpp has a convolution for each of the two frames that Qwen makes of an image.
        return TowerPlacement((f"{stem}.weight", f"{stem}.weight.1"), (*shape[:2], *shape[3:]), shape, dim=2)
    stored = f"v.blk.{index}.{stem}.{kind}" if stack else f"{stem}.{kind}"
    return TowerPlacement((stored,), tuple(shape), shape, offset=float(module == "mm_soft_emb_norm"))


def tower_settings(source: ModelSource, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """The tower's metadata. `shapes` are those of the file's tensors."""
    config, vision, kind = source.config, source.config.vision_config, PROJECTORS[source.config.model_type]
    depth, (inner, width) = len(tower_layers(source.meta_model())), shapes["v.blk.0.ffn_up.weight"]
    # llama.cpp needs a size even for a tower that takes any.
    side = math.isqrt(shapes.get("v.position_embd.weight", (1600,))[0])
    settings = {
        "image_size": side * vision.patch_size,
        "patch_size": vision.patch_size,
        "embedding_length": width,
        "feed_forward_length": inner,
        "projection_dim": source.text_config.hidden_size,
        "block_count": depth,
        "attention.head_count": getattr(vision, "num_heads", None) or vision.num_attention_heads,
        "attention.layer_norm_epsilon": _QWEN_EPSILON if kind.startswith("qwen") else float(vision.layer_norm_eps),
    }
    if kind == "idefics3":
        settings["projector.scale_factor"] = config.scale_factor
    elif kind == "gemma3":
        settings["projector.scale_factor"] = side // math.isqrt(config.mm_tokens_per_image)
    elif kind == "qwen2.5vl_merger":
        settings["n_wa_pattern"] = min(vision.fullatt_block_indexes, default=depth) + 1
    elif kind == "qwen3vl_merger":
        settings["spatial_merge_size"] = vision.spatial_merge_size
        settings["is_deepstack_layers"] = [f"v.deepstack.{x}.norm.weight" in shapes for x in range(depth)]
    activation = TOWER_ACTIVATIONS[vision.hidden_act]
    return {
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        **{f"clip.use_{name}": activation == name for name in ("gelu", "silu")},
        **{f"clip.vision.{key}": value for key, value in settings.items()},
    }
