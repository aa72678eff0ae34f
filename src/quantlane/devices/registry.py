"""The device registry, which maps a name such as "cpu" or "cuda:1" to a singleton `Device`.

Each GPU backend is a module with `find_adapters` and `open_adapter`, imported on first use.
"""

import importlib
import importlib.util
import re
import sys
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from quantlane.devices.cpu.device import CpuDevice
from quantlane.devices.device import Device
from quantlane.errors import DeviceError
from quantlane.process import defer_signals, fork_lock

if TYPE_CHECKING:
    from quantlane.devices.gpu import Adapter, GpuLimits

# Backend name -> required package, in the priority order of "auto".
_GPU_PACKAGES = {"cuda": "cuda", "vulkan": "vulkan", "webgpu": "wgpu", "opencl": "pyopencl"}
_GPU_NODE_PATTERNS = ("nvidia*", "dri/renderD*", "kfd", "dxg", "mali*", "kgsl*")

_open_devices: dict[str, Device] = {}


class DeviceStatus(NamedTuple):
    name: str  # the device name, or the backend name if it has no usable device
    is_usable: bool
    detail: str  # the device description, or the reason that the backend is unusable
    install_command: str = ""  # the command that installs a missing package
    is_software: bool = False
    matrix_engine: str = ""


@cache
def get_cpu_device() -> CpuDevice:
    return cast(CpuDevice, get_device("cpu"))


def get_device(device: str | Device) -> Device:
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        if type(device).__module__ != "torch":
            raise TypeError(f'device must be a name such as "cpu" or "cuda:0", not {device!r}')
        device = str(device)
    if device not in _open_devices:
        with fork_lock, defer_signals():
            if device not in _open_devices:
                _open_devices[device] = _resolve_device(device)
    return _open_devices[device]


def _resolve_device(name: str) -> Device:
    if name == "cpu":
        return CpuDevice()
    if name == "auto":
        return get_device(_select_default_device())
    backend, device_index = _parse_device_name(name)
    canonical_name = f"{backend}:{device_index}"
    return open_gpu(name) if name == canonical_name else get_device(canonical_name)


def _parse_device_name(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name)
    if match is None or match[1] not in _GPU_PACKAGES:
        backend_names = ", ".join(f"{backend}[:n]" for backend in _GPU_PACKAGES)
        raise DeviceError(f"there is no device {name!r}: choose from auto, cpu, {backend_names}")
    return match[1], int(match[2] or 0)


def open_gpu(name: str, limits: "GpuLimits | None" = None) -> Device:
    """Open a new GPU device with its own memory and kernel cache, unlike `get_device`."""
    from quantlane.devices.gpu import GpuLimits

    backend, device_index = _parse_device_name(name)
    adapters = _discover_adapters(backend)
    if isinstance(adapters, DeviceStatus):
        install_hint = f"; run: {adapters.install_command}" if adapters.install_command else ""
        raise DeviceError(f"{name} cannot be used: {adapters.detail}{install_hint}")
    if device_index >= len(adapters):
        raise DeviceError(
            f"there is no {name}: the highest {backend} device index is {len(adapters) - 1}"
        )
    module = importlib.import_module(f".{backend}", __package__)
    limits = limits or GpuLimits.from_environment()
    device: Device = module.open_adapter(
        f"{backend}:{device_index}", adapters[device_index], limits
    )
    return device


@cache
def _discover_adapters(backend: str) -> "list[Adapter] | DeviceStatus":
    """Return the adapters of `backend` in priority order, or a status that explains the failure."""
    try:
        with fork_lock, defer_signals():
            return list(importlib.import_module(f".{backend}", __package__).find_adapters())
    except ImportError as error:
        is_module_missing = isinstance(error, ModuleNotFoundError)
        reason = f"{error.name} is not installed" if is_module_missing else str(error)
        return DeviceStatus(backend, False, reason, f'pip install "quantlane[{backend}]"')
    except (DeviceError, OSError, RuntimeError) as error:
        return DeviceStatus(backend, False, str(error))


def _get_backend_statuses(backend: str) -> list[DeviceStatus]:
    adapters = _discover_adapters(backend)
    if isinstance(adapters, DeviceStatus):
        return [adapters]
    return [
        DeviceStatus(
            name=f"{backend}:{i}",
            is_usable=True,
            detail=adapter.description,
            is_software=adapter.is_software,
            matrix_engine=adapter.matrix_engine,
        )
        for i, adapter in enumerate(adapters)
    ]


def _may_have_gpu() -> bool:
    """Check for GPU device nodes on Linux, because querying the drivers takes up to a second."""
    return sys.platform != "linux" or any(
        any(Path("/dev").glob(node_pattern)) for node_pattern in _GPU_NODE_PATTERNS
    )


def _select_default_device() -> str:
    for backend, package in _GPU_PACKAGES.items() if _may_have_gpu() else ():
        if importlib.util.find_spec(package):
            for status in _get_backend_statuses(backend):
                if status.is_usable and not status.is_software:
                    return status.name
    return "cpu"


def list_device_statuses() -> list[DeviceStatus]:
    """Return the status of every usable device, and of each backend without a usable device."""
    gpu_statuses = [
        status for backend in _GPU_PACKAGES for status in _get_backend_statuses(backend)
    ]
    cpu = get_cpu_device()
    matrix_engine = "AMX" if cpu.target.has_amx else "i8mm" if cpu.target.has_dot2x2 else ""
    return [DeviceStatus("cpu", True, cpu.description, matrix_engine=matrix_engine), *gpu_statuses]


def list_devices() -> list[str]:
    """Return the names of the usable devices."""
    return [status.name for status in list_device_statuses() if status.is_usable]


def set_num_threads(count: int) -> None:
    """Set the thread count of CPU kernels. Results do not depend on `count`."""
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"the number of threads must be an integer, not {count!r}")
    if not 1 <= count <= 1024:
        raise ValueError(f"the number of threads must be from 1 to 1024, not {count}")
    cpu = get_cpu_device()
    cpu.thread_pool.thread_count = cpu.plan_version = int(count)
