"""What torch would report of some well-known devices, for `--as`."""

from anytune.hardware.report import Report


def _nvidia(name: str, gib: int, architecture: str, shared_kib: int, system: str = "Linux") -> Report:
    # torch's Windows builds leave flash attention out.
    features = frozenset({"flash"} if system == "Linux" else ())
    return Report("cuda", f"NVIDIA {name}", gib << 30, architecture, system, 32, 1024, shared_kib << 10, features)


def _amd(name: str, gib: int, architecture: str, warp_size: int, shared_kib: int = 64) -> Report:
    features = frozenset({"rocm", "flash"})
    return Report("cuda", f"AMD {name}", gib << 30, architecture, "Linux", warp_size, 1024, shared_kib << 10, features)


PROFILES = {
    "v100-16gb": _nvidia("V100", 16, "sm_70", 96),
    "v100-32gb": _nvidia("V100", 32, "sm_70", 96),
    "t4": _nvidia("T4", 15, "sm_75", 64),
    "a100-40gb": _nvidia("A100", 40, "sm_80", 163),
    "a100-80gb": _nvidia("A100", 80, "sm_80", 163),
    "rtx3090": _nvidia("GeForce RTX 3090", 24, "sm_86", 99),
    "rtx4090": _nvidia("GeForce RTX 4090", 24, "sm_89", 99),
    "rtx4090-windows": _nvidia("GeForce RTX 4090", 24, "sm_89", 99, "Windows"),
    "h100": _nvidia("H100", 80, "sm_90", 227),
    "b200": _nvidia("B200", 179, "sm_100", 227),
    "rtx5090": _nvidia("GeForce RTX 5090", 32, "sm_120", 99),
    # Each of an MI250X's two dies is a device of its own.
    "mi250x": _amd("Instinct MI250X", 64, "gfx90a", 64),
    "mi300x": _amd("Instinct MI300X", 192, "gfx942", 64),
    "mi355x": _amd("Instinct MI355X", 288, "gfx950", 64, shared_kib=160),
    "rx6600": _amd("Radeon RX 6600", 8, "gfx1032", 32),
    "rx7900xt": _amd("Radeon RX 7900 XT", 20, "gfx1100", 32),
    "rx9070": _amd("Radeon RX 9070", 16, "gfx1201", 32),
    # macOS lets the GPU have about two thirds of 16 GiB.
    "apple-m2": Report("mps", "Apple M2", 10 << 30, "macOS 14", "Darwin", features=frozenset({"bf16"})),
    "arc-b580": Report(
        "xpu", "Intel Arc B580", 12 << 30, "Xe", "Linux", 32, 1024, 64 << 10, frozenset({"matrix units"})
    ),
    "cpu-avx2": Report("cpu", "x86 CPU", 16 << 30, "AVX2", features=frozenset({"avx2", "onednn"})),
}
