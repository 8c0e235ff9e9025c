"""The card, and uploads to a stand-in for the Hub's client."""

from unittest import mock

import pytest
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import LocalTokenNotFoundError

import anytune
from anytune.exports import hub
from tests import tiny
from tests.exports import cases
from tests.tiers import grid

SYSTEM = "Be brief.\n```\n<script>alert(1)</script> \x1b[31m"


@pytest.fixture
def api(monkeypatch):
    made = mock.Mock(spec=HfApi)
    # Checking the signatures of all the client's methods would take a second.
    for name in ("whoami", "repo_exists", "file_exists", "list_repo_files", "create_repo", "upload_folder"):
        setattr(made, name, mock.create_autospec(getattr(HfApi(), name)))
    made.whoami.return_value = {"name": "ada", "orgs": [{"name": "lab"}]}
    made.repo_exists.return_value = made.file_exists.return_value = False
    made.create_repo.return_value = "the address"
    monkeypatch.setattr(hub, "HfApi", lambda: made)
    return made


@grid(to=["merged", "peft"], quick=["peft"])
def test_a_pushed_export_has_a_card_and_no_path_or_row(command, recipe, api, tmp_path, to):
    run = anytune.train(**recipe, system=SYSTEM, eval_split=0.3)
    result = command("export", run.path, to=to, out=(out := tmp_path / "out"), push="parrot")
    assert "Uploaded to the address" in result.out and "'ada/parrot' was created private" in result.err
    assert "\x1b" not in result.out
    api.create_repo.assert_called_once_with("ada/parrot", private=True, exist_ok=True)
    upload, files = api.upload_folder.call_args.kwargs, tiny.files_in(out)
    assert upload["folder_path"] == out and set(upload["allow_patterns"]) == set(map(str, files))
    assert not [name for name, content in files.items() if tmp_path.parent.name.encode() in content]
    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == {"merged": "transformers", "peft": "peft"}[to] and "lora" in card.data.tags
    assert f"| held-out loss after | {run.eval_loss:.4g} |" in card.text and "| lr | 0.005 |" in card.text
    assert "KL divergence" in card.text and "chats.jsonl" not in card.text
    assert "````text\nBe brief.\n```\n<script>alert(1)</script> \\x1b[31m\n````" in card.text


def test_the_login_is_checked_before_any_work(api, tmp_path):
    reader = {"name": "ada", "auth": {"accessToken": {"role": "read"}}}
    answers = {"needs a login": LocalTokenNotFoundError(), "may only read": reader, "belongs to 'bob'": {"name": "ada"}}
    for words, answer in answers.items():
        api.whoami.side_effect = [answer]
        with pytest.raises(anytune.InputError, match=words):
            cases.export(tmp_path / "no run", push="bob/parrot")
    api.create_repo.assert_not_called()


def test_a_failed_upload_keeps_the_export_and_says_how_to_retry(command, peft_adapter, api, tmp_path):
    api.upload_folder.side_effect = ConnectionError("the line dropped")
    result = command("export", peft_adapter, to="merged", out=tmp_path / "out", push="lab/parrot")
    assert result.code == 1 and "the line dropped" in result.err and "hf upload lab/parrot " in result.err
    assert cases.logits(cases.loaded(tmp_path / "out")).isfinite().all()


def test_a_repository_never_holds_both_a_model_and_an_adapter(command, peft_adapter, api, tmp_path):
    assert command("export", peft_adapter, to="merged", out=tmp_path / "merged", push="parrot").code == 0
    assert {"adapter_config.json", "adapter_model.safetensors"} <= {
        *api.upload_folder.call_args.kwargs["delete_patterns"]
    }
    api.file_exists.return_value = True
    refused = command("export", peft_adapter, to="peft", out=tmp_path / "peft", push="parrot")
    assert refused.code == 2 and "holds a full model" in refused.err and not (tmp_path / "peft").exists()
