"""The plan, the loop, evaluation and generation."""
