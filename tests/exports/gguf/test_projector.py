"""The mmproj file: when it is written, what it holds, and what its verification catches."""

import json

import pytest

import anytune
from anytune.errors import InputError, TrainingError
from anytune.exports.gguf import projector
from anytune.exports.gguf.files import GgmlType, GgufFile
from anytune.models.adapters.lora import Lora
from anytune.models.gguf_families import why_no_projector
from anytune.models.loading.source import find_model
from anytune.planner.exportable import describe_exports
from tests.exports import image_cases as cases
from tests.exports.gguf_cases import export, without_llama_cpp  # noqa: F401
from tests.exports.llama_cpp import flags_of
from tests.tiers import grid

pytestmark = pytest.mark.usefixtures("without_llama_cpp")


@pytest.fixture
def base(tmp_path):
    return cases.save_for_llama_cpp("idefics3", tmp_path / "base")


@grid(name=["idefics3", "gemma3", "qwen2_vl", "qwen3_vl"], quant=["f16", "bf16", "q8_0"], quick=[0, 3], rest="slow")
def test_the_tower_is_written_in_16_bits_with_its_adapter(tmp_path, name, quant):
    adapter = cases.save_adapter(cases.save_for_llama_cpp(name, tmp_path / "base"), tmp_path / "adapter")
    written, file = export(adapter, out := tmp_path / "out", quant=quant), GgufFile(out / "mmproj.gguf")
    assert file.index["v.blk.0.ffn_up.weight"].kind == (GgmlType.BF16 if quant == "bf16" else GgmlType.F16)
    assert written.agreement.has_image and not any("text only" in limit for limit in written.limits)
    assert str(file.path) in flags_of(written) and "FROM ./mmproj.gguf\n" in (out / "Modelfile").read_text("utf-8")


@pytest.mark.parametrize("quant", ["f16", "q8_0"])
def test_a_wrong_tensor_fails_verification(base, tmp_path, monkeypatch, quant):
    def write_file(path, metadata, index, blocks, write=projector.write_file):
        write(path, metadata, index, ((name, x * 1.01 if "attn_k.w" in name else x) for name, x in blocks))

    monkeypatch.setattr(projector, "write_file", write_file)
    with pytest.raises(TrainingError, match=r"vision_model.*k_proj.*differs by more than rounding"):
        export(base, tmp_path / "out", quant=quant)


@pytest.mark.parametrize("to", ["gguf", "gguf-adapter"])
def test_the_runs_processor_args_reach_the_file(base, image_recipe, tmp_path, to):
    args = {"size": {"longest_edge": 16}, "image_mean": [0.25, 0.5, 0.75]}
    export(anytune.train(**image_recipe | {"model": base}, processor_args=args, max_steps=1).path, tmp_path / "out", to)
    export(base, tmp_path / "plain")
    trained, plain = (GgufFile(tmp_path / x / "mmproj.gguf").metadata for x in ("out", "plain"))
    assert trained["clip.vision.image_mean"] == args["image_mean"] and "clip.vision.preproc_image_size" not in trained
    assert plain["clip.vision.preproc_image_size"] == 32


def test_a_model_without_a_processor_is_text_only(base, tmp_path):
    (base / "preprocessor_config.json").unlink()
    written = export(base, tmp_path / "out")
    assert any("text only" in limit for limit in written.limits) and "--mmproj" not in flags_of(written)
    assert not (tmp_path / "out/mmproj.gguf").exists() and not written.agreement.has_image


@pytest.mark.parametrize(
    ("name", "part", "values", "reason"),
    [
        ("qwen2_5_vl", "vision_config", {"window_size": 16}, "window_size is 16"),
        ("qwen2_5_vl", "vision_config", {"fullatt_block_indexes": [0]}, "even steps"),
        ("qwen3_vl", "text_config", {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [4, 2, 2]}}, "mrope_s"),
        ("gemma3", "vision_config", {"hidden_act": "relu"}, "activation is relu"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_otherwise_is_left_out(tmp_path, name, part, values, reason):
    config = (base := cases.save_for_llama_cpp(name, tmp_path / "base")) / "config.json"
    assert not why_no_projector(find_model(str(base)))
    cases.update(config, **{part: json.loads(config.read_bytes())[part] | values})
    assert reason in describe_exports(find_model(str(base)).seeing(), Lora(), None)["exports"].reason

    adapter = cases.save_adapter(base, tmp_path / "adapter")
    assert any("text only" in x and reason in x and "--to merged" in x for x in export(adapter, tmp_path / "a").limits)
    with pytest.raises(InputError, match=f"it changes the vision tower, and .*{reason}"):
        export(adapter, tmp_path / "b", "gguf-adapter")
