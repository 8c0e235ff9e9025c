"""Fetching from the Hub: a failure is explained, and never taken to mean that a file does not exist."""

import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import get_session, httpx
from transformers import PreTrainedConfig

import anytune
from anytune import InputError
from anytune.models.loading import source
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from tests import model_hub

NAME = "owner/model"


@pytest.fixture
def files(model_folder, tmp_path, monkeypatch):
    # The client waits between its tries.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    with model_hub.serving(monkeypatch, tmp_path / "hub") as repositories:
        yield repositories.setdefault(NAME, model_hub.files_of(model_folder()))


def load(name, revision=None):
    return load_model(find_model(name, revision), Storage(torch.device("cpu"), torch.float32))


def without_a_list_of_files(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(HfApi, "model_info", fail)


@pytest.mark.parametrize("has_list", [pytest.param(True, marks=pytest.mark.full), False])
@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer_config.json", "adapter_config.json", "generation_config.json"]
)
def test_a_file_that_the_server_fails_to_give_is_an_error(files, monkeypatch, name, has_list):
    files[name] = 503, ""
    if not has_list:
        without_a_list_of_files(monkeypatch)
    with pytest.raises(InputError, match=name):
        anytune.load(NAME, device="cpu")


def test_a_mirrors_bare_404_means_that_there_is_no_such_file(files, monkeypatch):
    without_a_list_of_files(monkeypatch)
    files["LICENSE"] = 404, ""
    assert find_model(NAME).file("LICENSE") is None


def test_offline_only_the_files_that_exist_are_missed(files, monkeypatch):
    files["LICENSE"] = b"terms"
    anytune.load(NAME, device="cpu")
    find_model(NAME).file("LICENSE").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert anytune.load(NAME, device="cpu")[1].chat_template
    assert find_model(NAME).file("NOTICE") is None
    with pytest.raises(InputError, match="LICENSE"):
        find_model(NAME).file("LICENSE")
    find_model(NAME).file("chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"chat_template\.jinja"):
        anytune.load(NAME, device="cpu")


def test_offline_a_cache_with_no_list_loads_but_vouches_for_no_other_file(files, monkeypatch):
    without_a_list_of_files(monkeypatch)
    for name in files:
        find_model(NAME).file(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert anytune.load(NAME, device="cpu")[1].chat_template
    with pytest.raises(InputError, match="LICENSE"):
        find_model(NAME).file("LICENSE")


def without_a_connection(monkeypatch):
    """Returns the requests that are tried from now on."""
    tried = []

    def fail(request, **options):
        tried.append(request)
        raise httpx.ConnectError("no route")

    monkeypatch.setattr(get_session(), "send", fail)
    return tried


def test_with_no_connection_a_cache_with_no_list_loads_without_retries(files, monkeypatch):
    without_a_list_of_files(monkeypatch)
    for name in files:
        find_model(NAME).file(name)
    with monkeypatch.context() as patch:
        tried = without_a_connection(patch)
        assert anytune.load(NAME, device="cpu")[1].chat_template
        assert len(tried) <= 4
        with pytest.raises(InputError, match=r"LICENSE.*cannot be reached"):
            find_model(NAME).file("LICENSE")
    files["LICENSE"] = b"terms"
    assert find_model(NAME).file("LICENSE").read_bytes() == b"terms"


@pytest.mark.slow
def test_training_caches_what_an_export_needs(files, recipe, monkeypatch, tmp_path):
    beside = {"LICENSE": b"terms", "preprocessor_config.json": b"{}"}
    files |= beside | {"README.md": b"---\nlicense: mit\n---\n"}
    run = anytune.train(**recipe | {"model": NAME, "max_steps": 1})
    without_a_connection(monkeypatch)
    out = anytune.export(run, to="merged", out=tmp_path / "merged")
    assert beside.items() <= model_hub.files_of(out).items() and "license: mit" in (out / "README.md").read_text()

    find_model(NAME).file("README.md").unlink()
    out = anytune.export(run, to="merged", out=tmp_path / "without-card")
    assert (out / "LICENSE").exists() and "The base's licence holds" in (out / "README.md").read_text()

    find_model(NAME).file("LICENSE").unlink()
    assert "The base's licence holds" in (anytune.export(run, to="peft", out=tmp_path / "a") / "README.md").read_text()
    with pytest.raises(InputError, match="LICENSE"):
        anytune.export(run, to="merged", out=tmp_path / "refused")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, "GatedRepo"), r"is gated\. Accept its terms at https://huggingface.co/owner/model, .*hf auth login"),
        ((403, ""), "refused access.*a token that may read it"),
    ],
    ids=["gated", "narrow token"],
)
def test_a_refused_file_says_how_to_get_access(files, name, answer, message):
    files[name] = answer
    with pytest.raises(InputError, match=message):
        load("owner/model")


def test_a_missing_model_or_revision(files):
    with pytest.raises(InputError, match=r"no model of that name.*a private model needs 'hf auth login'"):
        load("owner/modle")
    with pytest.raises(InputError, match="has no revision 'v2'"):
        load("owner/model", "v2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.Q8_0.gguf", r"already quantised \(gguf\)"),
        ("params.json", "Meta's format. Run 'hf download owner/model --local-dir DIR'"),
        ("adapter_config.json", "--init-adapter"),
        ("README.md", "has no config.json. Give"),
    ],
)
def test_a_repository_without_a_config_is_told_by_its_files(files, name, message):
    files.clear()
    files[name] = b"-"
    with pytest.raises(InputError, match=message):
        load("owner/model")


def test_offline_mode_uses_the_cache_or_says_how_to_fill_it(files, monkeypatch):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return load("owner/model")

    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE is set.*'hf download owner/model'"):
        offline()
    find_model("owner/model")
    with pytest.raises(InputError, match="go online and run 'hf download owner/model'"):
        offline()
    assert torch.equal(load("owner/model").lm_head.weight, offline().lm_head.weight)


@pytest.fixture
def hub(model_folder, tmp_path, monkeypatch):
    """A Hub cache on disk, and a stand-in for the Hub's list of files. `asks` loads the tokenizer."""
    snapshot = shutil.copytree(
        model_folder(), tmp_path / "hub" / "models--owner--model" / "snapshots" / model_hub.COMMIT
    )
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
        source.ModelSource(NAME, model_hub.COMMIT, PreTrainedConfig(), False).tokenizer()
        return not modes[-1]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("anytune.models.loading.hub.cache_folder", lambda: tmp_path / "cache")
    for module in ("hub", "source"):
        monkeypatch.setattr(f"anytune.models.loading.{module}.is_offline", lambda name: not hub.reachable)
    monkeypatch.setattr(HfApi, "model_info", model_info)
    monkeypatch.setattr(source.AutoTokenizer, "from_pretrained", watched)
    hub.asks = asks
    return hub


def test_the_hub_is_asked_about_a_tokenizer_once_and_again_when_a_file_has_gone(hub):
    assert [hub.asks(), hub.asks()] == [True, False]
    (hub.snapshot / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"chat_template\.jinja"):
        hub.asks()


def test_no_tokenizer_is_recorded_without_the_hubs_list(hub):
    hub.reachable = False
    assert not hub.asks()
    hub.reachable = True
    assert hub.asks()


@pytest.mark.parametrize("content", ["", "7", "[]", "[7]"])
def test_a_damaged_tokenizer_record_is_replaced(hub, tmp_path, content):
    hub.asks()
    next((tmp_path / "cache").rglob("*.json")).write_text(content, encoding="ascii")
    assert [hub.asks(), hub.asks()] == [True, False]
