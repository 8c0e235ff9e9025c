"""The typed recipe, and reading it from YAML, flags and keywords. It needs no torch."""
