"""Models and adapters for a loop that is not ours. It needs only torch and transformers."""
