"""The library on a torch that was built without torch.distributed."""

import subprocess
import sys

import pytest

# Such a torch has `is_available` and an empty `ProcessGroup`, and nothing that needs the C++ side.
PROGRAM = """
import sys, torch
dist = torch.distributed
for name in [name for name, value in vars(dist).items() if callable(value) or name in ("group", "distributed_c10d")]:
    delattr(dist, name)
dist.is_available, dist.ProcessGroup = lambda: False, type("ProcessGroup", (), {})
sys.modules.update({f"torch.distributed.{name}": None for name in ("tensor", "fsdp", "distributed_c10d")})

import anytune
from anytune.hardware import self_tests
self_tests._attempt_in_child = self_tests.attempt
base, out = sys.argv[1:]
model = anytune.speed_up(anytune.add_lora(anytune.load(base, device="cpu", precision="fp32")[0]).train())
ids = torch.tensor([[5, 6, 7]])
model(ids, labels=ids).loss.backward()
anytune.save_adapter(model, out + "/function")
model.save_pretrained(out + "/method", state_dict=model.state_dict())
anytune.load_adapter(model, out + "/function")
"""


@pytest.mark.slow
def test_a_model_loads_trains_and_saves(model_folder, tmp_path):
    ended = subprocess.run([sys.executable, "-c", PROGRAM, model_folder(), tmp_path], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    first, second = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("function", "method"))
    assert first == second
