"""Describes the user's functions to the model, as the tool definitions that chat templates take."""

from typing import Any

from transformers.utils import get_json_schema

from anytune.errors import InputError, first_line
from anytune.recipe.functions import load_tools
from anytune.recipe.schema import Recipe


def tool_definitions(recipe: Recipe) -> tuple[dict[str, Any], ...]:
    definitions = []
    for name, function in load_tools(recipe.tools, recipe.reward or ()).items() if recipe.tools else ():
        try:
            definitions.append(get_json_schema(function))
        except Exception as error:  # transformers' errors for a docstring and for type hints share no other class.
            cause = first_line(error).rstrip("!")
            raise InputError(
                f"Tool '{name}' cannot be described to the model: {cause}. A tool needs type hints, and a "
                "docstring with a line for each argument under 'Args:'. A helper's name should start with '_'."
            ) from error
    return tuple(definitions)
