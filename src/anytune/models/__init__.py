"""Loading transformers models and putting them on the fast path."""
