"""One file per op: its plain PyTorch form, which is the reference and the fallback, and its gradient."""
