"""The table of families in docs/models.md agrees with the planner. Parity tests show that runs take those paths."""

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
from tests import seeing, tiny
from tests.families import FUSED, NEWER


def documented():
    """The table's token mixers and GGUF cell for each model type that this transformers has."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    table = re.search(r"\| Family \| `model_type` \|.*?\n\n", page, re.DOTALL)[0]
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.strip().splitlines()[2:]]
    return {kind: cells for kinds, *cells in rows for kind in re.findall("`(.+?)`", kinds) if kind in CONFIG_MAPPING}


def test_the_table_is_true(tmp_path, seeing_folder):
    # These decoders come only beside a vision tower.
    found, folders = {}, [(f"{x}_text", seeing_folder(x)) for x in seeing.KINDS if re.match("qwen.*_vl", x)]
    for name, given in (FUSED | NEWER).items():
        sizes = {key: x for key, x in (tiny._SIZES | given).items() if x is not ...}
        kind = sizes.pop("family", "llama")
        AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path / name)
        folders.append((kind, tmp_path / name))
    for kind, folder in folders:
        source = find_model(str(folder))
        decoder, storage = source.meta_model().get_decoder(), Storage(torch.device("cpu"), torch.float32)
        sizing = Sizing(source.meta_model(), storage, named_device("cpu-avx2"), None, Lora(), [], 1, longest_row=16)
        family, shape = families.known_family(decoder), families.layer_shape(decoder)
        assert sizing.is_fused and not any(families.why_mlp_not_fused(family, layer) for layer in decoder.layers)

        mixers = ["Attention"]
        if shape.delta:
            mixers.append("DeltaNet")
        if shape.convolves:
            mixers.append("convolution")
        # The page says that only hybrids cannot share prefixes.
        assert bool(sizing.why_nothing_is_shared(True)) == (len(mixers) > 1)

        # Some options of these configs rule GGUF out. Every family that has a layout is run in llama.cpp elsewhere.
        has_gguf = source.text_config.model_type in gguf_families.FAMILIES
        if not has_gguf:
            has_gguf = "gguf" in describe_exports(source, Lora(), None)["exports"].value
        found[kind] = [", ".join(mixers), "Yes" if has_gguf else "No"]
    assert documented() == found
