"""Hands out the slots of the KV cache, and finds the slots that already hold the start of a prompt.

Prompt tokens form a prefix tree with a node for each slot. A node that no row uses stays for a while, so that a system
prompt is also shared by requests that do not overlap in time.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

# Unused nodes beyond this many give up their slots first, so that the memory that has been written stops growing.
MOST_IDLE = 4096


@dataclass(slots=True)
class _Node:
    # Its parent's slot, and its token.
    edge: tuple[int, int]
    users: int = 1
    # Whether the keys and values are in the cache, or will be before anything in the current step reads them.
    is_filled: bool = False


class Slots:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._untouched = capacity, 0
        self._free: list[int] = []
        self._nodes: dict[int, _Node] = {}
        self._by_edge: dict[tuple[int, int], int] = {}
        # Oldest first. A node always comes before its parent, so only leaves are evicted.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self._capacity - self._untouched + len(self._free) + len(self._idle)

    def take(self) -> int:
        """A slot that only its taker uses. One has to be available."""
        if self._free:
            return self._free.pop()
        if self._untouched < self._capacity and len(self._idle) <= MOST_IDLE:
            self._untouched += 1
            return self._untouched - 1
        slot, _ = self._idle.popitem(last=False)
        del self._by_edge[self._nodes.pop(slot).edge]
        return slot

    def share(self, tree: int, tokens: Sequence[int], spare: int) -> list[int] | None:
        """The slots of these tokens in one of the trees; None unless `spare` more slots would be left."""
        slots, parent = [], -1 - tree
        for token in tokens:
            if (slot := self._by_edge.get((parent, token))) is None:
                break
            slots.append(parent := slot)
        if len(tokens) - len(slots) + sum(slot in self._idle for slot in slots) + spare > self.available:
            return None
        for slot in slots:
            self._nodes[slot].users += 1
            self._idle.pop(slot, None)
        for token in tokens[len(slots) :]:
            slots.append(slot := self.take())
            self._nodes[slot], self._by_edge[parent, token], parent = _Node((parent, token)), slot, slot
        return slots

    def is_filled(self, slot: int) -> bool:
        return slot in self._nodes and self._nodes[slot].is_filled

    def fill(self, slots: Sequence[int]) -> None:
        for node in filter(None, map(self._nodes.get, slots)):
            node.is_filled = True

    def release(self, slots: Sequence[int]) -> None:
        """Give back a row's slots, in the order of its tokens."""
        for slot in reversed(slots):
            if (node := self._nodes.get(slot)) is None:
                self._free.append(slot)
                continue
            node.users -= 1
            if not node.users and node.is_filled:
                self._idle[slot] = None
            elif not node.users:
                del self._nodes[slot], self._by_edge[node.edge]
                self._free.append(slot)
