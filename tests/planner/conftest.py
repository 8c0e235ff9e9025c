import pytest

from benchmarks.shapes import SHAPES


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Folders that hold a config and nothing else."""
    folders = {}
    for name, shape in SHAPES.items():
        config = shape.config(131_072, dtype="bfloat16")
        config.save_pretrained(folders.setdefault(name, tmp_path_factory.mktemp("config")))
    return folders
