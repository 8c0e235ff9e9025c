"""`anytune serve`: OpenAI's API over the engine, and a page that compares models."""
