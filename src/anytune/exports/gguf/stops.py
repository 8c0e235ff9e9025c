"""Where llama.cpp ends an answer."""

from dataclasses import dataclass

from anytune.data.encoder import Encoder
from anytune.exports.subject import Subject
from anytune.models.loading.companion_files import as_ids

# A file can name three tokens that end generation.
KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))


@dataclass(frozen=True)
class Stops:
    # The tokenizer's end token comes first, since templates are given that one as `eos_token`.
    tokens: dict[int, str]
    # Endings that the tokenizer has to spell out.
    texts: tuple[str, ...]

    @property
    def metadata(self) -> dict[str, int]:
        return dict(zip(KEYS, self.tokens, strict=False))

    def remarks(self) -> list[str]:
        remarks = []
        if self.texts:
            remarks.append(
                f"answers end with the text {' or '.join(map(repr, self.texts))}, which is no token, so a GGUF cannot "
                "stop there by itself. The Modelfile and the commands pass it as a stop."
            )
        if surplus := list(self.tokens.values())[len(KEYS) :]:
            remarks.append(
                f"a GGUF names three stop tokens at most, so llama.cpp may not stop at {', '.join(surplus)}."
            )
        return remarks


def stops_of(encoder: Encoder, subject: Subject) -> Stops:
    """Those at which `anytune chat` stops."""
    tokenizer, size = encoder.tokenizer, min(subject.vocabulary, len(encoder.tokenizer))
    ids = [tokenizer.eos_token_id, *encoder.stop_ids(), *as_ids(subject.generation_config.eos_token_id)]
    tokens = {x: tokenizer.convert_ids_to_tokens(x) for x in ids if x is not None and 0 <= x < size}
    return Stops(tokens, tuple(stop for stop in encoder.stops() if stop not in tokens.values()))
