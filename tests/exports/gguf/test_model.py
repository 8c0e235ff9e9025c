"""The merged file, read by the gguf package and by transformers' own loader."""

import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM

from anytune.errors import InputError, TrainingError
from anytune.exports import merging
from anytune.exports.gguf import layout, model, programs
from anytune.exports.gguf.files import GgmlType, GgufFile, TensorInfo, write_file
from tests import new_tokens, oracle, tiny
from tests.exports import gguf_cases as cases
from tests.exports.gguf_cases import export
from tests.tiers import grid, tiered

pytestmark = pytest.mark.usefixtures("without_llama_cpp")
without_llama_cpp, adapter = cases.without_llama_cpp, cases.adapter


def kinds_in(folder):
    return {x.name: x.tensor_type.name for x in GGUFReader(folder / "model.gguf").tensors}


@grid(name=["llama", "qwen3", "phi3"], quick=["llama"], rest="slow")
def test_transformers_loads_the_trained_model(tmp_path, several_blocks, name):
    base = cases.save_model(tmp_path / "base", **cases.FAMILIES[name])
    adapter = cases.save_adapter(base, tmp_path / "adapter")
    export(adapter, tmp_path / "out", quant="f32")
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", gguf_file="model.gguf", config=oracle.base_model(base).config
    )
    ids = torch.arange(3, 40)[None]
    with torch.no_grad():
        assert tiny.relative_error(loaded(ids).logits, oracle.adapted_model(base, adapter)(ids).logits) < 1e-5


@grid(name=["mixtral", "gemma3", "gpt2", "qwen3_5"], quick=["gpt2"], rest="slow")
def test_split_offset_and_transposed_weights_pass_in_blocks(tmp_path, several_blocks, name):
    base = cases.save_model(tmp_path / "base", **cases.FAMILIES[name])
    agreement = export(cases.save_adapter(base, tmp_path / "adapter"), tmp_path / "out", quant="q8_0").agreement
    assert 0.001 < agreement.weight_error < 0.01 and agreement.update_kept == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("quant", "kind"), tiered([(None, "F16"), ("BF16", "BF16"), ("q8_0", "Q8_0")], quick=[0]))
def test_matrices_take_the_type_and_norms_stay_wide(adapter, tmp_path, quant, kind):
    export(adapter, tmp_path / "out", quant=quant)
    assert {(name.endswith("norm.weight"), x) for name, x in kinds_in(tmp_path / "out").items()} == {
        (True, "F32"),
        (False, kind),
    }


def test_an_update_below_the_step_of_bf16_is_kept(model_folder, tmp_path):
    adapter = cases.save_adapter(model_folder(dtype=torch.bfloat16), tmp_path / "adapter", lora_alpha=0.04)
    assert export(adapter, tmp_path / "out", quant="bf16").agreement.update_kept == pytest.approx(1, abs=0.05)


def test_rows_that_do_not_fill_a_block_stay_in_f16(tmp_path, capsys):
    export(cases.save_model(tmp_path / "base", intermediate_size=88), tmp_path / "out", quant="q8_0")
    assert [x for x, kind in kinds_in(tmp_path / "out").items() if kind == "F16"] == [
        f"blk.{layer}.ffn_down.weight" for layer in (0, 1)
    ]
    assert "2 tensors, such as 'blk.0.ffn_down.weight', stay in f16" in capsys.readouterr().err


def test_an_overflow_of_f16_is_caught(tmp_path):
    base = new_tokens.save_model(
        tmp_path / "base", vocab_size=400, change=lambda x: x.model.embed_tokens.weight[399].fill_(7e4)
    )
    with pytest.raises(
        TrainingError, match=r"'token_embd.weight' holds 7e\+04, which overflows f16. Pass --quant bf16"
    ):
        export(base, tmp_path / "out")
    assert not export(base, tmp_path / "out", quant="bf16").agreement.inexact


def test_a_qlora_run_by_the_command(command, recipe, tmp_path):
    keys = recipe | {"chat_template": "chatml", "system": "Be brief.", "quantize": "nf4", "max_steps": 1}
    assert command("train", **keys).code == 0
    done = command("export", recipe["out"], to="gguf", out=tmp_path / "out", device="cpu")
    assert done.code == 0 and "llama-cli -m " in done.out and "ollama create out -f " in done.out
    assert "llama-tokenize is not on PATH" in done.err
    metadata = GgufFile(tmp_path / "out/model.gguf").metadata
    tokens = metadata["tokenizer.ggml.tokens"]
    assert (
        tokens[metadata["tokenizer.ggml.eos_token_id"]] == "<|im_end|>" and len(tokens) == metadata["llama.vocab_size"]
    )
    assert 'SYSTEM """Be brief."""' in (tmp_path / "out/Modelfile").read_text(encoding="utf-8")
    assert (tmp_path / "out/system.txt").read_bytes() == b"Be brief.\n"


def test_unknown_types_and_a_missing_quantiser_are_refused(adapter, tmp_path):
    with pytest.raises(InputError, match=r"'q4km' is not one of f32, .* Did you mean 'q4_k_m'"):
        export(adapter, tmp_path / "out", quant="q4km")
    with pytest.raises(InputError, match=r"needs llama.cpp's llama-quantize, which is not on PATH. Install"):
        export(adapter, tmp_path / "out", quant="Q4_K_M")
    assert not (tmp_path / "out").exists()


def after_writing(monkeypatch, damage):
    monkeypatch.setattr(model, "write_file", lambda path, *rest: (write_file(path, *rest), damage(path)))


def lose_the_update(monkeypatch):
    monkeypatch.setattr(merging.Merge, "_merged", lambda self, owner, weight: (x.float() for x in weight.blocks()))


def forget_to_interleave(monkeypatch):
    monkeypatch.setattr(layout.Placement, "in_stored_order", lambda self, rows: rows)


def cut_the_file_short(monkeypatch):
    after_writing(monkeypatch, lambda path: path.write_bytes(path.read_bytes()[:-100]))


def change_a_token(monkeypatch):
    after_writing(monkeypatch, lambda path: path.write_bytes(path.read_bytes().replace(b"<|start|>", b"<|stars|>", 1)))


@grid(quant=["f16", "q8_0"], quick=["f16"])
@pytest.mark.parametrize("fault", [lose_the_update, forget_to_interleave, cut_the_file_short, change_a_token])
def test_verification_catches_faults(adapter, tmp_path, monkeypatch, quant, fault):
    fault(monkeypatch)
    with pytest.raises(TrainingError, match="The export is not the trained model"):
        export(adapter, tmp_path / "out", quant=quant)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_quantisers_file_is_checked_tensor_by_tensor(adapter, tmp_path, monkeypatch, is_broken):
    def quantise(source, target, quant):
        file = GgufFile(source)
        index = {name: TensorInfo(x.shape, GgmlType.Q4_0 if x.shape[1:] else x.kind) for name, x in file.index.items()}
        blocks = [(name, file.read(name).float().roll(int(is_broken and "1.attn_v" in name), 0)) for name in index]
        write_file(target, {key: x for key, x in file.metadata.items() if not key.startswith("GGUF.")}, index, blocks)
        return ""

    monkeypatch.setattr(programs, "is_installed", lambda program: program == programs.QUANTISER)
    monkeypatch.setattr(programs, "quantise", quantise)
    if is_broken:
        with pytest.raises(TrainingError, match=r"'blk.1.attn_v.weight' is off by 1\d\d.\d%, and q4_0 explains 35.4%"):
            export(adapter, tmp_path / "out", quant="q4_0")
    else:
        assert 0.05 < export(adapter, tmp_path / "out", quant="q4_0").agreement.weight_error < 0.1
