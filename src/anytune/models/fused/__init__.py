"""Runs the decoder layers of a described family on flat batches, through fused attention and MLP blocks."""
