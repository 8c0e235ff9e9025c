"""Alpaca's wording of an instruction and its input."""

from anytune.data.chat.named import ALPACA_INPUT, ALPACA_PREAMBLES


def task_of(instruction: str, given: str) -> str:
    """The user's turn for a chat template that writes the rest of the wording itself."""
    return instruction + (ALPACA_INPUT + given) * bool(given.strip())


def with_preamble(instruction: str, given: str = "") -> str:
    task = task_of(instruction, given)
    return f"{ALPACA_PREAMBLES[task != instruction]}\n\n### Instruction:\n{task}\n\n### Response:\n"
