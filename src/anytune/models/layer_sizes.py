"""Reads a size that a config may give each layer apart, and then refuses to give for the whole model."""

from typing import Any


def largest(config: Any, name: str, default: int) -> int:
    """Of any layer. `default` stands in where the config has none."""
    varies = name in (getattr(config, "per_layer_attributes", None) or ())
    return max(getattr(x, name, None) or default for x in (config.per_layer_config if varies else [config]))
