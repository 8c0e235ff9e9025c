"""Recipes from YAML and overrides, and back to YAML."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from anytune.errors import InputError, did_you_mean
from anytune.recipe.schema import Recipe

# Permissions that a user gives to one command, and that a saved recipe must not give again.
_NOT_SAVED = {"resume", "overwrite", "trust_remote_code"}
_TEXT_KEYS = {
    "model",
    "revision",
    "system",
    "out",
    "init_adapter",
    "data",
    "eval_data",
    "split",
    "subset",
    "chat_template",
}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def make_recipe(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Recipe:
    values = {} if file is None else read_yaml(Path(file).expanduser())
    # These pairs say one thing in two ways, so an override of either replaces the file's choice.
    for pair in (("eval_data", "eval_split"), ("warmup_ratio", "warmup_steps")):
        if any(overrides.get(key) is not None for key in pair):
            values = {key: value for key, value in values.items() if key not in pair}
    if overrides.get("resume") or overrides.get("overwrite"):
        values = {key: value for key, value in values.items() if key not in ("resume", "overwrite")}
    # A saved commit belongs to the saved model.
    if "model" in values and overrides.get("model", values["model"]) != values["model"]:
        values.pop("revision", None)
    values.update(overrides)
    for key in values:
        if key not in Recipe.model_fields:
            raise InputError(f"Unknown recipe key '{key}'.{did_you_mean(key, Recipe.model_fields)}")
    try:
        return Recipe(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not problem["loc"]:
            raise InputError(f"{cause}.") from None
        raise InputError(f"{problem['loc'][0]} is {reprlib.repr(problem['input'])}, but {cause}.") from None


def require(recipe: Recipe, *keys: str) -> None:
    if missing := [key for key in keys if getattr(recipe, key) is None]:
        raise InputError(f"Missing {' and '.join(missing)}: pass {' and '.join(map(flag, missing))}, or a recipe.")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        # From bytes, YAML finds UTF-8 or UTF-16 by itself.
        loader = yaml.SafeLoader(path.read_bytes())
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"Recipe '{path}' should be YAML with one 'key: value' on each line.")
        values: dict[str, Any] = {}
        for key_node, node in root.value:
            key = str(key_node.value)
            if key in values:
                raise InputError(f"Recipe '{path}', line {key_node.start_mark.line + 1}: '{key}' is set twice.")
            # YAML would read the folder 2024-05-01 as a date, and the commit 0123456 as an octal number.
            is_text = key in _TEXT_KEYS and isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
            values[key] = node.value if is_text else loader.construct_object(node, deep=True)
    except OSError as error:
        raise InputError(f"Recipe '{path}' cannot be read: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"Recipe '{path}'{line}: not valid YAML ({error.problem}).") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"Recipe '{path}' is not YAML in UTF-8 or UTF-16. Save it as UTF-8.") from error
    return values


def to_yaml(recipe: Recipe) -> str:
    values = {key: getattr(recipe, key) for key in Recipe.model_fields if key not in _NOT_SAVED}
    for key in ("data", "eval_data"):
        if values[key] is not None and len(values[key]) == 1:
            (values[key],) = values[key]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
