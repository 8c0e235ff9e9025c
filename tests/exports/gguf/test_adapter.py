import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

from anytune.errors import InputError, TrainingError
from anytune.exports.gguf import adapter as gguf_adapter
from anytune.exports.gguf import layout
from anytune.models.adapters.lora import Lora
from tests import new_tokens, tiny
from tests.exports import gguf_cases as cases
from tests.exports.gguf_cases import export
from tests.exports.llama_cpp import flags_of

pytestmark = pytest.mark.usefixtures("without_llama_cpp")
without_llama_cpp, adapter = cases.without_llama_cpp, cases.adapter


def export_adapter(adapter, out, **keys):
    return export(adapter, out, "gguf-adapter", **keys)


def test_the_scale_is_folded_in_and_the_rows_of_b_are_interleaved(adapter, tmp_path):
    written = export_adapter(adapter, tmp_path / "out", quantize="nf4")
    reader, own = GGUFReader(tmp_path / "out/adapter.gguf"), load_file(adapter / "adapter_model.safetensors")
    stored = {x.name: torch.tensor(x.data) for x in reader.tensors}
    assert reader.fields["adapter.lora.alpha"].contents() == 0 and len(stored) == len(own)
    interleaved = [head + half + pair for head in (0, 16) for pair in range(8) for half in (0, 8)]
    for letter, rows in {"k": interleaved, "v": list(range(32))}.items():
        a, b = (own[f"base_model.model.model.layers.1.self_attn.{letter}_proj.lora_{x}.weight"] for x in "AB")
        assert torch.equal(stored[f"blk.1.attn_{letter}.weight.lora_a"], a)
        assert torch.equal(stored[f"blk.1.attn_{letter}.weight.lora_b"], 2 * b[rows])

    base = str(adapter.parent / "base")
    making = ["anytune", "export", base, "--to", "gguf", "--quantize", "nf4", "--out", str(tmp_path / "out/base")]
    assert written.commands[0][1] == making
    assert (tmp_path / "out/Modelfile").read_bytes().startswith(b"FROM ./base/model.gguf\nADAPTER ./adapter.gguf\n")
    assert not {"--chat-template-file", "--override-kv"} & set(flags_of(written))


def test_a_template_that_the_base_lacks_is_passed_with_its_stop(adapter, tmp_path):
    own, tokenizer = cases.save_adapter(adapter.parent / "base", tmp_path / "adapter"), tiny.tokenizer()
    tokenizer.chat_template = tiny.CHATML.replace("<|end|>", "<s>")
    tokenizer.save_pretrained(own)
    flags = flags_of(export_adapter(own, tmp_path / "out"))
    assert flags[flags.index("--override-kv") + 1] == "tokenizer.ggml.eot_token_id=int:0"
    assert flags[-1] == str(tmp_path / "out/chat_template.jinja")
    assert (tmp_path / "out/chat_template.jinja").read_bytes().decode() == tokenizer.chat_template


@pytest.mark.slow
def test_a_base_file_is_named_and_must_fit(adapter, tmp_path, capsys):
    base = tmp_path / "my base/model.gguf"
    export(adapter.parent / "base", base.parent, quant="q8_0")
    assert export_adapter(adapter, tmp_path / "out", base=base).commands[0][1][:3] == ["llama-cli", "-m", str(base)]
    assert (tmp_path / "out/Modelfile").read_bytes().startswith(b'FROM "../my base/model.gguf"\n')
    # The figures are those of the file that is named, and not of the decoded weights.
    assert export_adapter(adapter, tmp_path / "nf4", base=base, quantize="nf4").agreement.divergence > 1e-3
    assert "holds the originals" in (tmp_path / "nf4/README.md").read_text("utf-8")
    assert "was trained on NF4 weights, and" in capsys.readouterr().err

    export(adapter, tmp_path / "merged")
    export(cases.save_model(tmp_path / "wide", intermediate_size=128), tmp_path / "wider")
    (tmp_path / "text.gguf").write_bytes(b"Not a model")
    misfits = {
        "merged/model.gguf": "is off by",
        "wider/model.gguf": r"it has no 'blk.0.ffn_gate.weight' of \(96, 64\)",
        "out/adapter.gguf": "it is an adapter",
        "text.gguf": "cannot be read as a GGUF file",
    }
    for name, cause in misfits.items():
        with pytest.raises(InputError, match=cause):
            export_adapter(adapter, tmp_path / "refused", base=tmp_path / name)


@pytest.mark.parametrize(
    ("config", "rows", "targets", "cause"),
    [
        ({"tie_word_embeddings": True}, None, ["lm_head"], "a tied head is trained"),
        ({"tie_word_embeddings": True}, [5], ["q_proj"], "a tied head is trained"),
        ({"vocab_size": new_tokens.BASE}, [new_tokens.OPEN], ["q_proj"], "the vocabulary grows"),
    ],
)
def test_what_an_adapter_cannot_hold_is_refused(tmp_path, config, rows, targets, cause):
    base = new_tokens.save_model(tmp_path / "base", **{"vocab_size": new_tokens.GROWN} | config)
    with pytest.raises(InputError, match=f"cannot be a GGUF adapter: {cause}.*Use --to gguf"):
        export_adapter(new_tokens.save_adapter(base, tmp_path / "adapter", rows, targets), tmp_path / "out")


def test_new_tokens_in_spare_rows_and_a_quant_are_refused(adapter, tmp_path):
    own = cases.save_adapter(adapter.parent / "base", tmp_path / "adapter")
    new_tokens.tokenizer().save_pretrained(own)
    with pytest.raises(InputError, match=r"the base's tokenizer lacks <\|"):
        export_adapter(own, tmp_path / "out")
    with pytest.raises(InputError, match="Quantise its base"):
        export_adapter(adapter, tmp_path / "out", quant="q8_0")


def test_where_ollama_would_differ_is_told(tmp_path, capsys):
    base = cases.save_model(tmp_path / "base", **cases.FAMILIES["qwen2"] | {"family": "qwen3"})
    written = export_adapter(cases.save_adapter(base, tmp_path / "adapter"), tmp_path / "out")
    assert [command[0] for _, command in written.commands] == ["anytune", "llama-cli", "llama-server"]
    notices = capsys.readouterr().err
    assert "applies no adapter to qwen3" in notices and "YaRN differently" in notices


def test_token_rows_become_a_product(tmp_path, several_blocks):
    base = new_tokens.save_model(tmp_path / "base", vocab_size=new_tokens.GROWN)
    rows = {"embed_tokens": [5, new_tokens.OPEN], "lm_head": [new_tokens.CLOSE]}
    written = export_adapter(new_tokens.save_adapter(base, tmp_path / "adapter", rows, ["q_proj"]), tmp_path / "out")
    stored = {x.name: torch.tensor(x.data) for x in GGUFReader(tmp_path / "out/adapter.gguf").tensors}
    assert stored["token_embd.weight.lora_a"].nonzero().tolist() == [[5, 0], [new_tokens.OPEN, 1]]
    assert stored["output.weight.lora_b"].nonzero().tolist() == [[new_tokens.CLOSE, 0]]
    assert written.agreement.weight_error < 1e-6


@pytest.mark.parametrize("fault", ["no scale", "no interleaving"])
def test_verification_catches_faults(adapter, tmp_path, monkeypatch, fault):
    class Unscaled(Lora):
        def scale(self, weights):
            return 1.0

    matrices = gguf_adapter._matrices
    if fault == "no scale":
        monkeypatch.setattr(gguf_adapter, "_matrices", lambda lora, *rest: matrices(Unscaled(lora.modules), *rest))
    else:
        monkeypatch.setattr(layout.Placement, "in_stored_order", lambda self, rows: rows)
    with pytest.raises(TrainingError, match="differs by more than rounding"):
        export_adapter(adapter, tmp_path / "out")
