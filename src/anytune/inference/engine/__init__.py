"""The one engine that generates, for `chat`, `eval`, `predict`, `serve`, the report's samples and the library."""
