"""What llama.cpp must add to a prompt, or take from it, to get the tokens of training."""

import re
from dataclasses import dataclass
from typing import Any

from anytune.data.chat.named import literal
from anytune.data.chat.template import any_of
from anytune.exports.gguf.prompts import Prompts
from anytune.models.gguf_tokenizers import gguf_tokenizer

# With this in a model's name, llama.cpp drops white space after every added token but the first three of these. It
# fails to load a model that lacks one of the four.
_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE)
_PHI3_TOKENS = ("<unk>", "<s>", "<|endoftext|>", "</s>")


@dataclass(frozen=True)
class Reading:
    adds_bos: bool
    # Whether llama.cpp puts a space before the text, and after each added token.
    adds_spaces: bool
    # What a template must write first, where only the text's start gets a space.
    lead: str
    strips_as_phi3: bool
    # Why the tokens of a chat still differ; "" if they do not.
    flaw: str

    def model_name(self, name: str) -> str:
        if not self.strips_as_phi3:
            return _PHI3.sub(r"\1 \2", name)
        return name if _PHI3.search(name) else f"{name} (Phi-3)"

    def typed(self, prompt: str, tokenizer: Any) -> str:
        """What llama.cpp's tokenizer must be given for it."""
        return self.lead + (prompt.removeprefix(tokenizer.bos_token) if self.adds_bos else prompt)


def reading_of(prompts: Prompts) -> Reading:
    tokenizer, (text, ids) = prompts.tokenizer, prompts.probe
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    stripping = any(x.rstrip for x in added.values() if x.content not in _PHI3_TOKENS)
    strips_as_phi3 = stripping and added.keys() >= set(_PHI3_TOKENS)
    scheme, flaw = gguf_tokenizer(tokenizer).space_prefix, ""

    # Texts and added tokens in turn.
    pieces = re.split(f"({any_of(added).pattern})", text)
    for index in range(1, len(pieces), 2):
        token, before, after = added[pieces[index]], pieces[index - 1], pieces[index + 1]
        strips = strips_as_phi3 and token.content not in _PHI3_TOKENS[:3]
        if (token.lstrip and before[-1:].isspace()) or (token.rstrip != strips and after[:1].isspace()):
            flaw = f"it cannot treat the white space beside {token.content} as the tokenizer does"
        pieces[index + 1] = after.lstrip() if token.rstrip else after

    spaced = {index: _gets_space(scheme, piece, index == 0) for index, piece in enumerate(pieces[::2]) if piece}
    adds_spaces = any(gets for index, gets in spaced.items() if index or not prompts.has_template)
    if adds_spaces and not all(spaced.values()):
        flaw = "it puts a space after every added token, and the tokenizer only where there is none"
    lead = " " if spaced.get(0) and not adds_spaces else ""
    adds_bos = prompts.encoder.adds_bos and ids[:1] == [tokenizer.bos_token_id]
    return Reading(adds_bos, adds_spaces, lead, strips_as_phi3, flaw)


def _gets_space(scheme: str, piece: str, is_start: bool) -> bool:
    if scheme in ("never", "regardless"):
        return scheme == "regardless"
    return not piece.startswith(" ") and (is_start or scheme == "always")


def remarks_on(reading: Reading, prompts: Prompts) -> list[str]:
    """Where llama.cpp's tokens can differ from the tokenizer's."""
    kind, remarks = gguf_tokenizer(prompts.tokenizer), []
    if reading.flaw:
        remarks.append(f"llama.cpp will not give a chat quite the tokens of training: {reading.flaw}.")
    if prompts.encoder.adds_bos and not reading.adds_bos:
        remarks.append("chats were trained without a BOS token, so llama.cpp adds none. Write it before plain text.")
    if kind.space_prefix != "never" and not reading.adds_spaces:
        remarks.append("for chats to get the tokens of training, llama.cpp adds no space. Write one before plain text.")
    if kind.splitter in ("tekken", "gpt-4o"):
        remarks.append("llama.cpp cuts words at combining marks, such as Hindi's vowels, and this tokenizer does not.")
    if kind.composes_accents:
        remarks.append("the tokenizer composes accents with their letters and llama.cpp does not, so send it NFC text.")
    for name, value in prompts.fixed_variables.items():
        remarks.append(f"the GGUF's template fixes {name} at {literal(value)}, since llama.cpp would pass its own.")
    return remarks
