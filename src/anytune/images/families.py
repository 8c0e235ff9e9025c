"""Describes the multimodal families that train on images.

To add a family, describe it here, and give it a tiny model in tests/seeing.py. How its decoder treats an image's
tokens is in `models/families.py`.
"""

from dataclasses import dataclass

from anytune.model_types import ModelConfig


@dataclass(frozen=True)
class VisionFamily:
    # The class of transformers that writes an image's tokens.
    processor: str
    # The modules beside the decoder that turn pixels into features: the tower, and its projector.
    towers: tuple[str, ...]
    # Whether the tower's attention is given a mask with an entry for each pair of patches.
    masks_pairs: bool = False


_IDEFICS3 = VisionFamily("Idefics3Processor", ("vision_model", "connector"))
_QWEN3 = VisionFamily("Qwen3VLProcessor", ("visual",))
_PROJECTED = ("vision_tower", "multi_modal_projector")
_FAMILIES = {
    "idefics3": _IDEFICS3,
    # SmolVLM2's own processor writes the same tokens for an image, and needs a package that only video uses.
    "smolvlm": _IDEFICS3,
    "qwen2_vl": VisionFamily("Qwen2VLProcessor", ("visual",)),
    "qwen2_5_vl": VisionFamily("Qwen2_5_VLProcessor", ("visual",)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma3": VisionFamily("Gemma3Processor", _PROJECTED),
    "gemma4": VisionFamily("Gemma4Processor", ("vision_tower", "embed_vision"), masks_pairs=True),
    "gemma4_unified": VisionFamily("Gemma4UnifiedProcessor", ("embed_vision",)),
    "mistral3": VisionFamily("PixtralProcessor", _PROJECTED, masks_pairs=True),
    "lfm2_vl": VisionFamily("Lfm2VlProcessor", _PROJECTED),
}


def vision_family(config: ModelConfig) -> VisionFamily | None:
    is_built_in = type(config).__module__.startswith("transformers.")
    return _FAMILIES.get(config.model_type) if is_built_in and getattr(config, "vision_config", None) else None


def why_no_images(config: ModelConfig) -> str:
    """Why a model cannot be given images; "" if it can."""
    if vision_family(config):
        return ""
    if getattr(config, "vision_config", None):
        return f"anytune gives no images to a model of type {config.model_type}, only to {', '.join(_FAMILIES)}"
    return f"the model, of type {config.model_type}, reads text alone"
