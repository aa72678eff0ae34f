"""Detection of the host's instruction set, cache sizes and usable core count."""

import ctypes
import math
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import psutil

from quantlane.errors import DeviceError
from quantlane.lang.cpu.targets import (
    Amx,
    Avx2,
    Avx512,
    Avx512Bw,
    Avx512Vbmi,
    AvxVnni,
    Cpu,
    I8mm,
    Neon,
    Zen,
)

_AVX2_FEATURES = {"avx2", "fma", "f16c"}
_AVX512BW_FEATURES = _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_FEATURES = _AVX512BW_FEATURES | {"avx512vnni"}
_VBMI_FEATURES = _AVX512_FEATURES | {"avx512vbmi", "gfni"}
# In priority order. LLVM aborts the process on an unsupported instruction, so each entry lists
# every CPU feature that its primitives require.
INSTRUCTION_SETS: dict[str, tuple[Cpu, set[str]]] = {
    "amx": (Amx(), _VBMI_FEATURES | {"avx512bf16", "amx-tile", "amx-bf16"}),
    "avx512vbmi": (Avx512Vbmi(), _VBMI_FEATURES),
    "avx512": (Avx512(), _AVX512_FEATURES),
    "avxvnni": (AvxVnni(), _AVX2_FEATURES | {"avxvnni"}),
    "avx512bw": (Avx512Bw(), _AVX512BW_FEATURES),
    "avx2": (Avx2(), _AVX2_FEATURES),
    "i8mm": (I8mm(), {"neon", "dotprod", "i8mm"}),
    "neon": (Neon(), {"neon", "dotprod"}),
    "generic": (Cpu(), set()),
    # For tests: the tile sizes of AVX-512 and NEON, with portable instructions.
    "generic16": (Cpu(lanes=16, register_count=32), set()),
    "generic4": (Cpu(lanes=4, register_count=32), set()),
}


class Processor(NamedTuple):
    instruction_set: str
    target: Cpu
    model: str  # LLVM's CPU name, which selects the instruction scheduling model
    features: str


def detect_processor() -> Processor:
    """Select the best supported instruction set, unless QUANTLANE_CPU names a different set."""
    features = _detect_features()
    supported_features = {feature for feature, is_supported in features.items() if is_supported}
    supported_sets = [
        name
        for name, (_, required_features) in INSTRUCTION_SETS.items()
        if required_features <= supported_features
    ]
    name = os.environ.get("QUANTLANE_CPU") or supported_sets[0]
    if name not in supported_sets:
        raise DeviceError(
            f"QUANTLANE_CPU is {name!r}, but this CPU supports {', '.join(supported_sets)}"
        )
    target = INSTRUCTION_SETS[name][0]
    if name == "avx512vbmi" and "sse4a" in supported_features:  # sse4a identifies AMD
        target = Zen()
    if name == "generic" != supported_sets[0]:  # explicit override: target the baseline CPU
        return Processor(name, target, "", "")
    if name != supported_sets[0] and not isinstance(target, Avx512Bw):
        features |= {feature: False for feature in features if feature.startswith("avx512")}
    # Without "fast-gather", LLVM scalarizes gathers on AMD, which is 10% slower.
    if "avx2" in supported_features:
        features["fast-gather"] = True
    feature_string = ",".join(
        ("+" if is_supported else "-") + feature
        for feature, is_supported in sorted(features.items())
    )
    return Processor(name, target, llvm.get_host_cpu_name(), feature_string)


def _detect_features() -> dict[str, bool]:
    features: dict[str, bool] = {}
    with suppress(RuntimeError):  # LLVM cannot detect the features on some systems
        features = dict(llvm.get_host_cpu_features())
    if platform.machine().lower() in ("aarch64", "arm64"):
        features["neon"] = True
        if sys.platform == "linux":  # LLVM does not report dotprod on Linux
            getauxval = ctypes.CDLL(None).getauxval
            features["dotprod"] = bool(getauxval(16) >> 20 & 1)  # AT_HWCAP
            features["i8mm"] = bool(getauxval(26) >> 13 & 1)  # AT_HWCAP2
        elif sys.platform == "darwin":
            features |= {"dotprod": True, "i8mm": False}
    if features.get("amx-tile") and not _request_amx_permission():
        features |= {feature: False for feature in features if feature.startswith("amx")}
    return features


def _request_amx_permission() -> bool:
    """Request OS permission to use AMX tile data, which is XSAVE state component 18."""
    if sys.platform == "win32":  # the XState API requires Windows 11 or later
        enable_features = getattr(
            ctypes.windll.kernel32, "EnableProcessOptionalXStateFeatures", None
        )
        return bool(enable_features and enable_features(ctypes.c_uint64(1 << 18)))
    syscall_arguments = map(ctypes.c_long, (158, 0x1023, 18))  # arch_prctl(ARCH_REQ_XCOMP_PERM)
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*syscall_arguments)


def get_usable_core_count(root: Path = Path("/")) -> int:
    """Return the number of physical cores, limited by the affinity mask and the cgroup quota."""
    if get_affinity := getattr(os, "sched_getaffinity", None):
        topology_path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        core_count = len(
            {
                _read_text_or_empty(root / topology_path.format(cpu_id)) or cpu_id
                for cpu_id in get_affinity(0)
            }
        )
    else:
        core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if sys.platform == "win32":  # macOS has no affinity masks
            core_count = min(core_count, len(psutil.Process().cpu_affinity() or range(core_count)))
    return max(1, math.floor(min(core_count, *_read_cpu_quotas(root))))


def get_total_cache_bytes(root: Path = Path("/")) -> int:
    """Return the total size of all CPU caches, or 0 if sysfs does not report them."""
    cache_sizes_kib = {
        tuple(
            _read_text_or_empty(cache_directory / filename)
            for filename in ("level", "type", "shared_cpu_list")
        ): int(size_kib)
        for cache_directory in root.glob("sys/devices/system/cpu/cpu*/cache/index*")
        if (size_kib := _read_text_or_empty(cache_directory / "size").removesuffix("K")).isdigit()
    }
    return 1024 * sum(cache_sizes_kib.values())


def _read_cpu_quotas(root: Path) -> list[float]:
    """Return the quotas, in CPUs, of this process's cgroup and its ancestors (v1 and v2)."""
    cgroup_root = root / "sys/fs/cgroup"
    quotas = [math.inf]
    process_cgroups = [
        Path(line.split(":", 2)[-1])
        for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines()
    ]
    ancestors = [parent for path in process_cgroups for parent in path.parents]
    for cgroup in {Path("/"), *process_cgroups, *ancestors}:
        relative_path = cgroup.as_posix().lstrip("/")
        v2_limit = _read_text_or_empty(cgroup_root / relative_path / "cpu.max")
        v1_directory = cgroup_root / "cpu" / relative_path
        v1_quota = _read_text_or_empty(v1_directory / "cpu.cfs_quota_us")
        v1_period = _read_text_or_empty(v1_directory / "cpu.cfs_period_us")
        for fields in v2_limit.split(), [v1_quota, v1_period]:
            if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
                quotas.append(int(fields[0]) / int(fields[1]))
    return quotas


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
