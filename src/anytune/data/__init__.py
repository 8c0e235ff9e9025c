"""From files to rows, labelled tokens and batches. It is handed a tokenizer and imports no model."""
