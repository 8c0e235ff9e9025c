"""Constrains completions to a JSON schema, through llguidance."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.errors import InputError, first_line
from anytune.inference.engine.rows import Constraint, Stops
from anytune.model_types import Tokenizer

# A model may lay its JSON out as it learned to, but cannot lose itself in white space.
_WHITE_SPACE = r" |\n[ \t]{0,24}"


def _llguidance() -> Any:
    try:
        import llguidance.hf
    except ImportError as error:
        raise InputError("A JSON schema needs llguidance. Run: pip install 'anytune[serve]'") from error
    return llguidance


def read_schema(file: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        schema = json.loads(Path(file).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema '{file}' cannot be read: {first_line(error)}.") from error
    if not isinstance(schema, dict):
        raise InputError(f'The JSON schema \'{file}\' should be an object, such as {{"type": "object"}}.')
    return schema


def grammar_for(schema: Mapping[str, Any]) -> str:
    """The schema's grammar. A schema with a keyword that could not be enforced is refused."""
    matcher = _llguidance().LLMatcher
    try:
        # The library reads its own options from this key, one of which would let it ignore keywords.
        text = json.dumps({key: x for key, x in schema.items() if key != "x-guidance"})
        grammar = matcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _WHITE_SPACE})
        failure = matcher.validate_grammar(grammar)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        failure = str(error)
    if failure:
        raise InputError(f"The JSON schema cannot be used: {failure.splitlines()[0].rstrip('.')}.")
    return str(grammar)


class _Matcher:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        return bool(self._matcher.is_stopped())

    @property
    def failure(self) -> str:
        return str(self._matcher.get_error()).partition("\n")[0]


class Schemas:
    """Makes constraints for one model."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stops: Stops) -> None:
        self._arguments = tokenizer, max(vocabulary, len(tokenizer)), sorted(stops.ids) or None

    @functools.cached_property
    def _tokens(self) -> Any:
        return _llguidance().hf.from_tokenizer(*self._arguments)

    def constrain(self, grammar: str) -> Callable[[], Constraint]:
        """A request's `constrain` for a grammar from `grammar_for`."""
        matcher = _llguidance().LLMatcher(self._tokens, grammar, log_level=0)
        # A schema that no text satisfies fails only here.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"The JSON schema cannot be used: {_Matcher(matcher).failure}.")
        return lambda: _Matcher(matcher.deep_copy())
