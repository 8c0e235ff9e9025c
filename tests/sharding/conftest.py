import sys

import pytest

from tests import oracle
from tests.sharding.common import Files
from tests.sharding.ranks import Pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the processes connect over Linux's loopback interface")
    started = Pair(tmp_path_factory.mktemp("self-tests"))
    yield started
    started.stop()


@pytest.fixture(scope="session")
def files(model_folder, tmp_path_factory):
    """Tiny models by name, each with an adapter to start from."""
    wide = {"hidden_size": 336, "intermediate_size": 352, "head_dim": 84}
    models = {
        "untied": model_folder(tie_word_embeddings=False),
        "tied": model_folder(tie_word_embeddings=True),
        "gemma2": model_folder("gemma2", sliding_window=6, attn_implementation="eager"),
        "gpt2": model_folder("gpt2", head_dim=..., resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        "wide": model_folder(tie_word_embeddings=False, **wide),
    }
    # ZeRO-3 keeps a parameter of up to 100,000 elements whole, so the wide model's adapter has to be large too.
    options = {"wide": {"r": 320, "lora_alpha": 16}, "gpt2": {"fan_in_fan_out": True}}
    return {
        name: Files(folder, oracle.save_adapter(folder, tmp_path_factory.mktemp("start"), **options.get(name, {})))
        for name, folder in models.items()
    }
