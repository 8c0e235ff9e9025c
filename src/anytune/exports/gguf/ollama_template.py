"""Restates a chat template in Ollama's language, from the text that it writes around the turns of small chats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anytune.data.chat.marks import STEM
from anytune.exports.gguf.prompts import AWKWARD, Prompts, chat_of

_MARKS = tuple(f"{STEM}{letter}" for letter in "STUV")
_GO_ESCAPES = {"\n": r"\n", "\t": r"\t", "\\": r"\\", '"': r"\x22"}


@dataclass(frozen=True)
class Frame:
    """What stands around the texts of a prompt."""

    before_system: str
    after_system: str
    # All that comes before the first question, where the chat brings no system prompt.
    usual_opening: str
    before_answer: str
    before_question: str
    ending: str

    def prompt(self, system: str | None, texts: Sequence[str]) -> str:
        """What `go_source` writes."""
        opening = self.before_system + system + self.after_system if system else self.usual_opening
        joints = (self.before_answer if index % 2 else self.before_question for index in range(1, len(texts)))
        return opening + texts[0] + "".join(x + text for x, text in zip(joints, texts[1:], strict=True)) + self.ending

    def go_source(self) -> str:
        """Every text is a string literal, so none is read as part of the template or the Modelfile."""
        before_system, after_system, usual_opening, before_answer, before_question, ending = map(
            go_literal, vars(self).values()
        )
        lines = (
            f"{{{{- if .System }}}}{{{{ {before_system} }}}}{{{{ .System }}}}{{{{ {after_system} }}}}",
            f"{{{{- else }}}}{{{{ {usual_opening} }}}}",
            "{{- end }}",
            '{{- $last := "none" }}',
            "{{- range .Messages }}",
            '{{- if eq .Role "assistant" }}',
            f"{{{{- {before_answer} }}}}{{{{ .Content }}}}{{{{ $last = .Role }}}}",
            '{{- else if ne .Role "system" }}',
            f'{{{{- if eq $last "assistant" }}}}{{{{ {before_question} }}}}',
            r'{{- else if ne $last "none" }}{{ "\n\n" }}',
            "{{- end }}{{ .Content }}{{ $last = .Role }}",
            "{{- end }}",
            "{{- end }}",
            f'{{{{- if ne $last "assistant" }}}}{{{{ {ending} }}}}{{{{ end }}}}',
        )
        return "\n".join(lines)

    def starting(self, without: str, lead: str) -> "Frame":
        before_system, opening = (lead + x.removeprefix(without) for x in (self.before_system, self.usual_opening))
        return replace(self, before_system=before_system, usual_opening=opening)


def go_literal(text: str) -> str:
    """In ASCII, since Ollama drops from a Modelfile any character that it holds to be unprintable."""

    def escaped(match: re.Match[str]) -> str:
        code = ord(match[0])
        return _GO_ESCAPES.get(match[0]) or (f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}")

    return '"' + re.sub(r'[^ -~]|["\\]', escaped, text) + '"'


def frame_of(prompts: Prompts, system: str | None) -> Frame | None:
    """None unless it gives the template's own prompts. `system` is for chats that bring none."""
    with_system = _between_marks(prompts.text(chat_of(*_MARKS)), _MARKS)
    usual = _between_marks(prompts.text(chat_of(system, _MARKS[1])), _MARKS[1:2])
    if with_system is None or usual is None:
        return None
    before_system, after_system, before_answer, before_question, ending = with_system
    frame = Frame(before_system, after_system, usual[0], before_answer, before_question, ending)
    texts = (AWKWARD, "Hi.", "Why?", "It is so.", "Go on.")
    for given in (None, "Be brief."):
        for length in (1, 3, 5):
            if frame.prompt(given, texts[:length]) != prompts.text(chat_of(given or system, *texts[:length])):
                return None
    return frame


def _between_marks(text: str | None, marks: tuple[str, ...]) -> list[str] | None:
    pieces = re.split(f"({'|'.join(_MARKS)})", text or "")
    return pieces[::2] if tuple(pieces[1::2]) == marks else None
