"""The builds of the C kernels, and their files' names. The script that compiles them runs this without torch."""

import hashlib
from pathlib import Path

SOURCES, LIBRARIES = Path(__file__).parent / "csrc", Path(__file__).parent / "lib"
ELEMENTS = ("fp32", "bf16")
# For each architecture, its instruction sets by torch's names, with zig's name of a CPU that has no more than that.
INSTRUCTION_SETS = {
    "x86_64": {"DEFAULT": "x86_64", "AVX2": "x86_64_v3", "AVX512": "x86_64_v4"},
    "aarch64": {"DEFAULT": "baseline"},
}
_SUFFIXES = {"Windows": ".dll", "Darwin": ".dylib"}


def digest_of(sources: Path = SOURCES) -> str:
    # Paths sort otherwise on Windows, and their names do not.
    files = sorted(sources.glob("*.[ch]"), key=lambda file: file.name)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def library_name(system: str, instructions: str, element: str, sources: Path = SOURCES) -> str:
    """The name holds a digest of the sources, so that an edited checkout never loads what older sources made."""
    return f"{instructions.lower()}-{element}-{digest_of(sources)}{_SUFFIXES.get(system, '.so')}"
