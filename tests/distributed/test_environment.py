import pytest

from anytune.distributed.environment import Launch, find_launch, first_host
from anytune.errors import InputError

TORCHRUN = {"WORLD_SIZE": "16", "RANK": "9", "LOCAL_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
TORCHRUN |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
BATCH_SCRIPT = {"SLURM_JOB_ID": "81234", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_STEP_ID": "0"}
SRUN |= {"SLURM_PROCID": "9", "SLURM_LOCALID": "1"}


def test_torchrun_wins_over_the_slurm_step_that_started_it():
    assert find_launch(SRUN | TORCHRUN) == Launch("torchrun", 9, 16, 1, "a", 29500, has_store=True)
    assert find_launch(SRUN | TORCHRUN | {"WORLD_SIZE": "1", "RANK": "0"}) is None


def test_the_tasks_of_a_step_meet_on_its_first_machine_at_a_port_of_their_own():
    launch = find_launch(SRUN)
    assert launch == Launch("Slurm", 9, 16, 1, "gpu07", launch.port) and 1024 < launch.port < 32768
    assert find_launch(SRUN | {"SLURM_PROCID": "3"}).port == launch.port
    assert launch.port not in (find_launch(SRUN | {name: "5"}).port for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    assert find_launch(SRUN | {"MASTER_ADDR": "b", "MASTER_PORT": "7"}) == Launch("Slurm", 9, 16, 1, "b", 7)


@pytest.mark.parametrize(
    "variables", [{}, BATCH_SCRIPT, SRUN | {"SLURM_PTY_PORT": "4"}, {"WORLD_SIZE": "8"}, {"RANK": "3"}]
)
def test_a_batch_script_or_a_shell_in_an_allocation_is_alone(variables):
    assert find_launch(variables) is None


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("a,b", "a"), ("n[01,05-07],m3", "n01"), ("m3,n[1-2]", "m3"), ("r[2-3]n[08-09].x", "r2n08.x")],
)
def test_the_first_host_of_a_list(nodes, host):
    assert first_host(nodes) == host


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"RANK": "x"}, "RANK is 'x'"),
        ({"RANK": "16"}, "rank 16, of only 16"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ({"MASTER_PORT": ""}, "MASTER_PORT is not set"),
    ],
)
def test_variables_that_make_no_sense_are_named(change, message):
    with pytest.raises(InputError, match=message):
        find_launch(TORCHRUN | change)
