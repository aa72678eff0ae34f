"""A graph that spans several devices, as a sequence of single-device segments.

The host drives the replay and a GPU never waits for the host, so an interrupt cannot cause a
deadlock. Segments that can be submitted from C are added to the CPU's launch table, so that no
Python code runs between them.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from quantlane.devices.buffers import Buffer, BufferView, MemoryPool, SharedBlock
from quantlane.devices.device import Device
from quantlane.devices.gpu import GpuDevice
from quantlane.devices.launches import UPLOAD_KERNEL, Graph, Launch, NativeCalls
from quantlane.devices.registry import get_cpu_device
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.lang import Tensor, Value, i32, when
from quantlane.lang.cpu.targets import call_function_pointer
from quantlane.process import defer_signals

HostCallback = Callable[[], None]


class _GraphSegment(NamedTuple):
    device: Device
    launches: list[Launch]  # an empty list synchronizes the host with the device


class MultiDeviceGraph:
    def __init__(self, staging_pools: Mapping[Device, MemoryPool]) -> None:
        self._segments: list[_GraphSegment | HostCallback] = []
        self._post_replay_checks: dict[HostCallback, None] = {}
        self._staging_pools = staging_pools
        self._pending_staging_buffers: dict[Device, list[Buffer]] = {}

    @staticmethod
    def get_active(device: Device) -> "MultiDeviceGraph | None":
        """Return the multi-device graph that this thread is recording on `device`, if any."""
        return device.graph.parent_graph if isinstance(device.graph, _DeviceSubgraph) else None

    def record[T](
        self, scratch_pools: Sequence[tuple[Device, MemoryPool]], launch_kernels: Callable[[], T]
    ) -> T:
        if not scratch_pools:
            return launch_kernels()
        (device, pool), *remaining_pools = scratch_pools
        with device.capture_launches(_DeviceSubgraph(self, device, pool)):
            return self.record(remaining_pools, launch_kernels)

    def add_launch(self, device: Device, launch: Launch) -> None:
        segment = self._segments[-1] if self._segments else None
        if not (
            isinstance(segment, _GraphSegment) and segment.device is device and segment.launches
        ):
            self._segments.append(segment := _GraphSegment(device, []))
        insert_index = len(segment.launches)
        # Move an upload back to the last use of its destination, to overlap it with compute.
        while (
            launch.kernel is UPLOAD_KERNEL
            and insert_index
            and not segment.launches[insert_index - 1].depends_on(launch)
        ):
            insert_index -= 1
        segment.launches.insert(insert_index, launch)

    def add_synchronization(self, device: Device) -> None:
        self._segments.append(_GraphSegment(device, []))
        self._pending_staging_buffers.pop(device, None)

    def add_host_callback(self, callback: HostCallback) -> None:
        self._segments.append(callback)

    def add_post_replay_check(self, check: HostCallback) -> None:
        self._post_replay_checks[check] = None

    def allocate_staging_block(self, gpu: Device, nbytes: int) -> SharedBlock:
        """Allocate pinned staging memory, which is reused after the next synchronization."""
        buffer = self._staging_pools[gpu].allocate(gpu, nbytes, gpu.shared_block)
        self._pending_staging_buffers.setdefault(gpu, []).append(buffer)
        assert isinstance(buffer.block, SharedBlock)
        return buffer.block

    def prepare(self) -> HostCallback:
        if any(device.is_meta for device in self._staging_pools):
            return lambda: None
        segments = [segment for segment in self._segments if isinstance(segment, _GraphSegment)]
        gpus = list(
            {segment.device: None for segment in segments if isinstance(segment.device, GpuDevice)}
        )
        with defer_signals():
            if len(self._segments) == len(segments) == 1 and not self._post_replay_checks:
                return segments[0].device.prepare(segments[0].launches)
            # Synchronize first: an interrupted replay may still be reading the staging buffers.
            callbacks: list[HostCallback] = [gpu.synchronize for gpu in gpus]
            steps = [
                _prepare_segment(segment)
                for segment in [*self._segments, *(_GraphSegment(gpu, []) for gpu in gpus)]
            ]
            for needs_python, step_group in groupby(steps, callable):
                grouped_steps: list[Any] = list(step_group)
                callbacks += grouped_steps if needs_python else [_build_launch_table(grouped_steps)]
        callbacks += self._post_replay_checks
        return partial(_run_callbacks, gpus[0] if gpus else None, callbacks)


class _DeviceSubgraph(Graph):
    """One device's `Graph`, which forwards its launches to a `MultiDeviceGraph`."""

    def __init__(
        self, parent_graph: MultiDeviceGraph, device: Device, scratch_pool: MemoryPool
    ) -> None:
        super().__init__(scratch_pool)
        self.parent_graph = parent_graph
        self._device = device

    def add_launch(self, launch: Launch) -> None:
        launch.arrays[:] = [view.get_graph_alias() for view in launch.arrays]
        self.parent_graph.add_launch(self._device, launch)


def _run_callbacks(gpu: Any, callbacks: list[HostCallback]) -> None:
    with gpu.lock if gpu else nullcontext():  # concurrent replays share the upload buffer
        for callback in callbacks:
            callback()


def _prepare_segment(
    segment: _GraphSegment | HostCallback,
) -> HostCallback | NativeCalls | list[Launch]:
    if not isinstance(segment, _GraphSegment):
        return segment
    device, launches = segment
    if device is get_cpu_device():
        return launches
    if native_calls := device.as_native(launches):
        return native_calls
    return device.prepare(launches) if launches else device.synchronize


def _build_launch_table(steps: list[NativeCalls | list[Launch]]) -> HostCallback:
    cpu = get_cpu_device()
    status = BufferView(cpu.allocate(4, persistent=True), np.dtype(np.int32), (1,), (1,))
    with cpu.record() as graph:
        for step in steps:
            if isinstance(step, NativeCalls):
                cpu.launch(call_driver, (1,), step.calls, status)
            else:
                graph.launches += step

    out_of_memory_codes = {
        step.out_of_memory_code for step in steps if isinstance(step, NativeCalls)
    }

    def run_table(keepalive: object = steps) -> None:
        cpu.write(status.buffer, 0, np.zeros(4, np.uint8))
        graph.replay()
        if error_code := cpu.read(status.buffer, 0, 4).view(np.int32)[0]:
            error_type = OutOfMemoryError if error_code in out_of_memory_codes else DeviceError
            raise error_type(f"a GPU driver call failed with error code {error_code}")

    return run_table


def call_driver(calls: tuple[tuple[Value, ...], ...], status: Tensor) -> None:
    for function, *arguments in calls:
        error_code = call_function_pointer(function, *arguments, return_type=i32)
        with when(error_code != 0):
            status[0] = error_code
