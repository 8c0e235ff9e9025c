"""Recipes for common jobs. Each is a YAML file here, whose first line says what it is for."""

from pathlib import Path


def builtin_recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}


def purpose(file: Path) -> str:
    return file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
