import functools
import gc
import inspect
import os

# Tiny models gain nothing from threads, and threads that wait by spinning starve the other workers.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
import typer.main

# Triton and the Hub's client each read their variable once, on import.
if not (torch.cuda.is_available() or torch.xpu.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

from anytune import notices
from anytune.data import store
from anytune.hardware import child, self_tests
from anytune.hardware.device import describe
from anytune.hardware.selection import choose_device
from anytune.images import cache
from anytune.kernels import KernelUnavailableError
from anytune.ops import dispatch, matmul
from anytune.ops.attend import choice
from anytune.ops.delta_rule import delta_rule_for
from tests import tiny

_passed_self_tests = set()
# Typer would build every command's flags anew for each call.
_build_commands_once = functools.cache(typer.main.get_command)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked any_device on this machine's GPU")
    parser.addoption("--pretend", metavar="PROFILE", help="run the tests marked pretend, on a pretended GPU")


def pytest_configure(config):
    if profile := config.getoption("--pretend"):
        from tests import pretend_device

        pretend_device.install(profile, pytest.MonkeyPatch())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        if choose_device().is_cpu:
            raise pytest.UsageError("--gpu found no GPU that works; 'anytune doctor' says why")
        items[:] = [item for item in items if item.get_closest_marker("any_device")]
    items[:] = [
        item for item in items if bool(item.get_closest_marker("pretend")) == bool(config.getoption("--pretend"))
    ]


@pytest.fixture(scope="session")
def device(pytestconfig):
    if pytestconfig.getoption("--pretend"):
        return torch.device("pretend", 0)
    return choose_device("auto" if pytestconfig.getoption("--gpu") else "cpu").torch_device


def forget_choices():
    for cached in (
        dispatch._chosen,
        choice._chosen,
        delta_rule_for,
        matmul._has_c_matmul,
        describe,
        self_tests._identity,
    ):
        cached.cache_clear()


def _attempt_until_it_passes(self_test, *args):
    if (key := (self_test, repr(args))) in _passed_self_tests:
        return self_tests.SelfTestResult("")
    if not (result := self_tests.attempt(self_test, *args)).failure:
        _passed_self_tests.add(key)
    return result


@pytest.fixture(autouse=True)
def _quick_self_tests(request, monkeypatch, tmp_path_factory):
    """A child takes seconds to start and would not see a test's stand-ins, so self-tests run here unless marked."""
    notices.notify_once.cache_clear()
    monkeypatch.setattr(store, "cache_folder", functools.cache(lambda: tmp_path_factory.mktemp("tokens")))
    monkeypatch.setattr(cache, "cache_folder", functools.cache(lambda: tmp_path_factory.mktemp("features")))
    if request.config.getoption("--gpu"):
        yield
        return
    monkeypatch.setattr(self_tests, "cache_folder", functools.cache(lambda: tmp_path_factory.mktemp("cache")))
    if not request.node.get_closest_marker("real_self_tests"):
        # Tests of whole models share their passes, unless they may have put a stand-in in a kernel's place.
        may_patch = {"monkeypatch", "use_kernels", "gpu"} & inspect.signature(request.function).parameters.keys()
        shares = not {"model_folder", "seeing_folder"}.isdisjoint(request.fixturenames) and not may_patch
        monkeypatch.setattr(self_tests, "_attempt_in_child", _attempt_until_it_passes if shares else self_tests.attempt)
    yield
    child.dismiss_child()
    forget_choices()


@pytest.fixture(autouse=True, scope="session")
def _nothing_is_compiled_on_a_cpu(pytestconfig):
    """bitsandbytes would spend seconds in torch.compile on each new shape that it decodes."""
    # On a GPU, flex attention has to be tested as it runs: compiled.
    with torch.compiler.set_stance("default" if pytestconfig.getoption("--gpu") else "force_eager"):
        yield


@pytest.fixture(scope="module")
def online():
    """Lets a module's tests download real models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield


@pytest.fixture
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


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


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    """Like `model_folder`, for a model that takes images."""
    from tests import seeing

    return functools.cache(
        lambda kind="idefics3", dtype=torch.float32: seeing.save(kind, tmp_path_factory.mktemp(kind), dtype)
    )


@pytest.fixture
def image_recipe(seeing_folder, tmp_path, device):
    """The keys of a short run on five rows with none, one and two images."""
    from tests import seeing

    keys = {"model": seeing_folder(), "data": seeing.write_rows(tmp_path / "data"), "out": tmp_path / "run"}
    return keys | {"device": str(device), "precision": "fp32", "batch_size": 2, "rank": 4, "lr": 5e-3, "samples": 0}


@pytest.fixture
def recipe(model_folder, tmp_path, device):
    """The keys of a short run: eleven uneven chats, so the third step is short."""
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(11))
    keys = {"model": model_folder(), "data": data, "out": tmp_path / "run", "device": str(device), "precision": "fp32"}
    return keys | {"batch_size": 4, "rank": 4, "alpha": 8, "lr": 5e-3, "samples": 0}


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `anytune ARGS --KEY VALUE` in this process."""
    from anytune.cli import main

    monkeypatch.setattr(typer.main, "get_command", _build_commands_once)

    def run(*args, **keys):
        flags = [text for key, value in keys.items() for text in ("--" + key.replace("_", "-"), value)]
        monkeypatch.setattr("sys.argv", ["anytune", *map(str, (*args, *flags))])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return tiny.Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def output_of(command):
    """What a command prints, which has to succeed."""

    def run(*args):
        outcome = command(*args)
        assert outcome.code == 0, outcome.err
        return outcome.out

    return run


@pytest.fixture
def use_kernels(monkeypatch, device):
    """Gives the CPU "triton" kernels under the interpreter, or "none"."""

    def absent(device, dtype):
        raise KernelUnavailableError("there are no C kernels")

    def use(name):
        if device.type != "cpu" or (name == "triton" and "TRITON_INTERPRET" not in os.environ):
            pytest.skip("this stands in for the kernels of a machine without a GPU")
        triton = name == "triton" and pytest.importorskip("anytune.kernels.triton", exc_type=ImportError)
        monkeypatch.setattr(dispatch, "kernels_for", (lambda device, dtype: triton) if triton else absent)
        monkeypatch.setattr("anytune.kernels.kernels_for", absent)
        forget_choices()

    return use


def pytest_collection_finish():
    """Each run ends with a full collection, which need not scan the imported packages again."""
    gc.freeze()
