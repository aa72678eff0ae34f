"""Devices that execute nothing, for a dry run of a model before it is loaded."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantlane.devices.buffers import Block, Buffer
from quantlane.devices.device import Device
from quantlane.devices.launches import CompiledKernel, Graph, Launch
from quantlane.lang.kernel import Kernel, Signature
from quantlane.lang.trace import Program

_GPU_PAGE_BYTES = 2 << 20  # allocation granularity of GPU drivers for large blocks


class MetaDevice(Device):
    """A device with the target of `physical_device` that counts allocations and reads zeros."""

    is_meta = True

    def __init__(self, physical_device: Device) -> None:
        name = f"meta device for {physical_device}"
        super().__init__(name, physical_device.description, physical_device.target)
        self.physical_device = physical_device
        self.max_binding = physical_device.max_binding
        self.allocated_bytes = 0

    def new_block(self, nbytes: int) -> Block:
        is_paged = self.target.is_gpu and nbytes > _GPU_PAGE_BYTES // 2
        self.allocated_bytes += nbytes + -nbytes % (_GPU_PAGE_BYTES if is_paged else 512)
        return Block(None, nbytes)

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        pass

    def read(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        return np.zeros(nbytes, np.uint8)

    def launch(self, kernel: Kernel, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        pass

    def compile(self, program: Program, source: str) -> None:
        pass

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return lambda: None


class PrecompileDevice(MetaDevice):
    """A meta device that starts compiling each launched kernel on `physical_device`."""

    launch = Device.launch

    def _build_kernel(self, signature: Signature) -> CompiledKernel:
        # Compilation starts in the background only while a graph is being recorded.
        with self.physical_device.capture_launches(Graph()):
            return self.physical_device._build_kernel(signature)
