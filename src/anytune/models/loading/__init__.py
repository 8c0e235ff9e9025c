"""Finds a model on the Hub or on disk, reads its checkpoint, and loads it in the dtypes that the plan chose."""
