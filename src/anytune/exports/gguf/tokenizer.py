"""A tokenizer and its chat template as GGUF metadata, with which llama.cpp gives a prompt the tokens of training."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from gguf import TokenType

from anytune.data.chat.control import control_tokens
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.marks import STEM, unmarked
from anytune.data.chat.named import by_name, literal
from anytune.data.chat.template import any_of
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.encoder import Encoder
from anytune.errors import InputError
from anytune.exports.companions import as_trained, exported_templates
from anytune.exports.gguf.images import ImageHandling
from anytune.exports.subject import ExportSubject
from anytune.model_types import Tokenizer
from anytune.models.gguf_tokenizers import SPACE_MARK, gguf_tokenizer
from anytune.models.loading.companion_files import as_ids
from anytune.notices import count, notify

# Digits, contractions, scripts and white space, on which tokenizers differ.
AWKWARD_TEXT = (
    "I'll pay 1234567.89 for 2 caf\u00e9s,  don't\tyou?\n\n"
    "    x = [1, 22]  # \u4e16\u754c \u043c\u0438\u0440 \U0001f6a2!"
)

# If a model's name matches this, llama.cpp drops white space after every added token but the first three of
# _PHI3_TOKENS, and fails to load a model that lacks one of the four.
_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE)
_PHI3_TOKENS = ("<unk>", "<s>", "<|endoftext|>", "</s>")

# A file can name three tokens that end generation.
_STOP_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))

TOKENS, PRE_TOKENIZER, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.ggml.pre", "tokenizer.chat_template"
ADDS_BOS, ADDS_SPACES = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_space_prefix"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp leaves control tokens out of a reply, and these must stay in it.
_VISIBLE_TOKENS = re.compile(r'think|tool_call|channel|\|"\|', re.IGNORECASE)


def chat_of(system: str | None, *texts: str) -> Conversation:
    """A conversation whose `texts` are the user's and the assistant's in turn."""
    turns = [Turn("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return Conversation(tuple(turns if system is None else [Turn("system", system), *turns]))


PROBE = chat_of(None, AWKWARD_TEXT, "Yes, at 10:45.", "Why?")


class Prompts:
    """The prompts that training wrote, and Jinja templates with which llama.cpp writes the same."""

    def __init__(self, encoder: Encoder, system: str | None = None, images: ImageHandling | None = None) -> None:
        """The exported templates give `system` to chats that have no system prompt, and with `images` take those."""
        self.encoder, self.tokenizer, self.system, self.images = encoder, encoder.tokenizer, system, images
        self.has_template, self.sources = encoder.has_own_template, by_name(encoder.own_template)
        self._labellers: dict[str, Labeller] = {}

    def _labeller(self, for_tools: bool = False) -> Labeller:
        name = "tool_use" if for_tools and "tool_use" in self.sources else "default"
        if name not in self._labellers:
            tokens = list(control_tokens(self.tokenizer, self.sources.values()))
            self._labellers[name] = Labeller(self.tokenizer, self.sources[name], "the chat template", tokens)
        return self._labellers[name]

    def _image_labeller(self, images: ImageHandling) -> Labeller:
        tokens = list(control_tokens(self.tokenizer, [images.template]))
        return Labeller(self.tokenizer, images.template, "the chat template", tokens, image_tokens=(images.token,) * 2)

    def text(self, chat: Conversation) -> str | None:
        """The prompt that training would write for the chat. None if there is no template, or it refuses the chat.

        Images stand in it as llama.cpp's markers.
        """
        try:
            if chat.images and self.images:
                return self.images.with_markers(self._image_labeller(self.images).prompt(chat, set()).text)
            return self._labeller(bool(chat.tools)).prompt(chat, set()).text if self.has_template else None
        except RowError:
            return None

    @cached_property
    def probe(self) -> tuple[str, list[int]]:
        """A prompt on which tokenizers differ, and its token ids in training."""
        for chat in (PROBE, chat_of(None, AWKWARD_TEXT)):
            if (text := self.text(chat)) is not None:
                return text, self.encoder.prompt_ids(chat, set())
        return AWKWARD_TEXT, self.tokenizer(AWKWARD_TEXT)["input_ids"]

    @cached_property
    def fixed_variables(self) -> dict[str, Any]:
        """The template's defaults that must be set outright, since llama.cpp would pass values of its own."""
        source, fixed = self.sources.get("default", ""), dict[str, Any]()
        usual = self._rendered() if "enable_thinking" in source or "date_string" in source else ""
        if usual and usual == self._rendered(enable_thinking=False) != self._rendered(enable_thinking=True):
            fixed["enable_thinking"] = False
        before, mark, after = self._rendered(date_string=STEM).partition(STEM) if usual else ("", "", "")
        date = usual.removeprefix(before).removesuffix(after)
        if mark and before + date + after == usual and date != datetime.now().strftime("%d %b %Y"):
            fixed["date_string"] = date
        return fixed

    def _rendered(self, **variables: Any) -> str:
        template = self._labeller().template
        try:
            return template.render(template.form.messages(PROBE.turns[:1], unmarked), as_prompt=True, **variables)
        except RowError:
            return ""

    def templates(self, prefix: str = "") -> dict[str, str]:
        """The templates for the file, by name. Each starts its text with `prefix`."""
        exported = exported_templates(self.encoder, self.system)
        templates = {name: self._preface(self.sources[name], prefix) + source for name, source in exported.items()}
        if images := self.images:
            source = self._preface(images.template, prefix) + as_trained(self.tokenizer, images.template, self.system)
            templates["default"] = images.template_for(templates["default"], source)
        return templates

    def _preface(self, source: str, prefix: str) -> str:
        variables = self._unset_tokens(source) | self.fixed_variables
        before = [f"{{% set {name} = {literal(value)} %}}" for name, value in variables.items()]
        if re.search(r"\btools is (not )?none", source) and not re.search(r"\btools is (not )?defined", source):
            # Without tools, transformers passes None and llama.cpp leaves the variable undefined.
            before.append("{% set tools = tools if tools is defined else none %}")
        # An expression keeps a line break at the template's start from being trimmed.
        return "".join(before) + f"{{{{ {literal(prefix)} }}}}" if before or prefix else ""

    def _unset_tokens(self, source: str) -> dict[str, str]:
        """The special tokens that a template must define: llama.cpp passes only `bos_token` and `eos_token`.

        llama.cpp also makes up a value for either of those that is missing.
        """
        tokens = {"bos_token": "", "eos_token": "", **self.tokenizer.special_tokens_map}
        used = {name: token for name, token in tokens.items() if re.search(rf"\b{name}\b", source)}
        return {name: token for name, token in used.items() if not (token and name in ("bos_token", "eos_token"))}


@dataclass(frozen=True)
class Tokenization:
    """The settings with which llama.cpp's tokenizer gives a prompt the tokens of training."""

    adds_bos: bool
    # Whether llama.cpp puts a space before the text, and after each added token.
    adds_spaces: bool
    # The space that a template must write first, if only the start of a text gets one.
    prefix: str
    strips_as_phi3: bool
    # Why the tokens of a chat still differ; "" if they do not.
    mismatch: str

    def model_name(self, name: str) -> str:
        """The name for the file's metadata, which turns llama.cpp's rule for Phi-3 on or off."""
        if not self.strips_as_phi3:
            return _PHI3.sub(r"\1 \2", name)
        return name if _PHI3.search(name) else f"{name} (Phi-3)"

    def llama_cpp_input(self, prompt: str, tokenizer: Tokenizer) -> str:
        """The text from which llama.cpp's tokenizer gets the tokens that training had for `prompt`."""
        return self.prefix + (prompt.removeprefix(tokenizer.bos_token or "") if self.adds_bos else prompt)


def tokenization_of(prompts: Prompts) -> Tokenization:
    tokenizer, (text, ids) = prompts.tokenizer, prompts.probe
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    stripping = any(x.rstrip for x in added.values() if x.content not in _PHI3_TOKENS)
    strips_as_phi3 = stripping and added.keys() >= set(_PHI3_TOKENS)
    scheme, mismatch = gguf_tokenizer(tokenizer).space_prefix, ""

    # Texts and added tokens in turn.
    pieces = re.split(f"({any_of(added).pattern})", text)
    for index in range(1, len(pieces), 2):
        token, before, after = added[pieces[index]], pieces[index - 1], pieces[index + 1]
        strips = strips_as_phi3 and token.content not in _PHI3_TOKENS[:3]
        if (token.lstrip and before[-1:].isspace()) or (token.rstrip != strips and after[:1].isspace()):
            mismatch = f"it cannot treat the white space beside {token.content} as the tokenizer does"
        pieces[index + 1] = after.lstrip() if token.rstrip else after

    spaced = {index: _gets_space(scheme, piece, index == 0) for index, piece in enumerate(pieces[::2]) if piece}
    adds_spaces = any(gets for index, gets in spaced.items() if index or not prompts.has_template)
    if adds_spaces and not all(spaced.values()):
        mismatch = "it puts a space after every added token, and the tokenizer only where there is none"
    prefix = " " if spaced.get(0) and not adds_spaces else ""
    adds_bos = prompts.encoder.adds_bos and ids[:1] == [tokenizer.bos_token_id]
    return Tokenization(adds_bos, adds_spaces, prefix, strips_as_phi3, mismatch)


def _gets_space(scheme: str, piece: str, is_start: bool) -> bool:
    if scheme in ("never", "regardless"):
        return scheme == "regardless"
    return not piece.startswith(" ") and (is_start or scheme == "always")


def tokenization_notes(tokenization: Tokenization, prompts: Prompts) -> list[str]:
    """The cases in which llama.cpp's tokens can differ from the tokenizer's."""
    kind, notes = gguf_tokenizer(prompts.tokenizer), []
    if tokenization.mismatch:
        notes.append(f"llama.cpp will not give a chat quite the tokens of training: {tokenization.mismatch}.")
    if prompts.encoder.adds_bos and not tokenization.adds_bos:
        notes.append("chats were trained without a BOS token, so llama.cpp adds none. Write it before plain text.")
    if kind.space_prefix != "never" and not tokenization.adds_spaces:
        notes.append("for chats to get the tokens of training, llama.cpp adds no space. Write one before plain text.")
    if kind.pre_tokenizer in ("tekken", "gpt-4o"):
        notes.append("llama.cpp cuts words at combining marks, such as Hindi's vowels, and this tokenizer does not.")
    if kind.composes_accents:
        notes.append("the tokenizer composes accents with their letters and llama.cpp does not, so send it NFC text.")
    for name, value in prompts.fixed_variables.items():
        notes.append(f"the GGUF's template fixes {name} at {literal(value)}, since llama.cpp would pass its own.")
    return notes


@dataclass(frozen=True)
class Stops:
    """What ends a completion."""

    # The tokenizer's end token comes first, since templates are given that one as `eos_token`.
    tokens: dict[int, str]
    # Stop strings that are not single tokens.
    texts: tuple[str, ...]

    @property
    def metadata(self) -> dict[str, int]:
        return dict(zip(_STOP_KEYS, self.tokens, strict=False))

    def notes(self) -> list[str]:
        notes = []
        if self.texts:
            notes.append(
                f"answers end with the text {' or '.join(map(repr, self.texts))}, which is no token, so a GGUF cannot "
                "stop there by itself. The Modelfile and the commands pass it as a stop."
            )
        if surplus := list(self.tokens.values())[len(_STOP_KEYS) :]:
            notes.append(f"a GGUF names three stop tokens at most, so llama.cpp may not stop at {', '.join(surplus)}.")
        return notes


def stops_of(encoder: Encoder, subject: ExportSubject) -> Stops:
    """The tokens and strings at which `anytune chat` stops."""
    tokenizer, size = encoder.tokenizer, min(subject.vocab_size, len(encoder.tokenizer))
    ids = [tokenizer.eos_token_id, *encoder.stop_ids(), *as_ids(subject.generation_config.eos_token_id)]
    tokens = {x: tokenizer.convert_ids_to_tokens(x) for x in ids if x is not None and 0 <= x < size}
    return Stops(tokens, tuple(stop for stop in encoder.stops() if stop not in tokens.values()))


def _tokens_of(tokenizer: Tokenizer, size: int) -> list[str]:
    """A token for each row of the embedding. llama.cpp needs them all to differ."""
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    return [by_id.get(index) or f"[unused row {index}]" for index in range(size)]


def vocabulary_metadata(
    prompts: Prompts, tokenization: Tokenization, stops: Stops, size: int, architecture: str
) -> dict[str, Any]:
    tokenizer = prompts.tokenizer
    kind, tokens = gguf_tokenizer(tokenizer), _tokens_of(tokenizer, size)
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
    if not merges:
        raise InputError("llama.cpp needs a tokenizer with merges, and this one has none. Use --to merged.")
    types = _token_types(tokenizer, tokens, model["vocab"], stops, has_bytes=kind.model == "llama")
    metadata: dict[str, Any] = {
        "tokenizer.ggml.model": kind.model,
        PRE_TOKENIZER: kind.pre_tokenizer,
        TOKENS: tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.add_eos_token": False,
        **prompt_metadata(prompts, tokenization, stops),
    }
    if kind.model == "llama":
        metadata["tokenizer.ggml.scores"] = _scores(tokens, types, merges)
    # Ollama reads Gemma 4's merges, whatever the kind.
    if kind.model != "llama" or architecture == "gemma4":
        metadata["tokenizer.ggml.merges"] = [" ".join(pair) for pair in merges]
    # Without a BOS token, llama.cpp would take an ordinary one for it.
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    named = {"bos": bos, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    return metadata | {f"tokenizer.ggml.{name}_token_id": x for name, x in named.items() if x is not None and x < size}


def prompt_metadata(prompts: Prompts, tokenization: Tokenization, stops: Stops) -> dict[str, Any]:
    """The keys that follow from the chat template."""
    start = {ADDS_BOS: tokenization.adds_bos, ADDS_SPACES: tokenization.adds_spaces}
    return {**start, **stops.metadata, **template_metadata(prompts, tokenization)}


def template_metadata(prompts: Prompts, tokenization: Tokenization) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    templates = prompts.templates(tokenization.prefix)
    if "default" in templates:
        metadata[TEMPLATE] = templates.pop("default")
    if others := {re.sub(r"\W", "_", name, flags=re.ASCII): source for name, source in templates.items()}:
        metadata |= {f"{TEMPLATE}s": list(others), **{f"{TEMPLATE}.{name}": x for name, x in others.items()}}
    return metadata


def _token_types(
    tokenizer: Tokenizer, tokens: Sequence[str], own: Mapping[str, int], stops: Stops, has_bytes: bool
) -> list[int]:
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id

    def kind(index: int, token: str) -> TokenType:
        if has_bytes and _BYTE.fullmatch(token):
            return TokenType.BYTE
        if index not in added:
            return TokenType.NORMAL if token in own else TokenType.UNUSED
        if index in stops.tokens or (added[index].special and not _VISIBLE_TOKENS.search(token)):
            return TokenType.UNKNOWN if has_bytes and index == unknown else TokenType.CONTROL
        # Gemma's runs of spaces are reached by merges, and llama.cpp would print their marks as they are.
        return TokenType.NORMAL if has_bytes and SPACE_MARK in token and token in own else TokenType.USER_DEFINED

    return [int(kind(index, token)) for index, token in enumerate(tokens)]


def _scores(tokens: Sequence[str], types: Sequence[int], merges: Sequence[tuple[str, ...]]) -> list[float]:
    """SentencePiece scores from BPE's merges. llama.cpp merges any two neighbours that form a token, best first."""
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    normal, known = {x for x, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}, set(merges)
    cuts = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    if unlisted := sum(pair not in known for pair in cuts if pair[0] in normal and pair[1] in normal):
        notify(
            f"llama.cpp joins {count(unlisted, 'pair')} of tokens that the tokenizer's merges do not list, "
            "so it may cut some words differently."
        )
    return [float(-ranks.get(token, len(ranks))) for token in tokens]
