import pytest

from anytune.models.loading import stored
from tests.exports import cases


@pytest.fixture
def several_blocks(monkeypatch):
    """Even a tiny model's tensors are cut into blocks of rows."""
    monkeypatch.setattr(stored, "_BLOCK_VALUES", 4000)


@pytest.fixture
def peft_adapter(model_folder, tmp_path):
    return cases.adapter(model_folder(), tmp_path / "adapter")
