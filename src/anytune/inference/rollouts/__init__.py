"""Completions that a run trains on: sampling them on all ranks, calling tools, and rewarding them."""
