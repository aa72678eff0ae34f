"""An LRU cache of graphs by batch shape. The graphs run serially, so they share scratch memory."""

import gc
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress

from quantlane.devices.buffers import MemoryPool, ScratchLimitError, SharedScratchPool
from quantlane.devices.device import Device
from quantlane.devices.multi_device_graph import MultiDeviceGraph

_MAX_CACHED_GRAPHS = 128


class LazyReplay:
    """A replay function that is prepared on first use, so that graphs can compile in parallel."""

    def __init__(self, graph: MultiDeviceGraph) -> None:
        self._graph: MultiDeviceGraph | None = graph

    def prepare(self) -> None:
        if self._graph:
            self._replay_graph = self._graph.prepare()
            self._graph = None

    def __call__(self) -> None:
        self.prepare()
        self._replay_graph()


class GraphCache[T]:
    def __init__(self, devices: Sequence[Device], scratch_limits: Mapping[Device, float]) -> None:
        """Evict graphs to stay within `scratch_limits`. A single graph may exceed the limits."""
        self._scratch_limits = scratch_limits
        self._scratch_pools = {device: SharedScratchPool() for device in devices}
        self._staging_pools: dict[Device, MemoryPool] = {
            device: SharedScratchPool() for device in devices
        }
        self._graphs: OrderedDict[Hashable, tuple[LazyReplay, T]] = OrderedDict()

    def get_or_record(
        self, graph_key: Hashable, launch_kernels: Callable[[], T]
    ) -> tuple[LazyReplay, T]:
        """Return the replay function for `graph_key`, and the result of `launch_kernels`."""
        graph_key = graph_key, *(device.plan_version for device in self._scratch_pools)
        if graph_key not in self._graphs:
            with suppress(ScratchLimitError):
                self._graphs[graph_key] = self._record_graph(launch_kernels, self._scratch_limits)
        if graph_key not in self._graphs:
            self._free_scratch()
            self._graphs[graph_key] = self._record_graph(launch_kernels, {})
        self._graphs.move_to_end(graph_key)
        if len(self._graphs) > _MAX_CACHED_GRAPHS:
            self._graphs.popitem(last=False)
        return self._graphs[graph_key]

    @property
    def scratch_bytes(self) -> dict[Device, int]:
        return {device: pool.nbytes for device, pool in self._scratch_pools.items()}

    def clear(self) -> None:
        self._graphs.clear()

    def reset_locks(self) -> None:
        for pool in self._scratch_pools.values():
            pool.reset_lock()

    def _record_graph(
        self, launch_kernels: Callable[[], T], scratch_limits: Mapping[Device, float]
    ) -> tuple[LazyReplay, T]:
        for device, pool in self._scratch_pools.items():
            pool.soft_limit_bytes = scratch_limits.get(device, math.inf)
        graph = MultiDeviceGraph(self._staging_pools)
        return LazyReplay(graph), graph.record(list(self._scratch_pools.items()), launch_kernels)

    def _free_scratch(self) -> None:
        self.clear()
        for pool in self._scratch_pools.values():
            pool.clear()
        gc.collect()
        for device in self._scratch_pools:
            device.synchronize()
