"""The cache of features stays within its bound, and never gives back anything but what was put."""

import os

import torch

from anytune.images import cache
from anytune.images.cache import FeatureCache

FEATURES = [torch.full((25, 10), float(index)) for index in range(9)]
# Three files fit, and four do not.
BOUND = 4000


def files():
    return list((cache.cache_folder() / "features").iterdir())


def held(store, prefix=""):
    return [
        index
        for index, x in enumerate(FEATURES)
        if (found := store.get(f"{prefix}{index}")) is not None and torch.equal(found, x)
    ]


def fill(store, prefix="", count=9):
    for index in range(count):
        store.put(f"{prefix}{index}", FEATURES[index])
        assert sum(file.stat().st_size for file in files()) <= BOUND


def test_a_full_cache_keeps_what_the_run_has_and_says_so(capsys):
    fill(store := FeatureCache(BOUND))
    assert held(store) == [0, 1, 2]
    assert capsys.readouterr().err.count("takes no more") == 1
    assert os.name == "nt" or {file.stat().st_mode & 0o777 for file in files()} == {0o600}


def test_a_later_run_replaces_only_what_it_has_not_used():
    fill(FeatureCache(BOUND))
    for file in files():
        os.utime(file, (1e9, 1e9))
    later = FeatureCache(BOUND)
    later.get("1")
    fill(later, "new")
    assert (held(later), held(later, "new")) == ([1], [0, 1])


def test_a_damaged_file_and_an_overflow_are_misses():
    fill(store := FeatureCache(BOUND), count=3)
    first, second, _ = sorted(files())
    first.write_bytes(first.read_bytes()[:500])
    second.write_bytes(second.read_bytes().replace(b"\x80\x3f", b"\x81\x3f", 1))
    assert held(store) == [2] and store.get("0") is store.get("1") is None
    (roomy := FeatureCache(10 * BOUND)).put("overflowed", torch.full((2, 2), torch.inf))
    assert roomy.get("overflowed") is None


def test_a_folder_that_cannot_be_written_is_only_noted(capsys):
    (cache.cache_folder() / "features").write_bytes(b"")
    (store := FeatureCache(BOUND)).put("0", FEATURES[0])
    assert held(store) == [] and "cannot be written" in capsys.readouterr().err
