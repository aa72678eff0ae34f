"""A compile-only CUDA device, for inspecting kernels without a GPU."""

from collections.abc import Callable, Sequence

import numpy as np

from quantlane.devices.buffers import Block, Buffer
from quantlane.devices.cuda.compiler import Binary, compile_source
from quantlane.devices.device import Device
from quantlane.devices.launches import Launch
from quantlane.errors import DeviceError
from quantlane.lang.gpu.targets import Cuda
from quantlane.lang.trace import Program

# Maximum shared memory per workgroup, by compute capability. The default is 99 KiB.
_SHARED_KIB = {61: 48, 70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


class OfflineCuda(Device):
    """A device that only compiles. Each kernel's `code` is a `Binary`, and a key of `sources`."""

    def __init__(self, architecture: int, cores: int = 132) -> None:
        shared_bytes = (_SHARED_KIB.get(architecture, 99) - 1) << 10
        self._cuda_target = Cuda(shared_bytes=shared_bytes, cores=cores, architecture=architecture)
        super().__init__(f"sm_{architecture}", "compile-only CUDA device", self._cuda_target)
        self.sources: dict[Binary, str] = {}
        self._next_address = 1 << 32

    def new_block(self, nbytes: int) -> Block:
        address = self._next_address
        self._next_address += (nbytes // 256 + 1) * 256
        return Block(None, nbytes, address)

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        """Discard `data`, because this device has no memory."""

    def read(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        raise DeviceError(
            f"cannot read from {self}: the device only compiles kernels and has no memory"
        )

    def compile(self, program: Program, source: str) -> Binary:
        binary = compile_source(source, self._cuda_target.architecture)
        self.sources[binary] = source
        return binary

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return lambda: None
