import os

import psutil
import pytest
import torch
import torch.distributed as dist

import anytune
from tests import tiny
from tests.distributed.launching import assert_same_run
from tests.resuming import record_of


@pytest.mark.slow
def test_a_call_with_rows_starts_its_own_worker_and_leaves_nothing_behind(keys, tmp_path, capsys):
    keys |= {"data": tiny.chats(9), "quantize": "nf4", "samples": 1}
    before = dict(os.environ), torch.get_num_threads(), psutil.Process().children()
    run = anytune.train(**keys, processes=2, shard="fsdp")
    assert (dict(os.environ), torch.get_num_threads(), psutil.Process().children()) == before
    assert not dist.is_initialized() and "the report has no sample answers" in capsys.readouterr().err

    assert_same_run(run.path, anytune.train(**keys | {"out": tmp_path / "alone"}).path)
    first, second = (process["frozen_bytes"] for process in record_of(run.path)["summary"]["processes"])
    whole = sum(x.nbytes for x in anytune.load(keys["model"], quantize="nf4", precision="fp32")[0].parameters())
    assert 0.49 * whole < second <= first < 0.52 * whole
