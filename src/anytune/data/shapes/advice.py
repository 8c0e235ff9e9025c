"""Finds the `--columns` that would read a refused file, and tries each on the file's rows before suggesting it.

The `on_` methods return the sentences that follow a refusal's cause, with no full stop at the end.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from anytune.data.conversations import Conversation
from anytune.data.readers.rows import normalised, word_set
from anytune.data.shapes import choices, names
from anytune.data.shapes.assembly import Meaning
from anytune.data.shapes.interpreter import Interpreter
from anytune.data.shapes.leftovers import is_answer, suspects
from anytune.data.shapes.names import CHOSEN, REJECTED, ROLE_KEYS
from anytune.data.shapes.turns import ROLES, is_messages
from anytune.data.shapes.values import SENTENCE, has_words, is_blank, looks_like_id, mostly
from anytune.recipe.values import parse_columns

ColumnMap = dict[str, str]

# A column's name speaks of a prompt or of an answer if its last word is one of these.
_ASKS = {*names.PROMPTS, *names.CONTEXTS, *names.CHATS} | word_set(
    "instruction text sentence premise hypothesis subject title body message review tweet email mail q ask request "
    "human customer patient source src original before comment content description inputs ctx"
)
_ANSWERS = {*names.RESPONSES} | word_set(
    "a reply target tgt summary highlights translation sql code bot agent doctor after targets outputs"
)
_UNWANTED = re.compile("reject|dispreferred|non_preferred|distractor|wrong|incorrect|negative|bad|worse|los(er|ing)")
_THOUGHTS = {*names.REASONINGS, "trajectory", "trajectories"}
_NOT_TURNS = ("system", "system_prompt", "tools")
# Advice must read this share of the rows that it is tried on.
_MIN_READ = 0.9
_MAX_COLUMNS, _MAX_JOINED = 64, 3
# With fewer rows than this, a label's values need not repeat.
_FEW = 4
# Double quotes work in every shell, as long as nothing in them is special.
_PLAIN_IN_QUOTES = re.compile(r"(?:[^\\\"`$!%]|\\n)*")


def flag_for(columns: ColumnMap) -> str:
    """The `--columns` flag for these columns, quoted for a shell."""
    text = _written(columns)
    return f'--columns "{text}"' if _PLAIN_IN_QUOTES.fullmatch(text) else f"--columns {shlex.quote(text)}"


def _written(columns: ColumnMap) -> str:
    return ",".join(f"{use}={text}" for use, text in columns.items()).replace("\\", "\\\\").replace("\n", "\\n")


@dataclass(frozen=True)
class Adviser:
    interpreter: Interpreter
    # The rows of the file's sample that have the same columns.
    rows: Sequence[Mapping[str, Any]]

    def on_pairs(self) -> str:
        """Advice for pairs whose prompt has an unknown column."""
        answers = [name for name in self._values if CHOSEN.fullmatch(normalised(name.partition(".")[0]))]
        chats = [chat for chat in self._chats() if chat["messages"] not in answers]
        prompts = [{"prompt": prompt} for name in answers[:1] if (prompt := self._prompt(name))]
        found = self._first_working([*chats, *prompts])
        return f"Pass {flag_for(found)}" if found else "Give the prompt a column of its own, and name it with --columns"

    def on_unknown_shape(self, text: str = "") -> str:
        """Advice for rows of no known shape. `text` is a column that would otherwise be read as plain text."""
        found = self._first_working([*self._chats(), *self._exchanges()])
        how = f"pass {flag_for(found)}" if found else "name the prompt's column and the response's with --columns"
        texts = [text] if text else [] if found else self._texts
        if len(texts) == 1 and (plain := self._first_working([{"text": texts[0]}])):
            return f"To learn answers, {how}. To train on the text alone, pass {flag_for(plain)}"
        return f"To train on them, {how}"

    def on_leftovers(self, columns: list[str]) -> str:
        """Advice for columns that the shape has no place for: how to use them, and how to leave them out."""
        name, chats = columns[0], [name for name in self._values if normalised(name) in names.CHATS]
        if is_answer(name):
            use, candidates = "To train on it instead", [{"response": name}]
        elif not _THOUGHTS.isdisjoint(names.words_of(name)):
            use, candidates = "To train it as reasoning", [{"reasoning": name}]
        else:
            if is_messages(self._values.get(name, [None])[0]):
                chats.append(name)
            use, candidates = "If the prompt should have it", [{"history": x} for x in chats] + [{"context": name}]
        found = self._first_working(candidates) if len(columns) == 1 else None
        using = (
            f"{use}, pass {flag_for(found)}" if found else "Name what is needed as context or reasoning in --columns"
        )
        without = self._first_working([{"ignore": ",".join(columns)}])
        return f"{using}. To do without, pass {flag_for(without)}" if without else using

    def as_classes(self) -> ColumnMap | None:
        """The columns that read a text and its label, or None if the rows do not have just those."""
        labels = self._labels or [x for x in self._values if not names.is_id(x) and _last_word(x) not in _ASKS]
        prompt = self._prompt(labels[0]) if len(labels) == 1 and normalised(labels[0]) not in ROLE_KEYS else ""
        return self._first_working([{"prompt": prompt, "response": labels[0]}]) if prompt else None

    def as_prompt(self) -> str:
        """The column or the template that `as_classes` would take as the prompt, in rows that may lack their label."""
        # Only its name makes a column the label here. In rows without one, a second text might pass for it.
        label = next(filter(names.is_label, self._labels), "")
        return self._texts[0] if len(self._texts) == 1 else self._prompt(label)

    def _first_working(self, candidates: Iterable[ColumnMap]) -> ColumnMap | None:
        """The first candidate that reads the rows, merged with the recipe's `columns` and parsed as a flag would be."""
        own = self.interpreter.columns or {}
        for candidate in candidates:
            with suppress(ValueError):
                ignored = ",".join(x["ignore"] for x in (own, candidate) if "ignore" in x)
                columns = parse_columns(_written({**own, **candidate} | ({"ignore": ignored} if ignored else {})))
                _, meanings = replace(self.interpreter, columns=columns).fit(self.rows)
                if _teach_answers(meanings, len(self.rows)):
                    return columns
        return None

    @cached_property
    def _values(self) -> dict[str, list[Any]]:
        """The values of each column, and of each key of a column of objects. Rejected answers are left out."""
        found: dict[str, list[Any]] = {}
        for row in self.rows:
            for name, value in row.items():
                is_object = isinstance(value, Mapping) and not value.keys() & {"role", "from"}
                inner = {f"{name}.{key}": x for key, x in value.items()} if is_object else {str(name): value}
                if not (is_object and names.is_metadata(str(name))):
                    for path, x in inner.items():
                        if not is_blank(x) and (path in found or len(found) < _MAX_COLUMNS):
                            found.setdefault(path, []).append(x)
        ignored = self.interpreter.named.ignored
        wanted = (x for x in found if not _UNWANTED.search(normalised(x)) and not REJECTED.fullmatch(normalised(x)))
        return {name: found[name] for name in wanted if normalised(name) not in ignored}

    @cached_property
    def _texts(self) -> list[str]:
        """The columns that hold words, and no ids or other metadata."""

        def is_text(name: str, values: list[Any]) -> bool:
            if names.is_id(name) or normalised(name) in _NOT_TURNS or not all(isinstance(x, str) for x in values):
                return False
            if names.is_metadata(name) or names.is_label(name):
                return _last_word(name) in _ASKS | _ANSWERS and mostly(has_words(x, 3) for x in values)
            return not mostly(map(looks_like_id, values))

        return [name for name, values in self._values.items() if is_text(name, values)]

    @cached_property
    def _labels(self) -> list[str]:
        """The columns named as labels, or else those with a few short values. Class names win over class numbers."""
        scalars = {name: x for name, x in self._values.items() if all(isinstance(y, (str, int, float)) for y in x)}

        def has_classes(name: str, values: list[Any]) -> bool:
            if names.is_metadata(name) or _last_word(name) in _ASKS or normalised(name) in _NOT_TURNS:
                return False
            is_short = not mostly(has_words(x, 4) or looks_like_id(x) for x in values)
            return 1 < len(set(values)) <= len(values) / 2 or (is_short and len(set(values)) == len(values) < _FEW)

        found = [name for name in scalars if names.is_label(name) and not names.is_id(name)]
        found = [name for name in found if name not in self._texts or _last_word(name) not in _ASKS]
        found = found or [name for name, values in scalars.items() if has_classes(name, values)]
        found = [x for x in found if not all(re.fullmatch(r"[-\d.]+", str(y)) for y in scalars[x])] or found
        return [name for name in found if "label" in names.words_of(name)] or found

    def _chats(self) -> Iterator[ColumnMap]:
        """Yields candidates that read a column as messages."""
        for name, (first, *_) in self._values.items():
            if isinstance(first, list) and isinstance(turn := first[0], Mapping):
                yield {"messages": name}
                roles = [key for key, x in turn.items() if isinstance(x, str) and normalised(x) in ROLES]
                texts = [key for key, x in turn.items() if isinstance(x, str) and not names.is_metadata(str(key))]
                if len(roles) == 1 and len(texts := [key for key in texts if key != roles[0]]) == 1:
                    yield {"messages": name, "role": roles[0], "content": texts[0]}
            elif isinstance(first, str) and re.match(r"\s*(\[\s*\{|Human:)", first):
                yield {"messages": name}

    def _exchanges(self) -> Iterator[ColumnMap]:
        """Yields candidates for a prompt and an answer, if names or the lack of other texts say which is which."""
        own = self.interpreter.columns or {}
        answers = [own["response"]] if "response" in own else list(filter(may_be_answer, self._texts))
        answers = answers or [name for name in self._labels if name not in own.values()]
        if not answers and len(self._texts) == 2:
            answers = [name for name in self._texts if _last_word(name) not in _ASKS and name not in own.values()][-1:]
        for answer in answers if len(answers) == 1 else ():
            # The other parts are still found, a context or choices among them.
            yield {"response": answer}
            if prompt := own.get("prompt") or self._prompt(answer):
                lists = [name for name in self._values if normalised(name) in choices.LISTS]
                yield {"prompt": prompt, "response": answer} | ({"choices": lists[0]} if lists else {})

    def _prompt(self, answer: str) -> str:
        """A prompt of all texts but `answer`, so that no context is lost. "" if one of them may be an answer too."""
        if len(texts := [name for name in self._texts if name != answer]) == 1:
            return "" if may_be_answer(texts[0]) else texts[0]
        is_clear = len(texts) <= _MAX_JOINED and all(_last_word(name) in _ASKS for name in texts)
        return "\n\n".join(f"{{{name}}}" for name in texts) if is_clear else ""


def may_be_answer(name: str) -> bool:
    return _last_word(name) in _ANSWERS


def _last_word(name: str) -> str:
    """A name's last word. `q` and `a` count only as whole names, since `answer_a` is one of several answers."""
    *before, last = names.words_of(name) or ("",)
    return "" if before and len(last) == 1 else last


def _teach_answers(meanings: Sequence[Meaning], rows: int) -> bool:
    """Whether nearly all rows were read as a question and its answer, with nothing of the task left out."""
    if len(meanings) < _MIN_READ * rows or all(meaning.dropped for meaning in meanings) or suspects(meanings):
        return False
    return all(_is_whole_exchange(x, x.item) for x in meanings if isinstance(x.item, Conversation))


def _is_whole_exchange(meaning: Meaning, chat: Conversation) -> bool:
    """Whether a chat has a question and ends with its answer, and its row has no context or choices left over."""
    others = {normalised(name): value for name, value in meaning.others.items()}
    is_exchange = chat.turns[-1].role == "assistant" and any(turn.role == "user" for turn in chat.turns)
    has_context = any(has_words(others.get(name), SENTENCE) for name in names.CONTEXTS)
    return is_exchange and not has_context and not choices.take_choices(others, meaning.answer)
