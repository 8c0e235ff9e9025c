"""Other trainers' files, read as recipes of ours. Nothing that they name is imported or run."""
