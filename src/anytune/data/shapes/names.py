"""What a column's name and value say about it: whether it is metadata, a label, or text that may carry the task."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from anytune.data.readers.rows import plain_name


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# What the model reads before the question.
CONTEXTS = (
    *("context", "contexts", "ctxs", "passage", "passages", "paragraph", "paragraphs", "document", "documents", "docs"),
    *("article", "story", "background", "evidence", "schema", "table", "retrieved_context", "retrieved_contexts"),
)
CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
PROMPTS = ("prompt", "question", "query", "problem", "input", "message", "user", "text_input", "input_text")
RESPONSES = (
    *("completion", "response", "worked_solution", "solution", "answer", "output", "assistant", "answers"),
    "output_text",
)
# The first three are also read beside a whole chat, where the others are as often a grader's.
REASONINGS = (
    *("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "chain_of_thought", "cot", "complex_cot"),
    *("rationale", "explanation", "exp", "steps", "solution_steps", "reasoning_steps", "reasoning_trace"),
)

# A name is judged by its last word, so `context_id` is an id and `source_text` is not a source.
_IDS = word_set(
    "id ids idx index uid uuid guid hash sha md5 key no number unnamed url urls uri link path file filename version "
    "date time timestamp at created updated year month day length len count size tokens words chars seconds ms "
    "row wordcount"
)
_PROVENANCE = word_set(
    "meta metadata info attributes source sources origin dataset subset split dump author authors publisher site "
    "domain repo model teacher generator annotator reviewer user temperature int_score language_score language_script"
)
# However long these are, they speak about a row, or about how it was made.
_COMMENTARY = word_set("license licence copyright citation seed reason feedback critique tests cases remark remarks")
_DESCRIPTIONS = word_set(
    "lang language locale title name page line chunk chapter section book volume format ext extension perplexity "
    "note notes comment comments"
)
_LABELS = word_set(
    "label labels class classes category categories intent intents sentiment emotion polarity topic topics tag tags "
    "target rating stars grade priority type genre subject level difficulty annotations entities toxicity similarity"
)
_ID = re.compile(
    r"(?=.*\d)[!-~]{3,}|\d{4}-\d\d-\d\d[ T][!-~ ]+|\w+://\S+|\S+\.[a-z]{2,5}|[A-Z][a-z]+\.? \d+"
    r"|.{1,80}\.(pdf|docx?|txt|html?|md|csv|xlsx?|pptx?)"
)
_NO_SPACES = str.maketrans("", "", " \t\r\n")
_MOST_TEXTS = 32
_WIDE = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
# A sentence has at least so many words. A title, a citation or a reviewer's note may be one, but is seldom a paragraph.
SENTENCE, PARAGRAPH = 5, 30


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Of `answerKey` and `sentence_1` alike, without numbers."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def is_id(name: str) -> bool:
    """An identifier, an address, a time or a count. A data frame's index has no name."""
    words = words_of(name)
    return not name.strip() or not _IDS.isdisjoint(words[-1:]) or (len(words) > 1 and words[0] in ("n", "num", "index"))


def _is_among(name: str, words: frozenset[str]) -> bool:
    return not words.isdisjoint((plain_name(name), *words_of(name)[-1:]))


def is_provenance(name: str) -> bool:
    return _is_among(name, _PROVENANCE)


def is_commentary(name: str) -> bool:
    """A question or an answer as it was before it was rewritten counts too."""
    first, *rest = words_of(name) or ("",)
    return _is_among(name, _COMMENTARY) or (
        first in ("original", "seed") and "".join(rest) in ("instruction", *PROMPTS, *RESPONSES)
    )


def is_metadata(name: str) -> bool:
    return is_id(name) or is_provenance(name) or is_commentary(name) or _is_among(name, _DESCRIPTIONS)


def is_label(name: str) -> bool:
    """`label_id` and `category_name` are labels too, but `file_type` and `target_language` are not."""
    words = words_of(name)
    if words[:1] == ("target",) and len(words) > 1:
        words = words[1:]
    return not _LABELS.isdisjoint(words if words[-1:] != ("type",) else words[:1])


def mostly(facts: Iterable[object]) -> bool:
    truths = list(map(bool, facts))
    return 2 * sum(truths) > len(truths)


def looks_like_id(value: Any) -> bool:
    """Such as `q17`, a date, an address, a file's name or a measurement. A class's number has two digits at most."""
    return isinstance(value, (int, float, str)) and _ID.fullmatch(str(value)[:2000]) is not None


def texts_in(value: Any) -> list[str]:
    """The first few, however deeply they are nested."""

    def every(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, (Mapping, list, tuple)):
            for entry in value.values() if isinstance(value, Mapping) else value:
                yield from every(entry)

    return list(itertools.islice(every(value), _MOST_TEXTS))


def has_words(value: Any, least: int) -> bool:
    """In a script without spaces, two characters count as a word."""
    starts = (text[: 100 * least] for text in texts_in(value))
    return any(len(text.split()) + len(_WIDE.findall(text)) // 2 >= least for text in starts)


def is_copied(text: str, into: str) -> bool:
    """Whether `into` has the text already. A few characters may be there by chance."""
    text, into = text.translate(_NO_SPACES), into.translate(_NO_SPACES)
    return text == into or (len(text) >= 12 and text in into)
