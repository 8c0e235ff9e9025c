"""Sets up this checkout in .venv, then runs something there. It needs only Python.

python start.py demo     any anytune command, with its flags
python start.py test     the quick tests, in parallel; or with further arguments, pytest with those
python start.py lint     ruff, mypy and import-linter
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = PROGRAMS / ("python.exe" if sys.platform == "win32" else "python")
TORCH = "torch==2.13.0"
# What that torch's GPU builds bring. Tests need it beside a CPU build too, for its interpreter and compiler.
TRITON = "triton==3.7.*; sys_platform == 'linux'"
IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def install(*requirements: str) -> None:
    # A moved checkout or a changed dependency installs again.
    wanted = repr((ROOT, requirements, (ROOT / "pyproject.toml").read_bytes()))
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(wanted.encode()).hexdigest()[:16]}"
    if stamp.exists() and PYTHON.exists():
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", file=sys.stderr, flush=True)
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=sys.platform != "win32")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, *requirements], cwd=ROOT, stdout=sys.stderr):
        sys.exit("Error: pip could not install the requirements; its message is above.")
    stamp.touch()


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python meets)
        sys.exit(f"Error: anytune needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] not in ("test", "lint"):
        install(TORCH, "--editable", ".")
        if sys.platform != "win32":
            # A scheduler's signal then reaches the trainer itself.
            os.execv(PYTHON, [PYTHON, "-m", "anytune", *arguments])
        return run([PYTHON, "-m", "anytune", *arguments])
    install(TORCH, TRITON, "--editable", ".[test,lint]")
    if arguments[0] == "test":
        return run([PYTHON, "-m", "pytest", *(arguments[1:] or IN_PARALLEL)], ROOT)
    return max(run([PROGRAMS / program, *flags], ROOT) for program, *flags in LINTERS)


def run(command: list, folder: "Path | None" = None) -> int:
    process = subprocess.Popen(command, cwd=folder)
    while True:
        try:
            # A signal's number comes back negative.
            return abs(process.wait())
        except KeyboardInterrupt:
            continue  # The program got Ctrl-C too, and may be saving its work.


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
