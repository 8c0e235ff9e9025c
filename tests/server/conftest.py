import threading
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest

import anytune
from anytune.hardware import self_tests
from anytune.inference.engine import scheduler
from anytune.server.address import listen, url_of
from anytune.server.app import serve
from anytune.server.models import load_all, with_bases
from tests import seeing, tiny


@pytest.fixture(scope="session")
def models(model_folder, tmp_path_factory):
    """A base, a run with a system prompt, and a run with a template that has tools and tokens of its own."""
    folder, base = tmp_path_factory.mktemp("served"), model_folder(max_position_embeddings=4096)
    keys = {"model": base, "data": tiny.chats(4), "device": "cpu", "precision": "fp32", "lr": 0.03, "samples": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_tests, "_attempt_in_child", self_tests.attempt)
        patch.setenv("XDG_CACHE_HOME", str(folder))
        runs = [
            anytune.train(**keys, system="Be brief.", out=folder / "brief"),
            anytune.train(**keys, chat_template="chatml", out=folder / "tools"),
        ]
        return load_all(with_bases([str(run.path) for run in runs], {"device": "cpu", "precision": "fp32"}))


@pytest.fixture(scope="session")
def seeing_models(seeing_folder, tmp_path_factory):
    """A base that takes images, an adapter on its tower too, and an adapter on its decoder alone."""
    folder, base = tmp_path_factory.mktemp("adapters"), seeing_folder()
    names = [str(seeing.save_adapter(base, folder / name, name == "tower")) for name in ("tower", "decoder")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_tests, "_attempt_in_child", self_tests.attempt)
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return load_all(with_bases(names, {"device": "cpu", "precision": "fp32"}))


@pytest.fixture
def serving(request):
    @contextmanager
    def start(api_key=None, models=None):
        models, stopped = models or request.getfixturevalue("models"), threading.Event()
        with listen("127.0.0.1", 0, api_key) as listener:
            thread = threading.Thread(target=serve, args=(models, listener, api_key, lambda: not stopped.is_set()))
            thread.start()
            url = url_of(listener)
            try:
                with openai.OpenAI(
                    base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, timeout=60
                ) as client:
                    yield SimpleNamespace(url=url, client=client)
            finally:
                stopped.set()
                thread.join()
                for served in models:
                    for row in [*served.engine.running, *served.engine.waiting]:
                        served.engine.cancel(row)

    return start


@pytest.fixture
def server(serving):
    with serving() as running:
        yield running


@pytest.fixture
def script(monkeypatch):
    """Has every row write the given text and then stop, as a model that had learned it would."""

    def use(served, text):
        ids, pick = served.trained.encoder.text_ids(text) + served.trained.encoder.stop_ids()[:1], scheduler.pick
        monkeypatch.setattr(
            scheduler, "pick", lambda logits, rows: pick(logits, rows)._replace(tokens=[ids[len(x.ids)] for x in rows])
        )

    return use
