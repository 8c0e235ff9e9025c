import gc

import pytest

from anytune.hardware import host
from anytune.hardware.host import collector_paused


def test_the_collector_runs_again_after_an_error_and_nothing_stays_frozen():
    frozen = gc.get_freeze_count()
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() and gc.get_freeze_count() == frozen


def test_a_callers_freeze_stays(monkeypatch):
    monkeypatch.setattr(host, "_caller_has_frozen", False)
    gc.freeze()
    for _ in range(2):
        with collector_paused():
            pass
        assert gc.get_freeze_count()
