"""Turns files into rows, labelled tokens and batches. The package is handed a tokenizer, and imports no model."""
