"""Tiny random models that take images, each with a tokenizer, a template and a processor, and rows for them."""

import importlib.util
import json
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

from benchmarks import tiny_models

_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


class Kind(NamedTuple):
    processor: str
    # What the template writes for an image, and the special tokens by their attributes or by made-up names.
    written: str
    tokens: dict
    # The classes of the image processor, by its name without "Pil", and the settings of it and of the processor.
    image_processor: str
    image_settings: dict
    settings: dict
    # Changes to the vision tower's config, and to the rest.
    vision: dict
    config: dict = {}  # noqa: RUF012
    text: dict = {}  # noqa: RUF012
    needs_torchvision: bool = False


_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_TILES = {f"row{r}{c}": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)}
_IDEFICS = Kind(
    "Idefics3Processor",
    "<image>",
    {
        "image_token": "<image>",
        "a": "<fake_token_around_image>",
        "b": "<global-img>",
        "c": "<end_of_utterance>",
        **_TILES,
    },
    "Idefics3ImageProcessor",
    {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    {"image_seq_len": 4},
    _TOWER | {"image_size": 16},
    {"scale_factor": 2},
)
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN = Kind(
    "Qwen2VLProcessor",
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "a": "<|vision_start|>", "b": "<|vision_end|>"},
    "Qwen2VLImageProcessor",
    {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}},
    {},
    _QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64},
)
_WIDE = _QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
_QWEN3_5 = _QWEN._replace(processor="Qwen3VLProcessor", vision=_WIDE | {"num_position_embeddings": 16})
_QWEN3 = _QWEN3_5._replace(vision=_QWEN3_5.vision | {"deepstack_visual_indexes": [0, 1]}, text={"num_hidden_layers": 3})
_GEMMA_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4 = Kind(
    "Gemma4Processor",
    "<|image|>",
    _GEMMA_TOKENS | {"a": "<|video|>", "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "Gemma4ImageProcessor",
    {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    {},
    _TOWER
    | {
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "position_embedding_size": 64,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    text={"use_bidirectional_attention": "vision"},
)
KINDS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS._replace(image_processor="SmolVLMImageProcessor"),
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN._replace(
        processor="Qwen2_5_VLProcessor", vision=_WIDE | {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "gemma3": Kind(
        "Gemma3Processor",
        "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "Gemma3ImageProcessor",
        {"size": {"height": 32, "width": 32}},
        {"image_seq_length": 16},
        _TOWER | {"image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4._replace(
        processor="Gemma4UnifiedProcessor",
        image_processor="Gemma4UnifiedImageProcessor",
        vision={
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 64,
            "mm_posemb_size": 64,
            "output_proj_dims": 64,
        },
        needs_torchvision=True,
    ),
    "mistral3": Kind(
        "PixtralProcessor",
        "[IMG]",
        {"image_token": "[IMG]", "a": "[IMG_BREAK]", "b": "[IMG_END]"},
        "PixtralImageProcessor",
        {"size": {"longest_edge": 48}, "patch_size": {"height": 4, "width": 4}},
        {"patch_size": 4, "spatial_merge_size": 2},
        _TOWER | {"image_size": 48, "head_dim": 16, "model_type": "pixtral"},
        needs_torchvision=True,
    ),
    "lfm2_vl": Kind(
        "Lfm2VlProcessor",
        "<image>",
        {"image_token": "<image>", "a": "<|image_start|>", "b": "<|image_end|>", "c": "<|img_thumbnail|>"},
        "Lfm2VlImageProcessor",
        {
            "encoder_patch_size": 4,
            "tile_size": 32,
            "min_image_tokens": 4,
            "max_image_tokens": 16,
            "max_num_patches": 64,
        },
        {},
        _TOWER | {"num_patches": 16, "vision_use_head": False, "model_type": "siglip2_vision_model"},
        text={"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
        needs_torchvision=True,
    ),
}
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None


def tokenizer_of(kind):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(kind.tokens.values())})
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", kind.written)
    return tokenizer


def save(name, folder, dtype=torch.float32):
    """Save a tiny model of this family, with all that a published one has for images."""
    kind = KINDS[name]
    if kind.needs_torchvision and not HAS_TORCHVISION:
        pytest.skip("transformers needs torchvision for this family's images; .ci/versions has it")
    tokenizer, default = tokenizer_of(kind), transformers.CONFIG_MAPPING[name]()
    values = tiny_models.shrunk(default, "one of each kind") | kind.config | {"vision_config": kind.vision}
    values["text_config"] |= {"max_position_embeddings": 1024} | kind.text
    own = next(x for x in ("image_token_index", "image_token_id") if x in vars(default))
    values[own] = tokenizer.convert_tokens_to_ids(kind.tokens["image_token"])
    model = tiny_models.built(name, type(default)(**values))
    # With a state that decays at once, or Gemma 4's unscaled scores, rounding alone moves a gradient by over 1e-4.
    for path, parameter in model.named_parameters():
        if path.endswith("A_log"):
            parameter.data.uniform_(-3, 0)
        elif path.endswith("q_norm.weight") and name.startswith("gemma4"):
            parameter.data.mul_(0.25)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {key: token for key, token in kind.tokens.items() if key.endswith("_token")}
    _update(folder / "tokenizer_config.json", named)
    _update(folder / "preprocessor_config.json", {"image_processor_type": kind.image_processor, **kind.image_settings})
    _update(folder / "processor_config.json", {"processor_class": kind.processor, **kind.settings})
    return folder


def loaded(folder):
    return transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32).eval()


def save_adapter(base, folder, with_tower=False):
    """A PEFT adapter on the decoder's linear layers, and perhaps on all that images go through. Its B is not zero."""
    model = loaded(base)
    layers, others = set(model.get_decoder().modules()), ("lm_head", "audio", ".head.")
    linears = [(name, x) for name, x in model.named_modules() if type(x) is torch.nn.Linear]
    targets = [name for name, x in linears if (with_tower or x in layers) and not any(map(name.__contains__, others))]
    bare = [name for name, _ in model.named_parameters() if with_tower and name.endswith("mm_input_projection_weight")]
    torch.manual_seed(1)
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules=targets, target_parameters=bare or None, r=4, lora_alpha=8
    )
    model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=0.05 if parameter.numel() < 2000 else 0.005)
    model.save_pretrained(folder)
    return folder


def adapted(base, adapter):
    return PeftModel.from_pretrained(loaded(base), adapter, is_trainable=True).eval()


def _update(file, values):
    before = json.loads(file.read_bytes()) if file.exists() else {}
    file.write_text(json.dumps(before | values), encoding="utf-8")


def processor_of(folder, **args):
    """transformers' processor for the folder. Its parts for video and audio, which need torchvision, are stubs."""
    saved = json.loads((folder / "processor_config.json").read_bytes())
    own = getattr(transformers, saved.pop("processor_class"))
    lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": transformers.AutoImageProcessor.from_pretrained(folder, **args), "tokenizer": tokenizer}
    return lenient(**saved | dict.fromkeys(own.get_attributes()) | parts, chat_template=tokenizer.chat_template)


def picture(seed, width=40, height=24):
    """Smooth blotches of colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def chat(answer, *parts):
    """A row whose question has these parts: texts, and the names of images, which end in .png."""
    content = [{"type": "image", "image": x} if x.endswith(".png") else {"type": "text", "text": x} for x in parts]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]}


SIZES = {"a.png": (40, 24), "b.png": (18, 44), "c.png": (40, 24)}
# None, one and two images. Two rows ask about the same image, and a third asks the same of another of that size.
ROWS = [
    chat("a cat", "a.png", "What is it?"),
    chat("No image here.", "What is a cat?"),
    chat("the first", "Is ", "b.png", " or ", "a.png", " larger?"),
    chat("red and blue", "a.png", "What colours has it?"),
    chat("a cat", "c.png", "What is it?"),
]


def write_rows(folder, rows=ROWS, name="rows.jsonl"):
    """Write the rows, and the images that `ROWS` name beside them."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (image, size) in enumerate(SIZES.items()):
        picture(seed, *size).save(folder / image)
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return folder / name


def inputs_of(processor, messages, folder, as_prompt=False):
    """What transformers makes of a chat whose images lie in `folder`, by itself."""
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    images = [Image.open(folder / part["image"]) for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=as_prompt)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
