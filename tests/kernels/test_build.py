import shutil

import pytest
import torch

from anytune.kernels.cpu import build


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_truncated_library_is_compiled_again_before_anything_maps_it(tmp_path, monkeypatch, kept):
    if not shutil.which("gcc"):
        pytest.skip("there is no C compiler")
    (tmp_path / "answer.c").write_text("char table[1 << 16] = {42}; int answer(void) { return table[0]; }")
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setattr(build, "cache_folder", lambda: tmp_path)
    # The real loader would end this process.
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: build.Path(path).stat())
    load = build._load.__wrapped__
    whole = load(torch.float32)
    assert load(torch.float32).st_ino == whole.st_ino
    (library,) = tmp_path.glob("kernels/*.so")
    library.write_bytes(library.read_bytes()[:kept])
    assert load(torch.float32).st_size == whole.st_size
