"""The one encoder, shared by training, evaluation and chat.

A conversation is rendered whole with the model's template, and gets the tokens of that whole text. Targets are then
found by character span, so they need no marker strings for each model.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from anytune.data.conversations import Conversation, Message, PlainText
from anytune.data.examples import IGNORED, Example
from anytune.data.tokenising import BatchTokenizer
from anytune.errors import InputError, first_line
from anytune.notices import notify

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# Stands in for a turn's text, to see where the template puts it. The ends are private-use characters.
_MARKER = "\ue000anytune\ue001"
# Tokenised at a time: enough for the tokenizer's threads, whose records take about 50 bytes for each character.
_BATCH_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class _Rendered:
    item: Conversation | PlainText
    text: str
    # The characters to train on; None for all of them.
    spans: list[tuple[int, int]] | None = None


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                f"{type(tokenizer).__name__} does not say where each token lies in the text, which labels need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        self.tokenizer, self._batches = tokenizer, BatchTokenizer(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._control_tokens = {token.content: index for index, token in added.items() if token.content.strip()}
        self._told_of_no_ending = False

    def encode(self, item: Conversation | PlainText, train_on: str) -> Example:
        return next(self.encode_all([item], train_on))

    def encode_all(self, items: Iterable[Conversation | PlainText], train_on: str) -> Iterator[Example]:
        """An example for each item, in order. Rows are rendered one by one, so the first faulty one is named."""
        batch, characters = [], 0
        for item in items:
            batch.append(self._rendered(item, train_on))
            characters += len(batch[-1].text)
            if characters >= _BATCH_CHARACTERS:
                yield from self._examples(batch)
                batch, characters = [], 0
        yield from self._examples(batch)

    def prompt_ids(self, origin: str, messages: list[Message]) -> list[int]:
        """The tokens after which the model writes its answer."""
        text = self._render(origin, messages, add_generation_prompt=True)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def stop_ids(self) -> set[int]:
        """The token that ends an answer in training, and the tokenizer's own end token."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}]
        ending = self._end_token(self._render("a test chat", turns).partition(_MARKER)[2])
        return {token for token in (self._control_tokens.get(ending), self.tokenizer.eos_token_id) if token is not None}

    def _rendered(self, item: Conversation | PlainText, train_on: str) -> _Rendered:
        if isinstance(item, PlainText):
            return _Rendered(item, item.text, None if item.text else [])
        text = self._render(item.origin, item.messages)
        if train_on == "all":
            return _Rendered(item, text)
        turns = [i for i, turn in enumerate(item.messages) if turn["role"] == "assistant" and i >= item.first_trained]
        trained = turns[-1:] if train_on == "last" else turns
        return _Rendered(item, text, [self._span(item, text, turn) for turn in trained])

    def _examples(self, batch: list[_Rendered]) -> Iterator[Example]:
        chats = iter(self._batches.sharing_head([row.text for row in batch if isinstance(row.item, Conversation)]))
        plain = [row.text for row in batch if isinstance(row.item, PlainText)]
        texts = iter(self._batches.whole(plain, add_special_tokens=True))
        for row in batch:
            tokens = next(chats if isinstance(row.item, Conversation) else texts)
            input_ids = tokens.ids if isinstance(row.item, Conversation) else self._with_one_start_and_end(tokens.ids)
            labels = list(input_ids) if row.spans is None else [IGNORED] * len(input_ids)
            for index in tokens.overlapping(row.spans) if row.spans else ():
                labels[index] = input_ids[index]
            yield Example(row.item.origin, input_ids, labels)

    def _with_one_start_and_end(self, input_ids: list[int]) -> list[int]:
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        # The text may already spell out what the tokenizer adds.
        if input_ids[:2] == [bos, bos]:
            del input_ids[0]
        return input_ids if eos is None or input_ids[-1:] == [eos] else [*input_ids, eos]

    def _render(self, origin: str, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            if self.tokenizer.eos_token is None:
                raise InputError("The tokenizer has no chat template and no end token, so it cannot encode chats.")
            notify("the model has no chat template, so turns are written as 'User:' and 'Assistant:' lines.")
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"{origin}: the model's chat template refused it: {first_line(error)}.") from error

    def _end_token(self, following: str) -> str:
        """The control token with which `following` starts, white space apart; "" if there is none."""
        following = following.lstrip()
        return max((token for token in self._control_tokens if following.startswith(token)), key=len, default="")

    def _span(self, chat: Conversation, text: str, turn: int) -> tuple[int, int]:
        """Where in `text` an assistant turn lies: what the model writes, and the token that ends it."""
        marked = [*chat.messages[:turn], {"role": "assistant", "content": _MARKER}, *chat.messages[turn + 1 :]]
        before, *rest = self._render(chat.origin, marked).split(_MARKER)
        prompt = self._render(chat.origin, chat.messages[:turn], add_generation_prompt=True) if turn else ""
        # A template may write part of the answer itself, such as an empty reasoning block or a leading space.
        start: int | None
        if prompt and before.startswith(prompt) and text.startswith(prompt):
            start = len(prompt)
        else:
            start = len(before) if text.startswith(before) else None
        if start is None or len(rest) != 1 or not text.endswith(rest[0]) or start > len(text) - len(rest[0]):
            raise InputError(
                f"{chat.origin}: the chat template does not write turn {turn + 1} in one findable place, so its "
                "tokens cannot be labelled. Use --train-on all, or rows of 'text'."
            )
        (after,) = rest
        ending = self._end_token(after)
        if not ending and not self._told_of_no_ending:
            self._told_of_no_ending = True
            notify(f"{chat.origin}: the chat template puts no end token after an answer, so none is learned there.")
        return start, len(text) - len(after) + (after.index(ending) + len(ending) if ending else 0)
