"""Models whose task is not next-token prediction are refused, and their config is enough to tell."""

import json
import shutil

import pytest

import anytune
from anytune.models.loading.source import find_model

_DRAFTER = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
REFUSED = {
    "t5": ({}, "an encoder-decoder"),
    "bart": ({"architectures": ["BartForConditionalGeneration"]}, "an encoder-decoder"),
    "whisper": ({}, "an encoder-decoder"),
    "bert": ({"architectures": ["BertForMaskedLM"]}, "a masked language model"),
    "modernbert": ({}, "a masked language model"),
    "xlm": ({}, "a masked language model"),
    "xlnet": ({}, "a shuffled order"),
    "gemma3_text": ({"use_bidirectional_attention": True}, "not causal"),
    "paligemma": ({}, "not causal"),
    "mistral": ({"is_causal": False}, "not causal"),
    "qwen2": ({"architectures": ["DreamModel"]}, "a diffusion model"),
    "llama": ({"architectures": ["LlamaForCausalLMEagle3"]}, "drafts tokens for a larger model"),
    "gemma4_assistant": ({"text_config": _DRAFTER}, "drafts tokens for a larger model"),
    "qwen3": ({"architectures": ["Qwen3ForSequenceClassification"]}, "no head that predicts tokens"),
    "blip-2": ({}, "only about an image"),
    "vit": ({}, "no causal language model of this type"),
}


def config_alone(folder, **values):
    (folder / "config.json").write_text(json.dumps(values), encoding="utf-8")
    return folder


@pytest.mark.parametrize("kind", REFUSED)
def test_a_config_is_enough(kind, tmp_path):
    values, reason = REFUSED[kind]
    with pytest.raises(anytune.InputError, match=reason):
        find_model(str(config_alone(tmp_path, model_type=kind, **values))).meta_model()


@pytest.mark.parametrize("kind", [x if x == "t5" else pytest.param(x, marks=pytest.mark.full) for x in REFUSED])
def test_train_refuses_before_it_makes_a_run(kind, recipe, tmp_path, command):
    values, reason = REFUSED[kind]
    outcome = command("train", **recipe | {"model": config_alone(tmp_path, model_type=kind, **values)})
    assert outcome.code == 2 and reason in outcome.err and not recipe["out"].exists()


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "bert", "is_decoder": True},
        {"model_type": "llama", "architectures": ["LlamaModel"], "tie_word_embeddings": True},
        {"model_type": "gemma4_text", "use_bidirectional_attention": "vision"},
    ],
    ids=lambda values: values["model_type"],
)
def test_their_causal_relatives_are_taken(values, tmp_path):
    assert find_model(str(config_alone(tmp_path, num_hidden_layers=2, **values))).meta_model().can_generate()


_SEES_AHEAD = """
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel


class OddConfig(LlamaConfig):
    model_type = "odd"


class OddModel(LlamaModel):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs | {"is_causal": False})


class OddForCausalLM(LlamaForCausalLM):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = OddModel(config)
"""


def test_code_of_its_own_that_sees_ahead_is_refused_once_it_has_run(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(recipe["model"], tmp_path / "odd")
    (folder / "odd.py").write_text(_SEES_AHEAD, encoding="utf-8")
    classes = {"AutoConfig": "odd.OddConfig", "AutoModelForCausalLM": "odd.OddForCausalLM"}
    config_alone(
        folder, **json.loads((folder / "config.json").read_bytes()) | {"model_type": "odd", "auto_map": classes}
    )
    with pytest.raises(anytune.InputError, match="its attention is not causal"):
        anytune.train(**recipe | {"model": folder, "trust_remote_code": True})
