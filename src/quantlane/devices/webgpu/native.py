"""Direct calls to wgpu-native that bypass wgpu's Python classes.

Those classes cost several microseconds per call, cannot create shaders without runtime checks,
and discard a KeyboardInterrupt in `__del__`. Functions of `libf` raise on errors. `lib` has the
same functions unchecked, for calls whose errors are reported later.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._api import ffi, lib, libf

from quantlane.errors import DeviceError


def create_buffer(device: Any, nbytes: int, usage: int) -> Any:
    descriptor = ffi.new("WGPUBufferDescriptor *", {"size": nbytes, "usage": usage})
    return ffi.gc(libf.wgpuDeviceCreateBuffer(device._internal, descriptor), lib.wgpuBufferRelease)


def create_pipeline(device: Any, source: str, entry_name: str) -> tuple[Any, Any]:
    """Return a compute pipeline and its bind group layout.

    The shader is created as trusted, which omits the iteration counter that wgpu otherwise adds to
    every loop. That counter prevents drivers from unrolling.
    """
    source_buffer = ffi.new("char[]", source.encode())
    wgsl_source = ffi.new("WGPUShaderSourceWGSL *")
    wgsl_source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    wgsl_source.code.data = source_buffer
    wgsl_source.code.length = len(source_buffer) - 1
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", wgsl_source)
    module = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    stage = {"module": _api.GPUShaderModule("", module, device), "entry_point": entry_name}
    compute_pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    return compute_pipeline, compute_pipeline.get_bind_group_layout(0)


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    workgroup_count_x: int
    workgroup_count_y: int


def create_dispatch(
    device: Any,
    pipeline: Any,
    layout: Any,
    binding_ranges: Sequence[tuple[Any, int, int]],
    *grid: int,
) -> Dispatch:
    """Create a dispatch. `binding_ranges` has the (buffer, offset, nbytes) of each binding."""
    entries = ffi.new("WGPUBindGroupEntry[]", len(binding_ranges))
    for i, (buffer, offset, nbytes) in enumerate(binding_ranges):
        entry = entries[i]
        entry.binding = i
        entry.buffer = buffer
        entry.offset = offset
        entry.size = nbytes
    descriptor = ffi.new("WGPUBindGroupDescriptor *")
    descriptor.layout = layout._internal
    descriptor.entryCount = len(binding_ranges)
    descriptor.entries = entries
    bind_group = libf.wgpuDeviceCreateBindGroup(device._internal, descriptor)
    return Dispatch(pipeline._internal, ffi.gc(bind_group, lib.wgpuBindGroupRelease), *grid)


def encode_dispatches(device: Any, dispatches: Sequence[Dispatch]) -> Any:
    """Encode `dispatches` as one compute pass in a single-use command buffer."""
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch_workgroups = lib.wgpuComputePassEncoderDispatchWorkgroups
    null = ffi.NULL
    encoder = _create_encoder(device)
    compute_pass = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
    for pipeline, bind_group, workgroup_count_x, workgroup_count_y in dispatches:
        set_pipeline(compute_pass, pipeline)
        set_bind_group(compute_pass, 0, bind_group, 0, null)
        dispatch_workgroups(compute_pass, workgroup_count_x, workgroup_count_y, 1)
    libf.wgpuComputePassEncoderEnd(compute_pass)
    lib.wgpuComputePassEncoderRelease(compute_pass)
    return _finish_encoder(encoder)


def submit_commands(device: Any, *command_buffers: Any) -> None:
    libf.wgpuQueueSubmit(
        device.queue._internal, len(command_buffers), list(command_buffers) or ffi.NULL
    )


def wait_until_idle(device: Any) -> None:
    libf.wgpuDevicePoll(device._internal, True, ffi.NULL)


def write_buffer(device: Any, buffer: Any, offset: int, data: Any) -> None:
    """Queue a write of `data`, which executes immediately before the next submission."""
    source = ffi.from_buffer(data)
    libf.wgpuQueueWriteBuffer(device.queue._internal, buffer, offset, source, len(source))


def copy_to_staging(device: Any, buffer: Any, offset: int, nbytes: int, staging_buffer: Any) -> int:
    """Submit a copy to the mappable `staging_buffer`, and return its submission ID."""
    encoder = _create_encoder(device)
    libf.wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer, offset, staging_buffer, 0, nbytes)
    command_buffer = _finish_encoder(encoder)
    return int(libf.wgpuQueueSubmitForIndex(device.queue._internal, 1, [command_buffer]))


def read_staging_buffer(
    device: Any, staging_buffer: Any, submission_id: int, destination: np.ndarray
) -> None:
    """Wait for `submission_id` only, then copy `staging_buffer` to `destination`."""
    nbytes = destination.size
    status = ffi.new("int *", 0)
    callback_info = ffi.new("WGPUBufferMapCallbackInfo *")
    callback_info.mode = lib.WGPUCallbackMode_AllowProcessEvents
    callback_info.callback = _status_callback
    callback_info.userdata1 = status
    try:  # map and unmap are direct C calls, so an interrupt cannot leave the buffer mapped
        lib.wgpuBufferMapAsync(staging_buffer, lib.WGPUMapMode_Read, 0, nbytes, callback_info[0])
        libf.wgpuDevicePoll(device._internal, True, ffi.new("WGPUSubmissionIndex *", submission_id))
        if "error" in vars(_callback_state):
            raise vars(_callback_state).pop("error")
        if status[0] != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError(
                f"wgpuBufferMapAsync failed with status {status[0]}: the GPU may be lost"
            )
        ffi.memmove(
            destination, lib.wgpuBufferGetConstMappedRange(staging_buffer, 0, nbytes), nbytes
        )
    finally:
        lib.wgpuBufferUnmap(staging_buffer)


def _set_status(status: int, message: Any, status_pointer: Any, userdata2: Any) -> None:
    ffi.cast("int *", status_pointer)[0] = status


def _store_callback_error(error_type: object, error: BaseException, traceback: object) -> None:
    """Store an exception from the map callback, such as KeyboardInterrupt, which cffi discards."""
    _callback_state.error = error


_callback_state = threading.local()
_status_callback = ffi.callback("WGPUBufferMapCallback", _set_status, onerror=_store_callback_error)


def _create_encoder(device: Any) -> Any:
    encoder = libf.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL)
    return ffi.gc(encoder, lib.wgpuCommandEncoderRelease)


def _finish_encoder(encoder: Any) -> Any:
    return ffi.gc(libf.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)
