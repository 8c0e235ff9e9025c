"""The run folder: its record, lock, checkpoints, adapter files and report, and how a saved run is opened again."""
