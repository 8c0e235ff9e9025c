"""Aliases and references that make a small file stand for an endless one."""

import pytest
import yaml

from anytune import InputError
from anytune.recipe import yaml_text
from anytune.recipe.files import read_yaml
from tests.recipe.theirs import AXOLOTL, TORCHTUNE


def nested(first, further, depth=12):
    """One flow mapping, in which each level names the one before ten times."""
    levels = (f"a{n + 1}: &a{n + 1} " + further.replace("ALL", ", ".join([f"*a{n}"] * 10)) for n in range(depth))
    return f"{{a0: &a0 {first}, {', '.join(levels)}}}"


BOMBS = {
    "lists": nested("[x]", "[ALL]"),
    "empty lists": nested("[]", "[ALL]"),
    "merges": nested("{x: 1}", "{<<: [ALL]}"),
    "keys": nested("[x]", "{? [ALL] : 1}"),
    "a long text": nested("x" * 10_000, "[ALL]", depth=3),
    "a circle": "&a {x: *a}",
}


@pytest.mark.parametrize("bomb", BOMBS.values(), ids=BOMBS)
def test_nested_aliases_are_refused_wherever_they_stand(resolve, tmp_path, bomb):
    for text, edits in (
        (f"{AXOLOTL}chat_template_kwargs: {bomb}", []),
        (f"{TORCHTUNE}log_this: {bomb}", []),
        (AXOLOTL, [f"chat_template_kwargs={bomb}"]),
        (f"template_args: {bomb}", []),
    ):
        with pytest.raises(InputError, match="is too large: its aliases"):
            resolve(text, *edits)
    with pytest.raises(InputError, match="its aliases"):
        read_yaml(tmp_path / "theirs.yaml")
    with pytest.raises(yaml.YAMLError, match="its aliases"):
        yaml_text.load(bomb)


def test_ordinary_anchors_are_read_as_yaml_reads_them(resolve):
    text = "template_args: {a: &a {x: [1, 2]}, b: {<<: *a, y: 3}}\nmodel: &name quay\nout: *name"
    assert yaml_text.load(text) == yaml.safe_load(text) and yaml_text.load("") is None
    recipe = resolve(text)
    assert (recipe["template_args"]["b"], recipe["out"]) == ({"x": [1, 2], "y": 3}, "quay")


def test_only_what_aliases_add_counts(monkeypatch):
    monkeypatch.setattr(yaml_text, "MOST_VALUES", 10)
    assert yaml_text.load(str([[n] for n in range(50)]))[-1] == [49]


def test_many_references_to_a_long_text_are_refused_before_they_are_joined(resolve):
    references = {"log_a": "x" * 9000, "log_b": "${log_a}" * 100, "log_c": ["${log_b}"] * 9}
    with pytest.raises(InputError, match="grows without bound"):
        resolve(TORCHTUNE + yaml.safe_dump(references))


def test_a_key_that_is_set_twice_counts_as_its_trainer_counts_it(resolve, capsys):
    assert resolve(AXOLOTL + "lora_r: 7")["rank"] == 7 and "set twice" in capsys.readouterr().err
    for text in (TORCHTUNE + "epochs: 5", "columns: {prompt: a, prompt: b}"):
        with pytest.raises(InputError, match="is set twice"):
            resolve(text)
