import json
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from anytune.errors import InputError
from anytune.recipe.files import make_recipe
from anytune.training import loggers
from anytune.training.loggers import check_loggers, logger_files, open_loggers

RUN_ID = "0a1b2c"


def recipe_for(log_to, **keys):
    private = {"data": [{"text": "private row"}], "system": "private system", "out": "private place/run"}
    private |= {"model": "/private place/base", "init_adapter": "C:\\private place\\old"}
    return make_recipe(None, {"log_to": log_to, "chat_template": "~/private place/own.jinja", **private, **keys})


def log_steps(log_to, folder, done, last, loss=1.0):
    with open_loggers(recipe_for(log_to), folder, RUN_ID, done) as logger:
        if not done:
            logger.log({"step": 0, "eval_loss": 9.0})
        for step in range(done + 1, last + 1):
            logger.log({"step": step, "loss": None if step == 2 else loss, "lr": 0.5, "tokens": 30, "seconds": 2.0})


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in that is online and logged in."""
    mock = MagicMock(run=None)
    mock.setup().settings = SimpleNamespace(mode="online", run_name=None, project=None)
    mock.init.return_value.step = 0
    monkeypatch.setitem(sys.modules, "wandb", mock)
    return mock


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_steps("tensorboard", tmp_path, done=0, last=5)
    log_steps("tensorboard", tmp_path, done=3, last=6, loss=2.0)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("train/loss")] == [(1, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert [(x.step, x.value) for x in events.Scalars("eval/loss")] == [(0, 9)]
    assert [x.value for x in events.Scalars("system/tokens_per_second")] == [15] * 6
    (tmp_path / "tensorboard" / "events.out.tfevents.1.mine").touch()
    assert [file.name.endswith(RUN_ID) for file in logger_files(tmp_path, RUN_ID)] == [True, True]
    assert logger_files(tmp_path, "*") == []


def test_an_objectives_own_metrics_are_sent_too(wandb, tmp_path):
    line = {"step": 1, "loss": None, "skipped": "why", "margin": 0.5, "eval_accuracy": 1, "peak_bytes": 8, "seconds": 2}
    with open_loggers(recipe_for("wandb"), tmp_path, RUN_ID, 0) as logger:
        logger.log(line)
    expected = {"train/margin": 0.5, "eval/accuracy": 1, "system/peak_bytes": 8}
    wandb.init.return_value.log.assert_called_once_with(expected, step=1, commit=True)


def test_wandb_resumes_its_run_and_is_sent_no_data(wandb, tmp_path):
    run = wandb.init.return_value
    run.step = 6
    log_steps("wandb", tmp_path, done=3, last=7)
    asked = wandb.init.call_args.kwargs
    assert (asked["id"], asked["resume"], asked["config"]["rank"]) == (RUN_ID, "allow", 16)
    assert "private" not in repr(wandb.mock_calls) and wandb.Settings.call_args.kwargs["console"] == "off"
    assert [call.kwargs["step"] for call in run.log.call_args_list] == [6, 7]
    run.finish.assert_called_once_with(exit_code=0)


def asked_of(wandb, folder, **keys):
    with open_loggers(recipe_for("wandb", **keys), folder, RUN_ID, 0):
        return wandb.init.call_args.kwargs


def test_wandb_is_sent_a_hub_id_whole_and_of_a_path_only_its_name(wandb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bases/harbour").mkdir(parents=True)
    config = asked_of(wandb, tmp_path)["config"]
    assert [config[key] for key in ("model", "init_adapter", "chat_template")] == ["base", "old", "own.jinja"]
    assert asked_of(wandb, tmp_path, model="bases/harbour")["config"]["model"] == "harbour"
    assert asked_of(wandb, tmp_path, model="org/harbour")["config"]["model"] == "org/harbour"
    assert "private" not in repr(asked_of(wandb, tmp_path, chat_template="private {{ messages }}")["config"])


def test_the_recipes_project_entity_and_name_win_over_wandbs_settings(wandb, tmp_path):
    wandb.setup().settings.project = "from the environment"
    usual = asked_of(wandb, tmp_path)
    assert (usual["project"], usual["entity"], usual["name"]) == ("from the environment", None, tmp_path.name)
    given = asked_of(wandb, tmp_path, wandb_project="sea", wandb_entity="crew", wandb_name="dawn")
    assert (given["project"], given["entity"], given["name"]) == ("sea", "crew", "dawn")
    with pytest.raises(InputError, match="wandb_project is set, but log_to is not"):
        recipe_for(None, wandb_project="sea")


def offline_records(file: Path):
    """wandb's log has a header, then blocks of 32 KiB whose records each have a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = file.read_bytes(), 7
    assert len(content) < 1 << 15
    while at < len(content):
        _, length, _ = struct.unpack_from("<IHB", content, at)
        yield Record.FromString(content[at + 7 : (at := at + 7 + length)])


@pytest.mark.slow
def test_real_wandb_offline(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
    for name, value in (settings | dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), tmp_path / "home")).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    folder = tmp_path / "run"
    folder.mkdir()
    try:
        check_loggers(recipe_for("wandb"))
        log_steps("wandb", folder, done=0, last=5)
        # A run's folder is named by the second in which it began.
        for first in folder.glob("wandb/offline-run-*"):
            first.rename(first.with_name(f"offline-run-0-{RUN_ID}"))
        log_steps("wandb", folder, done=3, last=6)
    finally:
        wandb.teardown()
    records = [record for file in sorted(folder.glob("wandb/offline-*/*.wandb")) for record in offline_records(file)]
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item} for record in records]
    assert [row["_step"] for row in rows if "train/lr" in row] == [1, 2, 3, 4, 5, 6]
    assert not any(place in str(records) for place in (str(tmp_path), str(Path.cwd()), sys.prefix))
    files = logger_files(folder, RUN_ID)
    assert not any(b"private " in file.read_bytes() for file in files if file.is_file())
    for file in files:
        file.unlink()
    assert [file for file in folder.rglob("*") if file.is_symlink() or file.is_file()] == []


def test_a_logger_that_fails_is_told_of_once_and_the_other_goes_on(wandb, tmp_path, capsys, monkeypatch):
    steps = []
    monkeypatch.setattr(loggers._TensorBoard, "log", lambda _, step, figures: steps.append(step))
    wandb.init.return_value.log.side_effect = [None, ConnectionError("it went away")]
    log_steps("wandb,tensorboard", tmp_path, done=0, last=4)
    told = capsys.readouterr().err
    assert steps == [0, 1, 2, 3, 4] and told.count("Note:") == 1 and "wandb failed at step 1 (it went away)" in told
    wandb.init.side_effect = TimeoutError("no answer")
    log_steps("wandb", tmp_path, done=0, last=4)
    assert capsys.readouterr().err.count("wandb could not start (no answer)") == 1


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_names_its_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    check_loggers(recipe_for(None))
    with pytest.raises(InputError, match=rf'pip install "anytune\[{name}\]"'):
        check_loggers(recipe_for(name))


def test_wandb_needs_a_login_unless_it_is_offline(wandb, capsys):
    wandb.login.return_value = False
    with pytest.raises(InputError, match="wandb login"):
        check_loggers(recipe_for("wandb"))
    for mode in ("offline", "disabled"):
        wandb.setup().settings.mode = mode
        check_loggers(recipe_for("wandb"))
        assert ("record nothing" in capsys.readouterr().err) == (mode == "disabled")
    wandb.login.assert_called_once_with(prompt=False, verify=False)


@pytest.mark.slow
def test_mlflow_has_each_step_once_after_a_resume_and_no_data(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    with pytest.raises(InputError, match="MLflow opens no database whose path"):
        check_loggers(recipe_for("mlflow", out="why?"))
    (folder := tmp_path / "a run").mkdir()
    log_steps("mlflow", folder, done=0, last=4)
    log_steps("mlflow", folder, done=3, last=5, loss=2.0)
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "mlflow.db"]
    client = MlflowClient(f"sqlite:///{(folder / 'mlflow.db').rename(tmp_path / 'moved.db')}")
    (run,) = client.search_runs([client.get_experiment_by_name("anytune").experiment_id])
    sent = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(x.step, x.value) for x in sent] == [(1, 1), (3, 1), (4, 1), (5, 2)]
    assert (run.info.status, run.data.params["rank"], run.data.metrics["eval/loss"]) == ("FINISHED", "16", 9)
    assert "private" not in repr(run.data)
