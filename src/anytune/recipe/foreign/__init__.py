"""Reads the recipe files of torchtune and Axolotl. Nothing that such a file names is imported or run."""

from collections.abc import Mapping, Sequence
from typing import Any

from anytune.recipe.foreign import axolotl, torchtune
from anytune.recipe.foreign.document import COMPONENT, Document, edit, interpolate
from anytune.recipe.foreign.translation import Translation


def translate(trainer: str, document: Document, edits: Sequence[str], flags: Mapping[str, Any]) -> Translation:
    """Apply the edits, and turn the file's keys into anytune's. The caller decides whether to `raise_refusals`."""
    edit(document, edits)
    if trainer == "Axolotl":
        file = Translation(trainer, document, flags)
        axolotl.translate(file)
        return file
    document, referenced = interpolate(document)
    file = Translation(trainer, document, flags)
    torchtune.translate(file)
    # A key inside a component is that component's argument, even if a reference names it too.
    variables = [key for key in sorted(referenced) if not file.has(f"{key.partition('.')[0]}.{COMPONENT}")]
    file.unused("these serve only in ${...}", *variables)
    return file
