import os

import pytest
import torch

# Triton and the Hub's client each read their variable once, on import.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

from tests import tiny


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Saves a tiny random model with its tokenizer, once for each set of arguments. Tests must not change it."""
    folders = {}

    def make(family="llama", dtype=torch.float32, **config):
        key = repr((family, dtype, config))
        if key not in folders:
            folders[key] = tiny.save_model(tmp_path_factory.mktemp(family), family, dtype, **config)
        return folders[key]

    return make


@pytest.fixture
def recipe(model_folder, tmp_path):
    """The keys of a short run on the CPU: eleven uneven chats, so the third step is short."""
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(11))
    keys = {"model": model_folder(), "data": data, "out": tmp_path / "run", "device": "cpu", "precision": "fp32"}
    return keys | {"batch_size": 4, "rank": 4, "alpha": 8, "lr": 5e-3}


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `anytune ARGS --KEY VALUE` in this process."""
    from anytune.cli import main

    def run(*args, **keys):
        flags = [text for key, value in keys.items() for text in ("--" + key.replace("_", "-"), value)]
        monkeypatch.setattr("sys.argv", ["anytune", *map(str, (*args, *flags))])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return tiny.Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def use_kernels(monkeypatch):
    """Gives the CPU Triton's kernels under the interpreter, or none, or any namespace of kernels."""
    from anytune.kernels import KernelUnavailableError
    from anytune.ops import attention, dispatch

    def forget_choices():
        dispatch.Op.choice.cache_clear()
        attention.choose_attention.cache_clear()

    def use(kernels):
        if kernels == "triton":
            if "TRITON_INTERPRET" not in os.environ:
                pytest.skip("Triton compiles for the GPU here")
            kernels = pytest.importorskip("anytune.kernels.triton", exc_type=ImportError)

        def kernels_for(device):
            if kernels == "none":
                raise KernelUnavailableError("no C compiler was found")
            return kernels

        for module in (attention, dispatch):
            monkeypatch.setattr(module, "kernels_for", kernels_for)
        forget_choices()

    yield use
    forget_choices()
