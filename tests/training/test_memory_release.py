import gc

import anytune
from anytune.hardware.arena import Arena
from anytune.models.network import Network


def test_a_finished_run_leaves_neither_its_model_nor_its_arena(recipe):
    def alive():
        return [x for x in gc.get_objects() if type(x) in (Network, Arena)]

    before = alive()
    # Left to itself, the collector may or may not have come by.
    gc.disable()
    try:
        anytune.train(**recipe, max_steps=1)
        assert {*map(id, alive())} <= {*map(id, before)}
    finally:
        gc.enable()
