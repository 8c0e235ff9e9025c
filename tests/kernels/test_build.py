"""The libraries of C kernels: how they are built, shipped and chosen."""

import dataclasses
import re
import shutil
import zipfile

import pytest
import torch

import hatch_build
from anytune.hardware.selection import named_device
from anytune.kernels.cpu import builds, library


@pytest.mark.parametrize(
    ("architecture", "features", "expected"),
    [
        ("AVX512", ["avx512_vnni"], ("AVX512", True)),
        ("AVX512", ["avx_vnni"], ("AVX512", False)),
        ("AVX2", ["avx_vnni"], ("AVX2", True)),
        ("AVX2", ["avx512_vnni"], ("AVX2", False)),
        ("DEFAULT", ["sse2"], ("DEFAULT", False)),
        ("SVE256", ["neon"], ("DEFAULT", False)),
    ],
    ids=str,
)
def test_the_instruction_set_that_a_cpu_gets(monkeypatch, architecture, features, expected):
    cpu = dataclasses.replace(named_device("cpu-avx2"), architecture=architecture, features=frozenset(features))
    monkeypatch.setattr(library, "describe", lambda _: cpu)
    assert library.instruction_set() == expected


def test_a_library_of_other_sources_is_never_loaded(tmp_path, monkeypatch):
    sources = shutil.copytree(builds.SOURCES, tmp_path / "csrc")
    monkeypatch.setattr(library, "library_name", lambda *build: builds.library_name(*build, sources))
    assert not isinstance(library._load.__wrapped__(torch.float32), str)
    (sources / "vector.h").write_bytes(b"\n" + (sources / "vector.h").read_bytes())
    assert "install anytune again" in library._load.__wrapped__(torch.float32)


def test_threads_start_in_one_place():
    starts = re.compile(r"pragma omp (?!simd)|\bomp[._]|pthread|torch_parallel_for")
    assert [path.name for path in builds.SOURCES.iterdir() if starts.search(path.read_text())] == ["threads.c"]


@pytest.mark.full
@pytest.mark.parametrize("target", hatch_build.TARGETS, ids=lambda target: target.tag)
def test_each_platforms_wheel_exports_every_kernel_and_needs_only_the_system(tmp_path, target):
    import lief

    marked = (re.findall(r"(?m)^EXPORTED \w+ (\w+)", path.read_text()) for path in builds.SOURCES.glob("*.c"))
    kernels = set().union(*marked)
    matmuls = {"matmul", "outer_products", "grouped_matmul", "grouped_outer"}
    matmuls |= {"project", "project_few", "prepack_and_project", "project_prepacked"}
    wheel = hatch_build.build_wheel(target, tmp_path)
    assert wheel.name.endswith(f"-py3-none-{target.tag}.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    folder, sets = tmp_path / "anytune/kernels/cpu", builds.INSTRUCTION_SETS[target.architecture]
    assert len(list((folder / "lib").iterdir())) == 2 * len(sets)
    for instructions in sets:
        for element, expected in (("fp32", kernels), ("bf16", kernels - matmuls)):
            name = builds.library_name(target.system, instructions, element, folder / "csrc")
            binary = lief.parse(folder / "lib" / name)
            # Mach-O puts an underscore before each name, and its linker adds two names of its own.
            exported = {function.name.removeprefix("_") for function in binary.exported_functions}
            assert exported - {"_mh_dylib_header", "__dso_handle"} == expected
            # An Arm Mac loads no library without one.
            assert target.system != "Darwin" or binary.has_code_signature
            needed = [getattr(each, "name", each) for each in binary.libraries]
            system = r"lib[cm]\.so|libpthread|ld-linux|libSystem|(?i:kernel32|api-ms-win-crt)|" + re.escape(name)
            assert needed and all(re.search(system, each) for each in needed), needed
