"""Makes a recipe from a YAML file (built in, the user's or another trainer's) and overrides, and writes one as YAML."""

import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import ValidationError

from anytune.errors import InputError, did_you_mean
from anytune.notices import notify
from anytune.recipe import CODE_KEYS
from anytune.recipe.functions import names_file, names_in
from anytune.recipe.mixing import as_written, parse_entry
from anytune.recipe.objectives import LOSS_KEYS, OBJECTIVES
from anytune.recipe.schema import Recipe, flag
from anytune.recipe.synonyms import our_key, refuse_unknown, refuse_unreadable_kinds
from anytune.recipe.yaml_text import AliasError, compose, repeated_keys

if TYPE_CHECKING:
    from anytune.recipe.foreign.translation import Translation

# Permissions that a user gives to one command, and that a saved recipe must not give again.
_NOT_SAVED = {"resume", "overwrite", "trust_remote_code"}
# Keys whose values stay text, whatever YAML would make of them.
_TEXT_KEYS = {
    *("model", "revision", "system", "out", "init_adapter", "data", "eval_data", "split", "subset", "chat_template"),
    *("eos_token", "encoding", "wandb_project", "wandb_entity", "wandb_name", "teacher", "save_rollouts"),
}
_AXOLOTL_KEYS = {"base_model", "datasets", "lora_r", "micro_batch_size", "sequence_len"}


def make_recipe(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any], edits: Sequence[str] = ()) -> Recipe:
    """The recipe that a file and its overrides give. `file` may also be a built-in recipe's name.

    `edits`, such as "model.lora_rank=16", change another trainer's file as that trainer's command line does.
    """
    if file is not None and re.match(r"[\w.]+=", str(file)) and not os.path.lexists(file):
        file, edits = None, [str(file), *edits]
    if file is None:
        _refuse_edits(edits)
        return checked_recipe({}, overrides, {})
    path = _locate(file)
    root = _read_tree(path)
    if (trainer := _trainer_of(root)) is None:
        refuse_unreadable_kinds(str(path), dict.fromkeys(str(key.value) for key, _ in root.value))
        _refuse_edits(edits)
        values = _own_values(path, root)
        if path in builtin_recipes().values() and overrides.get("init_adapter") and overrides.get("inherit", True):
            # A built-in recipe's model is only a suggestion, and the adapter names its own base.
            del values["model"]
        return checked_recipe(values, overrides, {})
    # Axolotl takes a repeated key's last value, and torchtune refuses the file.
    if trainer == "torchtune":
        _refuse_repeats(path, root)
    translation = _translate(trainer, path, root, edits, overrides)
    translation.raise_refusals()
    recipe = checked_recipe(dict(translation.values), overrides, translation.origins)
    translation.report(str(path), recipe.model_fields_set)
    if repeated := dict.fromkeys(str(key.value) for key in repeated_keys(root)):
        notify(f"these are set twice, and as in Axolotl the last value counts: {', '.join(repeated)}.")
    return recipe


def borrowed_values(file: str | os.PathLike[str], flags: Mapping[str, Any], edits: Sequence[str]) -> dict[str, Any]:
    """The values of a built-in recipe or another trainer's file, skipping keys that `make_recipe` would refuse.

    Any other file gives no values.
    """
    if not (str(file) in builtin_recipes() or os.path.isfile(Path(file).expanduser())):  # noqa: PTH113 (it never raises)
        return {}
    path = _locate(file)
    root = _read_tree(path)
    if trainer := _trainer_of(root):
        return _translate(trainer, path, root, edits, flags).values
    return _own_values(path, root) if path in builtin_recipes().values() and not edits else {}


def builtin_recipes() -> dict[str, Path]:
    """The files of the recipes for common jobs, by name."""
    return {file.stem: file for file in sorted(Path(__file__).with_name("builtin").glob("*.yaml"))}


def builtin_purposes() -> dict[str, str]:
    """What each built-in recipe is for, from the comment on its first line."""
    texts = {name: file.read_text(encoding="utf-8") for name, file in builtin_recipes().items()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}


def _locate(file: str | os.PathLike[str]) -> Path:
    """The recipe's path. A file wins over the built-in recipe of the same name."""
    path, named = Path(file).expanduser(), builtin_recipes()
    if str(file) in named and not path.is_file():
        return named[str(file)]
    if re.fullmatch(r"[\w-]+", str(file)) and not os.path.lexists(path):
        hint = did_you_mean(str(file), named)
        raise InputError(f"Recipe '{file}' is neither a file nor one of {', '.join(named)}.{hint}")
    return path


def _trainer_of(root: yaml.MappingNode) -> str | None:
    """The name of the other trainer whose file this is, or None for a recipe of anytune."""
    sections = [node for _, node in root.value if isinstance(node, yaml.MappingNode)]
    if any(key.value == "_component_" for section in sections for key, _ in section.value):
        return "torchtune"
    keys = {str(key.value) for key, _ in root.value}
    # A recipe of ours in which someone has used Axolotl's names gets suggestions instead.
    is_ours = not keys.isdisjoint(("model", "data")) and not {"base_model", "datasets"} <= keys
    return "Axolotl" if not is_ours and ("base_model" in keys or len(keys & _AXOLOTL_KEYS) > 1) else None


def _translate(
    trainer: str, path: Path, root: yaml.MappingNode, edits: Sequence[str], flags: Mapping[str, Any]
) -> "Translation":
    # Imported late, so that anytune's own recipes do not wait for the other trainers' tables.
    from anytune.recipe.foreign import translate
    from anytune.recipe.foreign.document import construct

    with _explaining_errors(path):
        document = construct(root)
    return translate(trainer, document, edits, flags)


def _refuse_edits(edits: Sequence[str]) -> None:
    if edits:
        key, _, value = edits[0].partition("=")
        key = our_key(key) or key
        instead = f"{flag(key)} {value}" if key in Recipe.model_fields else "flags"
        raise InputError(f"'{edits[0]}' would change a torchtune or Axolotl file, and there is none. Pass {instead}.")


def checked_recipe(values: dict[str, Any], overrides: Mapping[str, Any], origins: Mapping[str, str]) -> Recipe:
    """Validate a file's values with their overrides. `origins` has another trainer's names for keys, for messages."""
    # These pairs say one thing in two ways, so an override of either replaces the file's choice.
    for pair in (("eval_data", "eval_split"), ("warmup_ratio", "warmup_steps")):
        if any(overrides.get(key) is not None for key in pair):
            values = {key: value for key, value in values.items() if key not in pair}
    if overrides.get("epochs") is not None:
        values = {key: value for key, value in values.items() if key != "min_steps"}
    if overrides.get("resume") or overrides.get("overwrite"):
        values = {key: value for key, value in values.items() if key not in ("resume", "overwrite")}
    # The file's keys for its loss belong to its own objective.
    if traits := OBJECTIVES.get(str(overrides.get("objective"))):
        values = {key: value for key, value in values.items() if key in traits.keys or key not in LOSS_KEYS}
    # The file's weights belong to its own rewards, which may have to be given again.
    if "reward" in overrides and names_in(overrides["reward"]) != names_in(values.get("reward")):
        values.pop("reward_weights", None)
    refuse_untrusted_code(values, overrides)
    # A saved commit belongs to the saved model.
    if "model" in values and overrides.get("model", values["model"]) != values["model"]:
        values.pop("revision", None)
    values.update(overrides)
    refuse_unknown(values)
    try:
        return Recipe(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not problem["loc"]:
            raise InputError(f"{cause}.") from None
        key = str(problem["loc"][0])
        if origins.get(key, key) != key and key not in overrides:
            key += f" (from {origins[key]})"
        raise InputError(f"{key} is {reprlib.repr(problem['input'])}, but {cause}.") from None


def refuse_untrusted_code(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """A recipe file may come from anyone, so only the command can allow the code that its `values` name."""
    for key in (key for key in CODE_KEYS if key not in overrides and not overrides.get("trust_remote_code")):
        entries = values.get(key)
        if entry := next(filter(names_file, entries if isinstance(entries, list) else [entries]), None):
            raise InputError(
                f"The recipe's {key} would run the code in '{entry}'. "
                f"If you trust that file, pass --trust-remote-code, or give it with {flag(key)}."
            )


def require(recipe: Recipe, *keys: str) -> None:
    """Raise `InputError` if any of these keys is not set."""
    if missing := [key for key in keys if getattr(recipe, key) is None]:
        raise InputError(f"Missing {' and '.join(missing)}: pass {' and '.join(map(flag, missing))}, or a recipe.")


def require_to_start(recipe: Recipe, *keys: str) -> None:
    """Require these keys and `model`, which may be left out if `init_adapter` can name the base."""
    if recipe.init_adapter is None:
        keys = ("model", *keys)
    require(recipe, *keys)


def read_yaml(path: Path) -> dict[str, Any]:
    """The values in one of anytune's own recipe files, not yet validated."""
    return _own_values(path, _read_tree(path))


def _read_tree(path: Path) -> yaml.MappingNode:
    with _explaining_errors(path):
        root = compose(path.read_bytes())
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"Recipe '{path}' should be YAML with one 'key: value' on each line.")
    return root


def _refuse_repeats(path: Path, root: yaml.MappingNode) -> None:
    for key in repeated_keys(root):
        raise InputError(f"Recipe '{path}', line {key.start_mark.line + 1}: '{key.value}' is set twice. Keep one.")


def _own_values(path: Path, root: yaml.MappingNode) -> dict[str, Any]:
    _refuse_repeats(path, root)
    loader = yaml.SafeLoader("")
    values: dict[str, Any] = {}
    for key_node, node in root.value:
        key = str(key_node.value)
        # YAML would read the folder 2024-05-01 as a date, and the commit 0123456 as an octal number.
        is_text = key in _TEXT_KEYS and isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        with _explaining_errors(path):
            values[key] = node.value if is_text else loader.construct_object(node, deep=True)
        # In a file, a mapping with a path is never a row, so a key that is unknown there is a mistake.
        for entry in (
            (values[key] if isinstance(values[key], list) else [values[key]]) if key in ("data", "eval_data") else ()
        ):
            try:
                parse_entry(entry, may_be_row=False)
            except ValueError as error:
                raise InputError(f"Recipe '{path}': in {key}, {error}.") from None
    return values


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Recipe '{path}' cannot be read: {error.strerror}.") from error
    except AliasError as error:
        raise InputError(f"Recipe '{path}' is too large: {error}. Write out the values that it needs.") from error
    except RecursionError as error:
        raise InputError(f"Recipe '{path}' is nested too deeply to be a recipe.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"Recipe '{path}'{line}: not valid YAML ({error.problem}).") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"Recipe '{path}' is not YAML in UTF-8 or UTF-16. Save it as UTF-8.") from error


def plain_values(recipe: Recipe) -> dict[str, Any]:
    """Every key's value, as a recipe file would give it."""
    values = {key: getattr(recipe, key) for key in Recipe.model_fields}
    for key in ("data", "eval_data"):
        values[key] = values[key] and tuple(map(as_written, values[key]))
        if values[key] is not None and len(values[key]) == 1:
            (values[key],) = values[key]
    return values


def to_yaml(recipe: Recipe) -> str:
    values = {key: value for key, value in plain_values(recipe).items() if key not in _NOT_SAVED}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
