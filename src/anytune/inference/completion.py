"""What `anytune.generate` returns. `import anytune` loads this module, so it imports little."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Completion:
    """What a model wrote after one prompt."""

    # Without the token or the string that stopped it.
    text: str
    # The generated tokens, with the one that stopped it.
    ids: list[int]
    # The model's log-probability of each of `ids`, before any temperature, top-k, top-p or schema.
    logprobs: list[float]
    # False if a limit on tokens or time cut it short.
    finished: bool
    prompt_ids: list[int]
