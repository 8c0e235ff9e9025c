"""Gives a command one flag for each recipe key, straight from the recipe's schema, and lays out its `--help`."""

import functools
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from anytune.errors import InputError
from anytune.recipe.schema import Recipe, flag
from anytune.recipe.synonyms import advice_on, is_needless, our_key

Command = Callable[..., None]

_REPEATABLE = (
    "data",
    "eval_data",
    "targets",
    "modules_to_save",
    "log_to",
    "reward",
    "reward_weights",
    "tools",
    "metrics",
)
_HELP_COLUMN = 26
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


class AnytuneCommand(TyperCommand):
    """A command that answers another trainer's flag with anytune's, and whose help cuts nothing off."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Which package has NoSuchOption depends on typer's version.
            option = getattr(error, "option_name", "")
            name = option.lstrip("-")
            if is_needless(name) or any(parameter.name == our_key(name) for parameter in self.params):
                raise InputError(f"Unknown flag '{option}'.{advice_on(name, as_flag=True)}") from None
            raise

    def get_short_help_str(self, limit: int = 0) -> str:
        """The command's line in `anytune --help`, which typer would cut to `limit` characters."""
        return self.help or ""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            sections[title].append(parameter.get_help_record(ctx))
        for title, entries in sections.items():
            formatter.write(f"\n{title}:\n")
            for names, text in filter(None, entries):
                formatter.write(_help_entry(names, text, formatter.width))


def _help_entry(names: str, text: str, width: int) -> str:
    """A flag beside its help. Lines break only at spaces, and never inside a quoted example."""
    text = re.sub(r"(?<!\w)'[^']*'", lambda quoted: quoted[0].replace(" ", _NO_BREAK_SPACE), text)
    lines = textwrap.wrap(text, width - _HELP_COLUMN, break_long_words=False, break_on_hyphens=False)
    # typer puts an argument's Python type after its name.
    names = names.partition(" <")[0]
    head, indent = f"  {names}  ".ljust(_HELP_COLUMN), "\n" + " " * _HELP_COLUMN
    if len(head) > _HELP_COLUMN:
        head = head.rstrip() + indent
    return head + indent.join(lines).replace(_NO_BREAK_SPACE, " ") + "\n"


def _parameter(key: str) -> inspect.Parameter:
    """The parameter from which typer makes the flag for a recipe key."""
    field = Recipe.model_fields[key]
    names, metavar = flag(key), "TEXT"
    # Values stay text, so that the recipe checks flags and files alike and with the same messages.
    kind: Any = list[str] if key in _REPEATABLE else str
    if field.annotation is bool:
        kind, names = bool, f"{names}/--no-{names[2:]}"
    elif get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    elif any(hasattr(limit, "ge") or hasattr(limit, "gt") for limit in field.metadata) or key in ("seed", "lr"):
        metavar = "N"
    default = "true" if field.default is True else field.default
    text = field.description if default is None or default is False else f"{field.description} Default: {default}."
    option = typer.Option(names, help=text, metavar=metavar, rich_help_panel=field.title, show_default=False)
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def recipe_flags(*keys: str) -> Callable[[Command], Command]:
    """Add flags for these recipe keys to a command, whose `overrides` parameter receives those that the user gave."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {key: value for key in keys if (value := arguments.pop(key)) is not None}
            command(overrides=given, **arguments)

        own = [x for x in inspect.signature(command).parameters.values() if x.name != "overrides"]
        parameters = [*own, *map(_parameter, keys)]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate
