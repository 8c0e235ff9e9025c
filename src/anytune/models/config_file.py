"""The config.json of a trained model."""

from typing import Any

import torch

from anytune.models.rope_scaling import rope_keys
from anytune.models.source import ModelSource


def config_file(source: ModelSource, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The base's own file, with what differs in `config`.

    Saved anew, it would have keys that older readers pass over in silence.
    """
    values, text = source.read_json("config.json"), config.get_text_config(decoder=True)
    parts = [(getattr(config, key, None), x) for key, x in values.items() if isinstance(x, dict)]
    text_values = next((x for part, x in parts if part is text), values)
    if text.vocab_size != source.text_config.vocab_size:
        text_values[text.attribute_map.get("vocab_size", "vocab_size")] = text.vocab_size
    if source.says_tied and not config.tie_word_embeddings:
        values["tie_word_embeddings"] = text_values["tie_word_embeddings"] = False
    if source.rope_scaling is not None:
        text_values |= rope_keys(text, text_values)
    name = str(dtype).removeprefix("torch.")
    for part in (values, *(x for _, x in parts)):
        for key in ("_name_or_path", "quantization_config"):
            part.pop(key, None)
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, name)
    return values if "torch_dtype" in values else values | {"dtype": name}
