"""Gives a tokenizer the template that the recipe asks for. Saved with the run, it then renders as in training."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.data.chat.asking import was_made_from
from anytune.data.chat.families import depends_on_the_model, for_this_model
from anytune.data.chat.named import ALPACA_PREAMBLES, DEFAULT, FORMATS, literal, source_of, upgraded
from anytune.errors import InputError, did_you_mean
from anytune.notices import notify

OWN = "the model's own"
INLINE = "the recipe's own"
FOR_BASE_MODELS = f"{DEFAULT} (the default)"
NO_TEMPLATE = "the model has no chat template, so turns are written as 'User:' and 'Assistant:' lines."
# A variable is taken for a misspelling of one that is at least this like it.
_MISSPELLED = 0.8


def set_template(
    tokenizer: Any, choice: str | None, arguments: Mapping[str, Any] | None, were_trained: bool = False
) -> str:
    """Returns what to call the template: a name, a file, OWN, INLINE or FOR_BASE_MODELS.

    Arguments that `were_trained` are a resumed run's, which must keep them even if one is misspelled.
    """
    choice, stored = for_this_model(tokenizer, choice), str(tokenizer.chat_template)
    if choice is None and not tokenizer.chat_template and tokenizer.eos_token is not None:
        _set_named(tokenizer, DEFAULT)
        choice = FOR_BASE_MODELS
    elif choice is not None and choice.lower() in FORMATS:
        _set_named(tokenizer, choice := choice.lower())
    elif choice is not None and _is_inline(choice):
        tokenizer.chat_template, choice = _checked(choice, "chat_template"), INLINE
    elif choice is not None:
        tokenizer.chat_template = _read(choice)
    elif isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = upgraded(tokenizer.chat_template)
    if was_made_from(stored, str(tokenizer.chat_template)):
        tokenizer.chat_template = stored
    if arguments and tokenizer.chat_template:
        _set_arguments(tokenizer, arguments, stored, were_trained)
    return choice or OWN


def portable_template(choice: str) -> str:
    """As it means the same from any working folder."""
    is_file = not (choice.lower() in FORMATS or depends_on_the_model(choice) or _is_inline(choice))
    return str(Path(choice).expanduser().resolve()) if is_file else choice


def _is_inline(choice: str) -> bool:
    """Whether `chat_template` holds Jinja itself."""
    return bool(re.search(r"\{[{%]", choice)) and not choice.endswith(".jinja")


def writes_alpaca(tokenizer: Any) -> bool:
    return ALPACA_PREAMBLES[0] in str(tokenizer.chat_template)


def _set_named(tokenizer: Any, name: str) -> None:
    form = FORMATS[name]
    if form.needs_end_token and tokenizer.eos_token is None:
        raise InputError(
            f"chat_template '{name}' ends answers with the end token, and this model has none. Use chatml."
        )
    tokenizer.chat_template = source_of(name, adds_bos(tokenizer))
    if form.tokens:
        tokenizer.add_tokens(list(form.tokens), special_tokens=True)
        # It is where other programs stop generating.
        tokenizer.eos_token = form.tokens[-1]


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def _read(choice: str) -> str:
    path = Path(choice).expanduser()
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"chat_template '{choice}' is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"chat_template '{choice[:200]}' is neither a file that can be read nor one of {', '.join(FORMATS)}."
            f"{did_you_mean(choice[:40].lower(), FORMATS)}"
        ) from error
    return _checked(text, f"chat_template '{choice}'")


def _checked(text: str, name: str) -> str:
    if text.lstrip().startswith('{"') or re.match(r'\s*\{\s*\n\s*"', text) or "messages" not in text:
        raise InputError(f"{name} should be a Jinja template that writes out 'messages'.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _set_arguments(tokenizer: Any, arguments: Mapping[str, Any], stored: str, were_trained: bool) -> None:
    """The arguments become the template's defaults, so that a program which passes none gets them too.

    `stored` is the template that the tokenizer came with. A run's has the arguments that it was trained with.
    """
    template = tokenizer.chat_template
    words = set(re.findall(r"\w+", "\n".join(template.values()) if isinstance(template, dict) else template))
    for name in sorted(arguments.keys() - words):
        meant = difflib.get_close_matches(name, words, n=1, cutoff=_MISSPELLED)
        if meant and not were_trained and f"{{% set {name} = " not in stored:
            raise InputError(
                f"template_args sets '{name}', which the chat template does not read. Did you mean '{meant[0]}'? "
                "Correct it, or leave it out."
            )
        notify(f"template_args sets '{name}', which the chat template has no use for.")
    # The empty expression keeps a line break at the template's start from being trimmed.
    defaults = "".join(f"{{% set {x} = {x} if {x} is defined else {literal(arguments[x])} %}}" for x in arguments)
    defaults += "{{ '' }}"
    # A run's own tokenizer has them already.
    if isinstance(template, dict):
        tokenizer.chat_template = {name: defaults + source.removeprefix(defaults) for name, source in template.items()}
    else:
        tokenizer.chat_template = defaults + template.removeprefix(defaults)
