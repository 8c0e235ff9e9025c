"""Streams rows that need have no answer, each with the prompt that training would have made of it."""

import itertools
from collections.abc import Callable, Iterator

from anytune.data.conversations import PlainText, RowError
from anytune.data.encoder import Encoder
from anytune.data.entries import interpreter_for, sample_from
from anytune.data.readers.rows import BadRow, Item, Passage, ReadOptions, Row
from anytune.data.shapes.asking import UNCLEAR_PROMPT, Prompt, PromptReader
from anytune.data.splits import DataInput
from anytune.errors import InputError


def read_prompts(
    given: DataInput, encoder: Encoder, continues_text: bool, remark: Callable[[str], None]
) -> Iterator[tuple[Row | BadRow, Prompt]]:
    """Each row, with its prompt. A column of plain text is asked as a question, unless the model `continues_text`."""

    def rows() -> Iterator[tuple[Row | BadRow, Prompt]]:
        options = ReadOptions(remark, interpreter.known_columns, given.settings.encoding, keeps_all=True)
        for source in given.sources:
            items = source.read(options)
            sample = [item for first in itertools.islice(items, 1) for item in sample_from(first, items)]
            fields = [item.fields for item in sample if isinstance(item, Row)]
            reader = PromptReader.of(interpreter, fields, remark, continues_text)
            for item in map(_as_row, itertools.chain(sample, items)):
                yield item, reader.prompt(item.fields) if isinstance(item, Row) else RowError(item.reason)

    interpreter = interpreter_for(given.settings, encoder)
    for row, prompt in itertools.islice(rows(), given.settings.max_rows):
        if isinstance(prompt, PlainText) and not (continues_text or "text" in interpreter.named.parts):
            prompt = RowError(UNCLEAR_PROMPT)
        yield row, prompt


def _as_row(item: Item) -> Row | BadRow:
    if isinstance(item, Passage):
        raise InputError(f"{item.origin}: this is plain text, and has no rows. Give a table, or JSON Lines.")
    return item
