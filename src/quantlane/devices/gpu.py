"""Code shared by the GPU backends: limits, locking and driver error translation."""

import gc
import os
import struct
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from quantlane.devices.buffers import Block, Buffer
from quantlane.devices.device import Device
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.lang import ceil_div
from quantlane.lang.gpu.memory_analysis import filter_memories
from quantlane.lang.gpu.targets import Cuda, Gpu
from quantlane.lang.trace import Program
from quantlane.process import WeakSet, defer_signals

TRANSFER_CHUNK_BYTES = 16 << 20  # maximum size of one staged host-device copy


class Adapter(NamedTuple):
    """A GPU that a driver has enumerated, before it is opened."""

    description: str
    is_software: bool
    handle: Any
    matrix_engine: str = ""  # name of the matrix instructions that the kernels use, if any


@dataclass(frozen=True)
class GpuLimits:
    """Upper bounds on a GPU's capabilities, to emulate less capable hardware."""

    shared_bytes: int = 1 << 30
    max_threads: int = 1024
    max_binding: int = 1 << 62
    max_groups: int = 65535  # maximum workgroups per grid axis, for APIs with such a limit
    portable: bool = False  # disable subgroup operations and packed dot products
    tensor_cores: int = 2  # 0 disables the matrix engine; on CUDA, 1 allows only mma.sync

    @classmethod
    def from_environment(cls) -> Self:
        """Parse QUANTLANE_GPU_LIMITS, e.g. "shared_bytes=16384,max_threads=64,portable=1"."""
        text = os.environ.get("QUANTLANE_GPU_LIMITS", "")
        field_names = [field.name for field in fields(cls)]
        assignments = [item.strip().partition("=") for item in text.split(",") if item]
        if any(name not in field_names or not value.isdecimal() for name, _, value in assignments):
            raise DeviceError(
                f"QUANTLANE_GPU_LIMITS is {text!r}, expected comma-separated NAME=NUMBER pairs "
                f"with NAME in {field_names}"
            )
        values: dict[str, Any] = {name: int(value) for name, _, value in assignments}
        return cls(**values)

    def restrict_target(self, target: Gpu) -> Gpu:
        if self.portable:
            target = replace(target, subgroup=0, has_dot4=False, matrix_shapes=())
        if not self.tensor_cores:
            target = replace(target, matrix_shapes=())
        if isinstance(target, Cuda):
            target = replace(target, tensor_core_level=self.tensor_cores)
        max_threads = min(target.max_threads, self.max_threads)
        return replace(
            target,
            shared_bytes=min(target.shared_bytes, self.shared_bytes),
            max_threads=1 << max_threads.bit_length() - 1,  # reductions need a power of two
        )


class DriverGuard:
    """A context manager for driver calls that translates driver exceptions to `DeviceError`.

    The caller must hold the device lock when entering the guard.
    """

    def __init__(
        self,
        device_name: str,
        error_types: tuple[type[Exception], ...],
        is_out_of_memory: Callable[[Exception], bool] = lambda error: False,
    ) -> None:
        self._is_out_of_memory = is_out_of_memory
        self._device_name = device_name
        self._error_types = error_types
        self._process_id = os.getpid()

    def validate_not_forked(self) -> None:
        if os.getpid() != self._process_id:
            raise DeviceError(
                f"{self._device_name} was opened before this process was forked, and a GPU "
                'context cannot be inherited: start processes with "spawn"'
            )

    def __enter__(self) -> None:
        self.validate_not_forked()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, self._error_types):
            error_class = OutOfMemoryError if self._is_out_of_memory(error) else DeviceError
            raise error_class(f"{self._device_name} failed: {error}") from error


def try_run_cleanup(lock: Any, driver: DriverGuard, callback: Callable[[], None]) -> None:
    """Run `callback` only if `lock` is available, because finalizers must not block."""
    with defer_signals():
        if lock.acquire(blocking=False):
            try:
                # A finalizer cannot propagate errors. A failed GPU raises on its next use.
                with suppress(DeviceError), driver:
                    callback()
            finally:
                lock.release()


class GpuDevice(Device):
    target: Gpu
    # True if the target is untested on real hardware and has not passed the self-test yet.
    needs_self_test = False
    warmup_seconds = 1.0

    def __init__(
        self,
        name: str,
        adapter: Adapter,
        target: Gpu,
        error_types: tuple[type[Exception], ...] = (),
    ) -> None:
        super().__init__(name, adapter.description, target)
        self.is_software = adapter.is_software
        # Separate from `driver`: only a direct `with lock` reliably releases on KeyboardInterrupt.
        self.lock = threading.RLock()
        self.driver = DriverGuard(name, error_types, self.is_out_of_memory)
        self._table_blocks: dict[bytes, Block] = {}
        _devices.add(self)

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        """Return whether `error`, one of the driver's `error_types`, reports a lack of memory."""
        return False

    @abstractmethod
    def try_block(self, nbytes: int) -> Block | None:
        """Allocate a block of `nbytes`. Return None if the device is out of memory."""

    @abstractmethod
    def room(self) -> str:
        """Describe the remaining memory, for an out-of-memory error message."""

    def read_in_chunks(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        """Implement `read` as chunked `read_later` calls, to bound the staging memory."""
        data = np.empty(nbytes, np.uint8)
        for chunk_offset in range(0, nbytes, TRANSFER_CHUNK_BYTES):
            chunk = data[chunk_offset : chunk_offset + TRANSFER_CHUNK_BYTES]
            chunk[:] = self.read_later(buffer, offset + chunk_offset, chunk.size)()
        return data

    def clone(self, *, portable: bool = False) -> Self:
        """Open the same GPU again, with `needs_self_test` cleared."""
        raise NotImplementedError

    def set_target(self, target: Gpu) -> None:
        """Switch to `target`, invalidating the compiled kernels and launch plans."""
        self.target = target
        self.kernels = {}
        self.plan_version += 1

    def allocate_scratch(self, nbytes: int) -> Buffer:
        self.driver.validate_not_forked()
        return super().allocate_scratch(nbytes)

    def new_block(self, nbytes: int) -> Block:
        padded_bytes = max(ceil_div(nbytes, 16), 1) * 16  # vector loads may read past the end
        with self.lock, self.driver, defer_signals():
            block = self.try_block(padded_bytes)
            if block is None:
                self.release_cached_memory()
                block = self.try_block(padded_bytes)
            if block is None:
                raise OutOfMemoryError(
                    f"{self} is out of memory: {nbytes:,} more bytes are needed, and {self.room()}"
                )
        return block

    def release_cached_memory(self) -> None:
        gc.collect()
        self.pool.clear()
        self.synchronize()

    def upload_tables(self, program: Program) -> list[Block]:
        """Upload the constant tables of `program`, for backends that pass them as arguments."""
        blocks = []
        for memory in filter_memories(program, "table"):
            assert memory.values is not None
            key = memory.values.tobytes()
            if key not in self._table_blocks:
                block = self.new_block(len(key))
                self.write(Buffer(self, block), 0, np.frombuffer(key, np.uint8))
                self._table_blocks[key] = block
            blocks.append(self._table_blocks[key])
        return blocks


_devices = WeakSet[GpuDevice]()


def _reset_locks() -> None:
    """Replace the locks after `fork`, so that the child raises instead of deadlocking."""
    for device in _devices:
        device.lock = threading.RLock()
        device.compile_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


def build_scalar_layout(program: Program, format_prefix: str) -> struct.Struct:
    """Return the struct layout of the `format_prefix` fields followed by the kernel's scalars."""
    format_codes = ("f" if node.type and node.type.is_float else "i" for node in program.scalars)
    return struct.Struct("=" + format_prefix + "".join(format_codes))


def pack_scalars(layout: struct.Struct, values: Sequence[float]) -> bytes:
    try:
        return layout.pack(*values)
    except (struct.error, OverflowError):
        raise ValueError(
            f"a size, stride or scale in the GPU kernel arguments {list(values)} exceeds 32 bits"
        ) from None


def compute_2d_grid(workgroup_count: int, max_groups: int) -> tuple[int, int]:
    """Return an (x, y) grid with at least `workgroup_count` workgroups and x <= `max_groups`.

    The kernel returns early in the excess workgroups.
    """
    row_count = ceil_div(workgroup_count, max_groups)
    return ceil_div(workgroup_count, row_count), row_count
