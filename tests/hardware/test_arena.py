import random

import pytest
import torch

from anytune.hardware import arena
from anytune.hardware.arena import Arena, allocating_from, empty
from anytune.ops import losses
from anytune.ops.adapters import Projection
from anytune.ops.projection import Joined

LIKE = torch.empty(0)


def test_live_tensors_never_overlap_and_all_memory_comes_back(monkeypatch):
    monkeypatch.setattr(arena, "_SLAB_BYTES", 1 << 20)
    draw, live = random.Random(0), {}
    with allocating_from(pool := Arena()):
        for number in range(2000):
            # A view must keep its memory after the tensor itself has gone.
            live[number] = empty(LIKE, (draw.randint(1, 300), 1001)).fill_(number)[:, 1:]
            while (live and draw.random() < 0.5) or len(live) > 9:
                key = draw.choice(list(live))
                assert (live.pop(key) == key).all()
        live.clear()
        pool.take([1], 1)
    assert len(pool._slabs) < 30 and len(pool._free) == 2 * len(pool._slabs)


def test_the_next_pass_gets_the_same_memory_and_a_tensor_outlives_its_arena():
    with allocating_from(Arena()):
        address = empty(LIKE, (100, 100)).data_ptr()
        kept = empty(LIKE, (90, 90), torch.bfloat16).fill_(3)
    assert kept.data_ptr() == address and kept.sum(dtype=torch.float32) == 3 * 8100
    assert empty(LIKE, (100, 100)).untyped_storage().resizable()


def test_what_layers_keep_leaves_no_gaps_between_their_temporaries():
    """The sizes are those of a recomputed layer, which keeps attention's output and its own."""
    pool, kept, unit = Arena(), [], 1 << 10
    for _ in range(30):
        qkv = pool.take([15 * unit], 1)
        kept.append(pool.take([9 * unit], 1))
        stream = pool.take([9 * unit], 1)
        del qkv
        kept.append(pool.take([9 * unit], 1))
        del stream
    starts = [array.ctypes.data for array in kept]
    assert max(starts) - min(starts) < 63 * 9 * unit


@pytest.mark.parametrize("function", [losses.head_loss, losses.head_logprobs])
def test_every_chunk_of_logits_takes_the_place_of_the_last(monkeypatch, function):
    places, loss = [], losses.cross_entropy_
    monkeypatch.setattr(losses, "cross_entropy_", lambda x, *more: places.append(x.data_ptr()) or loss(x, *more))
    # The chunks have 257, 258 and 258 rows.
    hidden, head = torch.randn(773, 32).requires_grad_(), Joined([Projection(torch.randn(300, 32))], torch.float32)
    with allocating_from(Arena()):
        function(hidden, head, torch.zeros(773, dtype=torch.long), losses.LogitTransform()).sum().backward()
    assert len(places) >= 3 and len(set(places[-3:])) == 1


def test_with_few_addresses_left_it_takes_a_smaller_slab(monkeypatch):
    def limited(file, size, mmap=arena.mmap.mmap, **options):
        if size > 1 << 20:
            raise OSError("Cannot allocate memory")
        return mmap(file, size, **options)

    monkeypatch.setattr(arena.mmap, "mmap", limited)
    assert len(Arena().take([1 << 20], 1)) == 1 << 20
    with pytest.raises(MemoryError, match="2,097,152 bytes"):
        Arena().take([2 << 20], 1)
