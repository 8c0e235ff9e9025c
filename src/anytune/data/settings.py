"""The keys of a recipe that decide a row's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

# Without max_length, plain text goes on in a further row after so many tokens.
USUAL_LENGTH = 2048
# Stands for the context of a model that has no limit. The store counts tokens in 32 bits.
_UNLIMITED = 2**31


@dataclass(frozen=True)
class Settings:
    max_length: int | None
    system: str | None = None
    train_on: str = "assistant"
    columns: Mapping[str, str] | None = None
    # Off where the columns were named for other data, such as those of a run.
    needs_columns: bool = True
    max_rows: int | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    classify: bool = False
    long_rows: str = "cut"
    long_text: str = "split"
    blank_answers: str = "drop"
    alpaca_preamble: bool = False
    # The model's, if it has a limit.
    context: int | None = None

    @property
    def cut_at(self) -> int:
        """The most tokens that a row keeps."""
        return self.max_length or self.context or _UNLIMITED

    @property
    def text_length(self) -> int:
        """The tokens in each row of a text that goes on in further rows."""
        return self.max_length or min(USUAL_LENGTH, self.cut_at)
