"""A stand-in Hub cache on disk, and a stand-in for the Hub's list of files."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants
from transformers import PreTrainedConfig

from anytune import InputError
from anytune.models.loading import hub as hub_files
from anytune.models.loading import hub as tokenizer_cache
from anytune.models.loading import source

NAME, COMMIT = "owner/model", "ab" * 20


@pytest.fixture
def hub(model_folder, tmp_path, monkeypatch):
    snapshot = shutil.copytree(model_folder(), tmp_path / "hub" / "models--owner--model" / "snapshots" / COMMIT)
    hub = SimpleNamespace(snapshot=snapshot, listed=[file.name for file in snapshot.iterdir()], reachable=True)
    from_pretrained, modes = source.AutoTokenizer.from_pretrained, []

    def model_info(*_, **__):
        if not hub.reachable:
            raise ConnectionError
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in hub.listed])

    def watched(*args, **options):
        modes.append(options["local_files_only"])
        return from_pretrained(*args, **options)

    def asks():
        source.ModelSource(NAME, COMMIT, PreTrainedConfig(), False).tokenizer()
        return not modes[-1]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(tokenizer_cache, "cache_folder", lambda: tmp_path / "cache")
    for module in (hub_files, source):
        monkeypatch.setattr(module, "is_offline", lambda name: not hub.reachable)
    monkeypatch.setattr(HfApi, "model_info", model_info)
    monkeypatch.setattr(source.AutoTokenizer, "from_pretrained", watched)
    hub.asks = asks
    return hub


def test_the_hub_is_asked_once_and_again_when_a_file_has_gone(hub):
    assert [hub.asks(), hub.asks()] == [True, False]
    (hub.snapshot / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"chat_template\.jinja"):
        hub.asks()


def test_nothing_is_noted_without_the_hubs_list(hub):
    hub.reachable = False
    assert not hub.asks()
    hub.reachable = True
    assert hub.asks()


@pytest.mark.parametrize("content", ["", "7", "[]", "[7]"])
def test_a_damaged_note_is_replaced(hub, tmp_path, content):
    hub.asks()
    next((tmp_path / "cache").rglob("*.json")).write_text(content, encoding="ascii")
    assert [hub.asks(), hub.asks()] == [True, False]
