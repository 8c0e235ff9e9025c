"""Builds an environment for Unsloth, which needs older libraries than anytune, around the same torch as this one's."""

import argparse
import subprocess
import sys
from importlib.metadata import Distribution, version
from pathlib import Path

from packaging.requirements import Requirement

_PACKAGES = ("unsloth", "unsloth_zoo")
# Text models need none of these, and some would replace a CPU build of torch.
_LEFT_OUT = {"torchvision", "xformers", "diffusers", "torchao"}


def requirements_of(folder: Path, package: str) -> list[str]:
    (metadata,) = folder.glob(f"[Ll]ib/**/site-packages/{package}-*.dist-info")
    listed = map(Requirement, Distribution.at(metadata).requires or [])
    return [
        f"{each.name}{each.specifier}"
        for each in listed
        if each.name not in {*_LEFT_OUT, *_PACKAGES} and (each.marker is None or each.marker.evaluate({"extra": ""}))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unsloth_env", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.epilog = "Other arguments go to pip, such as the --extra-index-url that has your build of torch."
    args, pip_flags = parser.parse_known_args()
    subprocess.run([sys.executable, "-m", "venv", args.folder], check=True)
    python = args.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    install = [str(python), "-m", "pip", "install", *pip_flags]
    subprocess.run([*install, "--no-deps", *_PACKAGES], check=True)
    needed = [each for package in _PACKAGES for each in requirements_of(args.folder, package)]
    subprocess.run([*install, f"torch=={version('torch')}", *needed], check=True)
    print(f"Race with: --unsloth {python}")


if __name__ == "__main__":
    main()
