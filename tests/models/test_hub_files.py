"""A Hub that fails is never taken to say that a file does not exist."""

import time
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import get_session, httpx

import anytune
from anytune import InputError
from anytune.models.loading.source import find_model
from tests import model_hub

NAME = "owner/model"


@pytest.fixture
def files(model_folder, tmp_path, monkeypatch):
    # The client waits between its tries.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    with model_hub.serving(monkeypatch, tmp_path / "hub") as repositories:
        yield repositories.setdefault(NAME, model_hub.files_of(model_folder()))


def without_a_list_of_files(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(HfApi, "model_info", fail)


@pytest.mark.parametrize("has_list", [True, False])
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


def test_training_caches_what_an_export_needs(files, recipe, monkeypatch, tmp_path):
    beside = {"LICENSE": b"terms", "preprocessor_config.json": b"{}"}
    files |= beside | {"README.md": b"---\nlicense: mit\n---\n"}
    run = anytune.train(**recipe | {"model": NAME})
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
