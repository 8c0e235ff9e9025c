"""The table in docs/families.md says what a plan would. The parity tests show that runs then take those paths."""

import re
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from anytune.hardware.selection import named_device
from anytune.models import families, gguf_families
from anytune.models.adapters.lora import Lora
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.planner.exportable import describe_exports
from anytune.planner.sizing import Sizing
from tests import tiny
from tests.families import FUSED, NEWER


def documented():
    page = (Path(__file__).parents[2] / "docs" / "families.md").read_text(encoding="utf-8")
    table = re.search(r"\| Family \| `model_type` \| Fused mixers .*?\n\n", page, re.DOTALL)[0]
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.strip().splitlines()[2:]]
    return {kind: cells for kinds, *cells in rows for kind in re.findall("`(.+?)`", kinds) if kind in CONFIG_MAPPING}


def test_the_table_is_true(tmp_path):
    found, mlps = {}, {}
    for name, given in (FUSED | NEWER).items():
        sizes = {key: x for key, x in (tiny._SIZES | given).items() if x is not ...}
        AutoConfig.for_model(kind := sizes.pop("family", "llama"), **sizes).save_pretrained(tmp_path / name)
        source = find_model(str(tmp_path / name))
        decoder, storage = source.meta_model().get_decoder(), Storage(torch.device("cpu"), torch.float32)
        sizing = Sizing(source.meta_model(), storage, named_device("cpu-avx2"), None, Lora(), [], 1, longest_row=16)
        family, shape = families.known_family(decoder), families.layer_shape(decoder)
        for layer in decoder.layers:
            assert not families.why_own_mlp(family, layer)
            if families.is_mixture(family, layer) or families.has_experts_beside(layer):
                mlps[kind] = "Fused, beside experts" if families.dense_width(family, layer) else "Experts"
        mixers = "Attention" + ", DeltaNet" * bool(shape.delta) + ", convolution" * shape.convolves
        rows, shares = "Flat" if sizing.is_fused else "Padded", "No" if sizing.why_nothing_is_shared(True) else "Yes"
        # Some options of these configs rule GGUF out. Every family that has a layout is run in llama.cpp elsewhere.
        planned = describe_exports(source, Lora(), None)["exports"].value
        exports = (
            "merged, peft, gguf, gguf-adapter" if source.text_config.model_type in gguf_families.FAMILIES else planned
        )
        found[kind] = [
            mixers,
            mlps.get(kind, "Fused"),
            rows,
            shares,
            exports,
        ]
    assert documented() == found
