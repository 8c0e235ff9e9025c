"""The manual's links resolve, its commands parse, and it names everything that is public."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import anytune
from anytune.cli.commands import app
from anytune.recipe.schema import Recipe

ROOT = Path(__file__).parents[2]
PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in PATHS}
MANUAL = "\n".join(text for name, text in PAGES.items() if name not in ("CHANGELOG.md", "docs/architecture.md"))
COMMANDS = typer.main.get_command(app).commands


def without_code_blocks(text):
    return re.sub(r"(?ms)^```.*?^```", "", text)


def anchors_of(path):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", without_code_blocks(path.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_resolve(name):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(PAGES[name])):
        file, _, anchor = link.partition("#")
        target = (ROOT / name).parent / file if file else ROOT / name
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    assert [name for name in PAGES if name != "README.md" and f"({name})" not in PAGES["README.md"]] == []


def test_the_tests_and_benchmarks_that_the_manual_names_exist():
    paths = re.findall(r"\btests/[\w/.]*\w", MANUAL)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"python -m benchmarks\.(\w+)", MANUAL)]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_recipe_page_has_exactly_the_recipes_keys():
    first_cells = re.findall(r"(?m)^\| ([^|]+) \|", PAGES["docs/recipe.md"])
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == set(Recipe.model_fields)


def test_every_command_has_a_section():
    assert set(COMMANDS) <= anchors_of(ROOT / "docs" / "commands.md")


def test_every_flag_that_is_not_a_recipe_key_is_in_the_manual():
    options = [option for command in COMMANDS.values() for option in command.params]
    flags = {flag for option in options if option.name not in Recipe.model_fields for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("--")} <= set(re.findall(r"--[\w-]+", MANUAL))


def test_every_public_name_is_in_the_manual():
    names = set(anytune.__all__) - {"__version__"}
    assert names <= set(re.findall(r"(?:`|anytune\.)(\w+)", MANUAL))


def test_the_commands_in_code_blocks_parse():
    blocks = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", MANUAL)).replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:srun )?anytune (?!.*--help)([^>\n]+)", blocks)
    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        COMMANDS[name].make_context(name, arguments)
