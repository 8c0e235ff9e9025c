"""Tells whose file a recipe is, and reads it with that trainer's reader."""

from collections.abc import Mapping, Sequence
from typing import Any

from anytune.recipe.foreign import axolotl, torchtune
from anytune.recipe.foreign.document import COMPONENT, Document, edit
from anytune.recipe.foreign.interpolation import interpolate
from anytune.recipe.foreign.translation import Translation


def translate(
    trainer: str, document: Document, edits: Sequence[str], flags: Mapping[str, Any], refuses: bool = True
) -> Translation:
    """Without `refuses`, the keys that cannot be honoured are passed over."""
    edit(document, edits)
    if trainer == "torchtune":
        document, variables = interpolate(document)
        torchtune.translate(read := Translation(trainer, document, flags))
        # What a component holds is its argument, whoever else refers to it.
        own = [key for key in sorted(variables) if not read.has(f"{key.partition('.')[0]}.{COMPONENT}")]
        read.unused("these serve only in ${...}", *own)
    else:
        axolotl.translate(read := Translation(trainer, document, flags))
    if refuses:
        read.finish()
    return read
