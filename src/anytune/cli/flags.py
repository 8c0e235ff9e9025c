"""Gives a command one flag for each recipe key, straight from the recipe's schema."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from anytune.errors import InputError
from anytune.recipe.schema import Recipe, flag
from anytune.recipe.synonyms import advice_on, is_needless, our_key

Command = Callable[..., None]

_REPEATABLE = ("data", "eval_data", "targets", "modules_to_save", "log_to")


class SuggestingCommand(TyperCommand):
    """Answers another trainer's flag with ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Which package has NoSuchOption depends on typer's version.
            option = getattr(error, "option_name", "")
            ours = our_key(option.lstrip("-"))
            if is_needless(option.lstrip("-")) or any(parameter.name == ours for parameter in self.params):
                raise InputError(f"Unknown flag '{option}'.{advice_on(option.lstrip('-'), as_flag=True)}") from None
            raise


def _parameter(key: str) -> inspect.Parameter:
    field = Recipe.model_fields[key]
    names, metavar = flag(key), None
    # Values stay text, so that the recipe checks flags and files alike and with the same messages.
    kind: Any = list[str] if key in _REPEATABLE else str
    if field.annotation is bool:
        kind, names = bool, f"{names}/--no-{names[2:]}"
    elif get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    else:
        metavar = (
            "N" if field.metadata and any(hasattr(x, "ge") or hasattr(x, "gt") for x in field.metadata) else "TEXT"
        )
    default = "" if field.default is None or field.default is False else f" Default: {field.default}."
    option = typer.Option(
        names, help=f"{field.description}{default}", metavar=metavar, rich_help_panel=field.title, show_default=False
    )
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def recipe_flags(*keys: str) -> Callable[[Command], Command]:
    """The command's `overrides` parameter receives the flags that the user gave, and no others."""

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
