"""Sets up this checkout in .venv, then runs something there. It needs only Python.

python start.py demo     any anytune command, with its flags
python start.py test     the quick tests, in parallel; or with further arguments, pytest with those
python start.py lint     ruff, mypy and import-linter
python start.py wheels   the wheels of all platforms, into dist
"""

import hashlib
import os
import runpy
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = PROGRAMS / ("python.exe" if sys.platform == "win32" else "python")
TORCH = "torch==2.13.0"
# The release of Triton that this torch was built for. Its GPU builds for Linux bring their own.
TRITON = "3.7.*"
IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def without_torch(module: str) -> dict:
    """The names of one of anytune's modules that need only Python."""
    return runpy.run_path(str(ROOT / "src" / "anytune" / module))


def pip_install(*requirements: str) -> int:
    command = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements]
    return subprocess.call(command, cwd=ROOT, stdout=sys.stderr)


def is_installed(pattern: str) -> bool:
    return any(Path(sysconfig.get_path("purelib", "venv", {"base": ENVIRONMENT})).glob(pattern))


def install_torch(backend: str) -> None:
    """Install that build of torch from its makers' index. If that fails, pip later takes its default build."""
    print(f"torch gets its '{backend}' build. For another, set UV_TORCH_BACKEND first.", file=sys.stderr, flush=True)
    uv = [PYTHON, "-m", "uv", "pip", "install", "--quiet", "--python", PYTHON, "--torch-backend", backend, TORCH]
    if pip_install("uv") or subprocess.call(uv, stdout=sys.stderr):
        print(
            f"Note: torch's '{backend}' build could not be fetched, so pip's default build is installed. "
            "'python start.py doctor' says whether that suits this machine.",
            file=sys.stderr,
            flush=True,
        )


def requirements_for(vendor: "str | None", extras: list[str]) -> list[str]:
    requirements = [TORCH]
    if vendor == "NVIDIA" and sys.platform == "win32":
        requirements.append(f"triton-windows=={TRITON}")
    if sys.platform == "linux" and "test" in extras and not is_installed("triton"):
        # Beside a CPU build of torch, tests use its interpreter and its compiler.
        requirements.append(f"triton=={TRITON}")
    if vendor == "NVIDIA" or (vendor and sys.platform == "linux"):
        extras = [*extras, "fla"]
    return [*requirements, "--editable", f".[{','.join(extras)}]" if extras else "."]


def install(*extras: str) -> None:
    # A moved checkout or a changed dependency installs again, and so does a change to the C kernels.
    wanted = repr((ROOT, TORCH, extras, (ROOT / "pyproject.toml").read_bytes()))
    stamp, built = ENVIRONMENT / f"installed-{hashlib.sha256(wanted.encode()).hexdigest()[:16]}", ENVIRONMENT / "built"
    sources = without_torch("kernels/cpu/builds.py")["digest_of"]().encode()
    if stamp.exists() and PYTHON.exists() and built.exists() and built.read_bytes() == sources:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", file=sys.stderr, flush=True)
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=sys.platform != "win32")
    machine = without_torch("hardware/installation.py")
    vendor = next(iter(machine["gpu_vendors"]()), None)
    # macOS has only one build, which is pip's default.
    if sys.platform != "darwin" and not is_installed(TORCH.replace("==", "-") + "*.dist-info"):
        install_torch(os.environ.get("UV_TORCH_BACKEND") or machine["torch_backend"](vendor))
    if pip_install(*requirements_for(vendor, list(extras))):
        sys.exit("Error: pip could not install the requirements; its message is above.")
    stamp.touch()
    built.write_bytes(sources)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python meets)
        sys.exit(f"Error: anytune needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] not in ("test", "lint", "wheels"):
        install(*["serve"] * (arguments[0] == "serve" or "--json-schema" in arguments))
        if sys.platform != "win32":
            # A scheduler's signal then reaches the trainer itself.
            os.execv(PYTHON, [PYTHON, "-m", "anytune", *arguments])
        return run([PYTHON, "-m", "anytune", *arguments])
    install("test", "lint")
    if arguments[0] == "test":
        return run([PYTHON, "-m", "pytest", *(arguments[1:] or IN_PARALLEL)], ROOT)
    if arguments[0] == "wheels":
        return run([PYTHON, "hatch_build.py", *arguments], ROOT)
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
