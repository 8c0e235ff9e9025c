"""The export command."""

from typing import Annotated, Any

import typer

from anytune.cli.flags import recipe_flags
from anytune.exports.options import KINDS, LOADING_KEYS, Options
from anytune.hardware.host import collector_paused, shell_line
from anytune.notices import printable

_QUANT_HELP = (
    "The weights' type. For merged: bf16, f16 or f32; the base's by default. For gguf also q8_0, q4_k_m and others."
)
_BASE_HELP = "Use this model's own weights as the base, even for QLoRA. For gguf-adapter, it may be a GGUF file."
_OVERWRITE_HELP = "Replace the export that is in that folder, and with --push the files in that repository."


@recipe_flags(*LOADING_KEYS)
def export(
    overrides: dict[str, Any],
    run_or_adapter: Annotated[str, typer.Argument(help="A run or a PEFT adapter folder. For gguf, also a model.")],
    to: Annotated[str, typer.Option(metavar="|".join(KINDS), help="The kind of export.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    quant: Annotated[str | None, typer.Option(metavar="TYPE", help=_QUANT_HELP)] = None,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help=_BASE_HELP)] = None,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Upload the export to this Hub repository. A new one is private.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE_HELP)] = False,
) -> None:
    """Write a trained model for transformers, vLLM, llama.cpp or Ollama, read it back and verify it."""
    from anytune.exports.destination import Destination

    options = Options(run_or_adapter, to, out, quant, base, push, overrides)
    destination = Destination(out, overwrite)
    with collector_paused():
        from anytune.exports import job
        from anytune.exports.card import describe_agreement

    done = job.export(options, destination)
    figures, unverified = describe_agreement(done.written.agreement), done.written.unverified
    lines = [f"Exported to {done.path}"]
    lines.append(f"The weights match ({figures}), but {unverified}." if unverified else f"Verified: {figures}.")
    if done.address is not None:
        lines.append(f"Uploaded to {done.address}")
    lines += [f"\n{purpose}:\n  {shell_line(command)}" for purpose, command in done.written.commands]
    print(printable("\n".join(lines)))
