"""Kernel loading and launching, with programmatic dependent launch (PDL) where it is safe."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from quantlane.devices.cuda.driver import check_result, relax_capture_mode
from quantlane.devices.gpu import build_scalar_layout, pack_scalars
from quantlane.devices.launches import Launch
from quantlane.lang.gpu.c import compute_shared_layout
from quantlane.lang.gpu.memory_analysis import (
    filter_memories,
    find_pre_wait_arguments,
    find_written_arguments,
)
from quantlane.lang.gpu.renderer import get_entry_point_name
from quantlane.lang.trace import Program

_MAX_TRACKED_BLOCKS = 4096


class CudaFunction:
    """A CUDA kernel, with a reusable argument buffer and launch configuration."""

    handle: Any = None  # set by `load`

    def __init__(self, program: Program, get_binary: Callable[[], bytes]) -> None:
        """Analyze `program`. `get_binary` blocks until its compilation has finished."""
        self.early_read_indices = find_pre_wait_arguments(program)
        self.written_indices = find_written_arguments(program)
        self.get_binary = get_binary
        self._name = get_entry_point_name(program).encode()
        shared_bytes = compute_shared_layout(program)[1]

        array_count = len(filter_memories(program, "argument"))
        self.layout = build_scalar_layout(program, "Q" * array_count)
        self.argument_buffer = ctypes.create_string_buffer(self.layout.size)
        argument_offsets = [
            *range(0, 8 * array_count, 8),
            *range(8 * array_count, self.layout.size, 4),
        ]
        base_address = ctypes.addressof(self.argument_buffer)
        self._argument_pointers = (ctypes.c_void_p * len(argument_offsets))(
            *[base_address + offset for offset in argument_offsets]
        )
        self.parameters_address = ctypes.addressof(self._argument_pointers)

        pdl_attribute = cu.CUlaunchAttribute()
        pdl_attribute.id = (
            cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        pdl_attribute.value.programmaticStreamSerializationAllowed = 1
        self.config = config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX = program.thread_count
        config.sharedMemBytes = shared_bytes
        config.attrs = [pdl_attribute]

    def load(self) -> None:
        with relax_capture_mode():
            module = check_result(cu.cuModuleLoadData(self.get_binary()))
            handle = check_result(cu.cuModuleGetFunction(module, self._name))
            max_shared_attribute = (
                cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            )
            check_result(
                cu.cuFuncSetAttribute(handle, max_shared_attribute, self.config.sharedMemBytes)
            )
        self.handle = handle


class Launcher:
    """A launcher that enables PDL unless there is a read-after-write hazard.

    A kernel that reads an array before `wait_for_inputs` must not overlap any earlier kernel that
    writes the array, because all kernels since the last serialized launch may still be running.
    """

    def __init__(self, supports_pdl: bool) -> None:
        self._supports_pdl = supports_pdl
        # Addresses of the blocks written since the last serialized launch.
        self._written_blocks: set[int] = set()
        self._must_wait = True

    def force_serialization(self) -> None:
        """Disable PDL for the next launch, after an operation that this launcher did not track."""
        self._must_wait = True

    def submit_launch(self, launch: Launch, stream: int) -> None:
        kernel, workgroup_count, arrays, scalars = launch
        block_addresses = [view.buffer.block.address for view in arrays]
        argument_values = [view.address for view in arrays] + scalars
        self.launch_function(kernel.code, workgroup_count, block_addresses, argument_values, stream)

    def launch_function(
        self,
        function: CudaFunction,
        workgroup_count: int,
        block_addresses: Sequence[int],
        argument_values: list[float],
        stream: int,
    ) -> None:
        """Launch `function`. `block_addresses[i]` is the address of the block of array `i`."""
        written_blocks = self._written_blocks
        config = function.config
        function.argument_buffer.raw = pack_scalars(function.layout, argument_values)
        should_wait = self._must_wait or len(written_blocks) > _MAX_TRACKED_BLOCKS
        for i in function.early_read_indices:
            should_wait = should_wait or block_addresses[i] in written_blocks
        config.gridDimX = workgroup_count
        config.hStream = stream
        config.numAttrs = int(self._supports_pdl and not should_wait)
        self._must_wait = True  # stays set if an interrupt prevents the update of `written_blocks`
        check_result(cu.cuLaunchKernelEx(config, function.handle, function.parameters_address, 0))
        if should_wait:
            written_blocks.clear()
        for i in function.written_indices:
            written_blocks.add(block_addresses[i])
        self._must_wait = False
