"""Compiles the C kernels with zig, which pip installs, so that no system needs a compiler of its own.

pip runs the hook below when it installs a checkout. As a script, `wheels [TAG...]` builds the wheels of all platforms
into dist, or those with tags such as win_amd64.
"""

import os
import platform
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).resolve().parent
BUILDS = runpy.run_path(str(ROOT / "src/anytune/kernels/cpu/builds.py"))
# No -ffast-math: an overflow must stay visible as inf or NaN.
_FLAGS = (
    *("-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"),
    *("-fPIC", "-fvisibility=hidden", "-Wno-psabi"),
)


class Target(NamedTuple):
    system: str
    architecture: str
    # zig's name of the system, with the oldest release that torch's own wheels run on.
    abi: str
    tag: str


TARGETS = (
    Target("Linux", "x86_64", "linux-gnu.2.28", "manylinux_2_28_x86_64"),
    Target("Linux", "aarch64", "linux-gnu.2.28", "manylinux_2_28_aarch64"),
    Target("Windows", "x86_64", "windows-gnu", "win_amd64"),
    Target("Darwin", "aarch64", "macos.11.0", "macosx_11_0_arm64"),
)


def own_target() -> Target | None:
    machine = platform.machine().lower()
    own = platform.system(), {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return next((target for target in TARGETS if target[:2] == own), None)


def compile_library(target: Target, instructions: str, element: str, out: Path, sources: Path) -> None:
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{target.architecture}-{target.abi}", "-O3", "-g0"]
    flags = [*_FLAGS, f"-mcpu={BUILDS['INSTRUCTION_SETS'][target.architecture][instructions]}"]
    flags += [f"-DELEMENT_{element.upper()}", *["-mprefer-vector-width=512"] * (instructions == "AVX512")]
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        objects = {source: Path(folder, f"{source.stem}.o") for source in sorted(sources.glob("*.c"))}
        for source, built in objects.items():
            subprocess.run([*zig, *flags, "-c", source, "-o", built], check=True)
        # The linker is told no CPU, or zig would build its C runtime for each, which takes minutes on Windows.
        subprocess.run([*zig, "-shared", *objects.values(), "-o", Path(folder, out.name)], check=True)
        Path(folder, out.name).replace(out)


def compile_kernels(target: Target, folder: Path, sources: Path = BUILDS["SOURCES"]) -> list[Path]:
    """Make `folder` hold the target's libraries, and no others."""
    wanted = {
        folder / BUILDS["library_name"](target.system, instructions, element, sources): (instructions, element)
        for element in BUILDS["ELEMENTS"]
        for instructions in BUILDS["INSTRUCTION_SETS"][target.architecture]
    }
    folder.mkdir(parents=True, exist_ok=True)
    for stale in set(folder.glob("*-*.*")) - set(wanted):
        stale.unlink()
    missing = [path for path in wanted if not path.exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: compile_library(target, *wanted[path], path, sources), missing))
    return list(wanted)


class KernelsHook(BuildHookInterface):
    """Puts the kernels into a wheel. On a platform without a target, the wheel is pure Python."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._work = tempfile.TemporaryDirectory()
        if (target := self.config.get("target") or own_target()) is None:
            return
        if version == "editable":
            compile_kernels(target, BUILDS["LIBRARIES"])
            return
        inside = BUILDS["LIBRARIES"].relative_to(ROOT / "src")
        for library in compile_kernels(target, Path(self._work.name)):
            build_data["force_include"][str(library)] = (inside / library.name).as_posix()
        build_data.update(pure_python=False, tag=f"py3-none-{target.tag}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._work.cleanup()


def build_wheel(target: Target, folder: Path) -> Path:
    builder = WheelBuilder(str(ROOT))
    builder.config.hook_config["custom"]["target"] = target
    return Path(next(builder.build(directory=str(folder), versions=["standard"])))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["wheels", *tags] if set(tags) <= (by_tag := {each.tag: each for each in TARGETS}).keys():
            for tag in tags or by_tag:
                print(build_wheel(by_tag[tag], ROOT / "dist"), flush=True)
        case _:
            sys.exit(__doc__)
