"""What a run minimises. An objective is a source of steps and a loss."""
