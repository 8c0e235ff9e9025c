"""Benchmarks. Run them from the checkout: `python -m benchmarks.race --help`."""
