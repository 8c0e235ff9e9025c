"""The memory model, the search for a plan, and how a plan is shown."""
