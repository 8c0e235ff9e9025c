import pickle
import shutil
import weakref

import pytest
import safetensors.torch
import torch

from anytune import InputError
from anytune.models.loading import load as loading
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.ops.quantized import choose_quantizer
from tests import oracle, tiny

IDS = torch.arange(3, 23)[None]


def load(folder, dtype=torch.float32, **storage):
    return load_model(find_model(str(folder)), Storage(torch.device("cpu"), dtype, **storage))


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, rtol=1e-4, atol=1e-4)


def test_shards_and_pickled_weights(tmp_path):
    model = tiny.model().eval()
    model.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    assert_same_logits(load(tmp_path / "shards"), model)
    assert_same_logits(load(tmp_path / "pickled"), model)
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old" / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    try:
        torch.load(tmp_path / "old" / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:
        # Newer releases of torch have no safe way to read that format.
        with pytest.raises(InputError, match=r"before PyTorch 1\.6"):
            load(tmp_path / "old")
    else:
        assert_same_logits(load(tmp_path / "old"), model)
    sorted((tmp_path / "shards").glob("*.safetensors"))[1].unlink()
    with pytest.raises(InputError, match="lacks its shard"):
        load(tmp_path / "shards")


def test_each_full_precision_weight_is_let_go_once_it_is_quantised(model_folder, monkeypatch):
    quantize, seen, alive = choose_quantizer(torch.device("cpu"), torch.float32), [], []

    def watched(weight):
        seen.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(storage() is not None for storage in seen))
        return quantize(weight)

    monkeypatch.setattr("anytune.models.loading.storage.choose_quantizer", lambda *_: watched)
    model = load(model_folder(), quantize="nf4")
    assert alive == [1] * 14
    assert_same_logits(model, oracle.base_model(model_folder(), nf4=True))


def test_16_bit_weights_reach_their_storage_without_being_upcast(model_folder, monkeypatch):
    store, seen, folder = Storage.store, set(), model_folder(dtype=torch.bfloat16)
    monkeypatch.setattr(Storage, "store", lambda *args: seen.add((type(args[2]), args[2].dtype)) or store(*args))
    narrow, wide = load(folder, narrow=torch.bfloat16), load(folder)
    assert seen == {(torch.Tensor, torch.bfloat16)}
    assert narrow.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in wide.parameters()} == {torch.float32}
    assert all(torch.equal(x.float(), y) for x, y in zip(narrow.parameters(), wide.parameters(), strict=True))


def test_a_weight_that_16_bits_cannot_hold_stays_in_fp32(model_folder):
    assert {parameter.dtype for parameter in load(model_folder(), narrow=torch.bfloat16).parameters()} == {
        torch.float32
    }


def test_joining_lets_go_of_each_layers_separate_weights(model_folder, monkeypatch):
    join, alive = loading.join_weights, []

    def watched(decoder):
        separate = weakref.ref(decoder.layers[0].mlp.up_proj.weight.untyped_storage())
        join(decoder)
        alive.append(separate() is not None)

    monkeypatch.setattr(loading, "join_weights", watched)
    load(model_folder())
    assert alive == [False]


def test_loading_leaves_the_shared_meta_model_as_it_was(model_folder):
    source = find_model(str(model_folder()))
    meta_model = source.meta_model()
    before = meta_model.config.to_dict()
    model = load_model(source, Storage(torch.device("cpu"), torch.bfloat16, quantize="nf4"))
    assert source.meta_model() is meta_model and model.config is not meta_model.config
    assert meta_model.config.to_dict() == before


def test_nf4_is_the_same_whatever_the_compute_dtype(model_folder):
    wide, narrow = (
        load(model_folder(), dtype, quantize="nf4").state_dict() for dtype in (torch.float32, torch.bfloat16)
    )
    integers = [name for name, value in wide.items() if not value.is_floating_point()]
    assert len(integers) == 3 * 14 and all(torch.equal(wide[name], narrow[name]) for name in integers)


def test_a_tied_head_stays_tied(model_folder):
    model = load(model_folder(tie_word_embeddings=True), torch.bfloat16, quantize="nf4")
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_fusing_changes_one_instance_and_keeps_its_names_and_generation(model_folder):
    model, untouched = load(model_folder()), oracle.base_model(model_folder())
    classes = [type(module) for module in untouched.modules()]
    assert prepare_network(model).packing == "flat"
    assert classes == [type(module) for module in oracle.base_model(model_folder()).modules()]
    assert model.state_dict().keys() == untouched.state_dict().keys()
    assert torch.equal(model.generate(IDS, max_new_tokens=8), untouched.generate(IDS, max_new_tokens=8))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_gap_in_the_checkpoint_is_never_filled_with_random_numbers(model_folder, tmp_path, name, fault):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    tensors = safetensors.torch.load_file(model_folder() / "model.safetensors")
    shortened = tensors.pop(name)[1:].clone()
    tensors |= {name: shortened} if fault == "misshapen" else {}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=name):
        load(folder, quantize="nf4")


def test_a_cut_off_file_is_named(model_folder, tmp_path):
    file = shutil.copytree(model_folder(), tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors' cannot be read"):
        load(file.parent)


def test_rounding_alone_does_not_turn_the_fused_blocks_off(model_folder):
    """This model's attention is so sharp that two right bf16 results are 5% apart."""
    folder = model_folder(hidden_size=256, head_dim=64, intermediate_size=512)
    assert prepare_network(load(folder, torch.bfloat16)).packing == "flat"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrong_block_is_turned_off(model_folder, monkeypatch, dtype):
    monkeypatch.setattr("anytune.models.fused.layer.mlp_block", lambda x, *_: x)
    network = prepare_network(load(model_folder(), dtype))
    assert network.packing == "padded" and "fused blocks are off" in network.layers_reason
