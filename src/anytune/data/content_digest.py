"""Knows a row again by what it says, under any chat template, system prompt, wording or cut."""

from array import array

import xxhash

from anytune.data.chat.named import ALPACA_INPUT, ALPACA_PREAMBLES
from anytune.data.conversations import Content, PlainText, Tokenised

# What stands around an Alpaca row's texts depends on the recipe and the template.
_WORDING = (*ALPACA_PREAMBLES, "### Instruction:", ALPACA_INPUT.strip(), "### Response:", "\n")


def content_digest(item: Content) -> int:
    if isinstance(item, Tokenised):
        return xxhash.xxh3_64_intdigest(array("q", item.input_ids).tobytes())
    if isinstance(item, PlainText):
        return xxhash.xxh3_64_intdigest(item.text.encode("utf-8", "surrogatepass"))
    digest = xxhash.xxh3_64()
    for turn in (turn for turn in item.turns if turn.role != "system"):
        text = turn.content
        for wording in _WORDING if turn.role == "user" else ():
            text = text.replace(wording, "")
        calls = [(call.name, call.arguments) for call in turn.calls]
        digest.update(f"\0{turn.role}\0{text}\0{calls}".encode("utf-8", "surrogatepass"))
    return digest.intdigest()
