"""Gemma 4's per-layer embedding: in 16 bits under fp32 compute, and in the host when a GPU is short."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import anytune
from anytune.exports import reference
from anytune.hardware.memory import free_memory_on
from anytune.hardware.selection import named_device
from anytune.inference import trained_model
from anytune.models.adapters.lora import Lora
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.loading.stored import Blockwise
from anytune.models.network import prepare_network
from anytune.models.own_layers import probe_batch
from anytune.planner.footprint import CodePaths, resident_memory
from tests import oracle, tiny
from tests.families import NEWER
from tests.planner.test_planner import planner_for, rows_of


@pytest.mark.any_device
def test_a_table_in_the_host_gives_the_same_loss_and_stays_there(model_folder, device):
    source = find_model(str(model_folder(dtype=torch.bfloat16, **NEWER["gemma4"])))
    savings = {"narrow": torch.bfloat16, "narrow_vocabulary": True, "tables_in_host": True}
    usual, lean = (prepare_network(load_model(source, Storage(device, torch.float32, **x))) for x in ({}, savings))
    assert lean.packing == "flat" and "embed_tokens_per_layer stays in the host" in lean.layers_reason
    batch = probe_batch(usual.model, 9, 4)
    assert lean.summed_loss(batch).item() == pytest.approx(usual.summed_loss(batch).item(), rel=1e-6)
    # Embeddings and a layout alone would leave the per-layer inputs out.
    with pytest.raises(AssertionError, match="per_layer_inputs"):
        usual.model.get_decoder().run_flat(usual.model.get_input_embeddings()(batch.input_ids), batch.layout)
    decoder = lean.model.to("meta").get_decoder()
    table = decoder.embed_tokens_per_layer.weight
    assert table.is_cpu and table.dtype == torch.bfloat16 and decoder.embed_tokens.weight.is_meta


@pytest.mark.slow
def test_the_table_leaves_the_device_only_when_memory_is_short(tmp_path, output_of, monkeypatch):
    sizes = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 12, "num_kv_shared_layers": 6}
    AutoConfig.for_model("gemma4_text", **sizes, dtype="bfloat16").save_pretrained(tmp_path)
    table = 262_144 * 12 * 256 * 2
    ample = planner_for(tmp_path, "rtx4090", rows_of(200, count=1)).plan()
    short = planner_for(tmp_path, "rtx4090", rows_of(200, count=1), memory_limit=ample.peak_bytes - table // 4).plan()
    assert (ample.offloaded_bytes, short.offloaded_bytes) == (0, table) and short.fits
    plan = output_of("plan", "--model", tmp_path, "--as", "rtx4090", "--memory-limit", "3GB")
    assert "embed_tokens_per_layer stays in the host" in plan and "heads of 512 take Triton attention" in plan
    # Several processes do the same before they think of sharding.
    plan = output_of("plan", "--model", tmp_path, "--as", "rtx4090", "--memory-limit", "3.8GB", "--processes", 2)
    assert "embed_tokens_per_layer stays in the host" in plan

    # A CPU needs memory to read the table in fp32, and none in the bf16 that it is stored in.
    meta_model, cpu = find_model(str(tmp_path)).meta_model(), named_device("cpu-avx2")
    narrow, wide = (
        resident_memory(meta_model, Storage(cpu.torch_device, dtype), cpu, Lora(), "adamw", CodePaths()).loading_bytes
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert narrow == 8 * meta_model.lm_head.weight.numel() and wide == narrow + 2 * table

    # Evaluation and chat must fit where training did.
    tiny.tokenizer().save_pretrained(tmp_path)
    trained, gpu = trained_model.TrainedModel(str(tmp_path), {"precision": "bf16"}), named_device("rtx4090")
    trained.device = gpu
    assert not trained._placed().tables_in_host
    monkeypatch.setattr(trained_model, "free_memory_on", lambda *_: free_memory_on(gpu, 3 << 30))
    assert trained._placed().tables_in_host


@pytest.mark.slow
def test_an_export_never_reads_the_whole_table_onto_the_device(model_folder, tmp_path, monkeypatch):
    base, shapes, read = model_folder(**NEWER["gemma4"]), set(), Blockwise.__call__
    monkeypatch.setattr(Blockwise, "__call__", lambda self, *x: shapes.add(self.shape) or read(self, *x))
    loaded = mock.Mock(wraps=reference.load_model)
    monkeypatch.setattr(reference, "load_model", loaded)
    anytune.export(oracle.save_adapter(base, tmp_path / "adapter", ["q_proj"]), to="merged", out=tmp_path / "out")
    assert shapes and (tiny.VOCABULARY, 32) not in shapes and loaded.call_args.args[1].tables_in_host
