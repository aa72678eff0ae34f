"""WebGPU adapter enumeration and capability queries."""

from contextlib import suppress
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from quantlane.devices.gpu import Adapter
from quantlane.errors import DeviceError
from quantlane.lang.gpu.targets import WebGpu

# WebGPU does not report a multiprocessor count. An overestimate barely affects performance.
_DEFAULT_CORE_COUNTS = {"DiscreteGPU": 128, "IntegratedGPU": 16, "Unknown": 16, "CPU": 2}
# wgpu does not report the minimum subgroup size. Other vendors default to 4, the lower bound.
_MIN_SUBGROUP_SIZES = {"NVIDIA": 32, "AMD": 32, "Apple": 32, "Intel": 8}
_VENDOR_NAMES = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x106B: "Apple", 0x8086: "Intel"}


def find_adapters() -> list[Adapter]:
    with suppress(RuntimeError):  # raised if wgpu is already initialized in this process
        set_instance_extras(backends=["Primary"])
    adapters = [
        adapter
        for adapter in wgpu.gpu.enumerate_adapters_sync()
        if adapter.info["backend_type"] != "OpenGL"
    ]
    if not adapters:
        raise DeviceError(
            "no Vulkan, Metal or DirectX 12 adapter was found: install the GPU driver"
        )
    # Windows lists each GPU under both D3D12 and Vulkan. Prefer Vulkan.
    adapters.sort(
        key=lambda adapter: (
            -_estimate_core_count(adapter),
            adapter.info["backend_type"] == "D3D12",
        )
    )
    return [
        Adapter(
            "{device} ({backend_type})".format_map(adapter.info),
            adapter.info["adapter_type"] == "CPU",
            adapter,
        )
        for adapter in adapters
    ]


def _estimate_core_count(adapter: Any) -> int:
    return _DEFAULT_CORE_COUNTS.get(adapter.info["adapter_type"], _DEFAULT_CORE_COUNTS["Unknown"])


def _get_vendor(adapter: Any) -> str:
    """Return the vendor from its PCI ID or, on Metal, from a device name such as "Apple M3"."""
    matching_vendors = (
        vendor for vendor in _MIN_SUBGROUP_SIZES if adapter.info["device"].startswith(vendor)
    )
    return _VENDOR_NAMES.get(adapter.info["vendor_id"]) or next(matching_vendors, "")


def list_subgroup_features(adapter: Any) -> list[str]:
    if adapter.info["backend_type"] == "D3D12":  # wgpu uses FXC, which has no subgroup operations
        return []
    return [name for name in ("subgroup", "subgroups") if name in adapter.features][:1]


def detect_target(adapter: Any) -> WebGpu:
    limits = adapter.limits
    min_subgroup_size = _MIN_SUBGROUP_SIZES.get(_get_vendor(adapter), 4)
    return WebGpu(
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_threads=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        subgroup=min_subgroup_size if list_subgroup_features(adapter) else 0,
        cores=_estimate_core_count(adapter),
        # Metal and FXC have no packed dot product, so wgpu would emulate it by unpacking bytes.
        has_dot4=adapter.info["backend_type"] == "Vulkan",
    )
