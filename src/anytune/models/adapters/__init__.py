"""What trains on a model: LoRA matrices, rows of single tokens and fully trained weights."""
