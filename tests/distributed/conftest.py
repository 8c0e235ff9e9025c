import pytest

from tests import tiny


@pytest.fixture
def keys(recipe, tmp_path):
    """Nine uneven chats, so that the last step of an epoch has one row."""
    data = tiny.write_jsonl(tmp_path / "nine.jsonl", tiny.chats(9))
    held_out = tiny.write_jsonl(tmp_path / "held-out.jsonl", tiny.chats(5, seed=1))
    return recipe | {"data": data, "eval_data": held_out, "device": "cpu", "epochs": 2, "lr": 1e-3}
