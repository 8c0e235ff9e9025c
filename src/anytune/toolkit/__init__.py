"""The library for users' own training loops: models and adapters. It needs only torch and transformers."""
