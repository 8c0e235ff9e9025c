import json

import pytest
import torch
from transformers import AutoConfig

from anytune.errors import InputError
from anytune.models.loading.config import config_file, with_rope_scaling
from anytune.models.loading.source import find_model
from anytune.recipe.values import parse_rope_scaling

LLAMA = {"model_type": "llama", "max_position_embeddings": 4096, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
LLAMA31 = LLAMA | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}}
GEMMA3 = {"model_type": "gemma3_text", "max_position_embeddings": 4096}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def scaled(folder, values, scaling):
    (folder / "config.json").write_text(json.dumps(values))
    return with_rope_scaling(find_model(str(folder)), parse_rope_scaling(scaling))


@pytest.mark.parametrize("is_resaved", [False, True], ids=["older file", "newer file"])
@pytest.mark.parametrize(
    ("values", "scaling", "context"),
    [
        (LLAMA, "linear:2", 8192),
        (LLAMA, "dynamic:2", 4096),
        (LLAMA, "llama3:8", 32768),
        (LLAMA, {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}, 8192),
        (LLAMA31, "llama3:32", 8192),
        (GEMMA3, "yarn:2", 8192),
        ({"model_type": "gemma3", "text_config": GEMMA3 | LINEAR}, "linear:16", 8192),
    ],
)
def test_transformers_reads_the_written_config_as_it_was_trained(tmp_path, values, scaling, context, is_resaved):
    source = scaled(tmp_path, AutoConfig.for_model(**values).to_dict() if is_resaved else values, scaling)
    (tmp_path / "config.json").write_text(json.dumps(config_file(source, source.config, torch.float32)))
    text = AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert (text.rope_parameters, text.max_position_embeddings) == (source.text_config.rope_parameters, context)
    by_layer = text.rope_parameters
    assert parse_rope_scaling(scaling).items() <= by_layer.get("full_attention", by_layer).items()
    assert by_layer.get("sliding_attention", {"rope_type": "default"})["rope_type"] == "default"


def test_another_factor_keeps_the_rest_of_the_models_scaling(tmp_path):
    assert scaled(tmp_path, LLAMA31, "llama3:32").config.rope_parameters["high_freq_factor"] == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2"}, "has no RoPE"),
        (LLAMA31, "would replace the llama3 scaling"),
        ({"model_type": "phi3"}, "cannot be used"),
    ],
)
def test_what_cannot_be_scaled_is_refused(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        scaled(tmp_path, values, "linear:2")
