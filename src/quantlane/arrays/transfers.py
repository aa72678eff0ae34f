"""Array transfers between devices, either immediate or recorded in a `MultiDeviceGraph`."""

from functools import partial
from itertools import accumulate

import numpy as np

from quantlane.arrays.array import Array, create_contiguous_view, empty, upload_array
from quantlane.arrays.strided_copy import copy_array
from quantlane.devices import Buffer, Device
from quantlane.devices.multi_device_graph import MultiDeviceGraph
from quantlane.devices.registry import get_cpu_device


def transfer(device: Device, *arrays: Array) -> list[Array]:
    """Copy `arrays`, which share one source device, to `device`.

    Later launches on the source device overlap the launches on `device`.
    """
    source_device = arrays[0].device
    if source_device is device:
        return list(arrays)
    if (graph := MultiDeviceGraph.get_active(device)) is None:
        return [upload_array(np.asarray(array), device) for array in arrays]
    outputs = [empty(array.shape, array.dtype, device) for array in arrays]
    gpus = [gpu for gpu in (source_device, device) if gpu is not get_cpu_device()]
    if not all(gpu.supports_shared_blocks for gpu in gpus):
        pairs = [
            (source.get_graph_alias(), target.get_graph_alias())
            for source, target in zip(arrays, outputs)
        ]
        graph.add_host_callback(partial(_copy_via_host, pairs))
        return outputs
    copy_sources = list(arrays)
    if source_device in gpus:
        gpu_views, host_views = _allocate_staging_arrays(graph, source_device, copy_sources)
        _copy_arrays(copy_sources, gpu_views)
        graph.add_synchronization(source_device)
        copy_sources = host_views
    if device in gpus:
        gpu_views, host_views = _allocate_staging_arrays(graph, device, copy_sources)
        _copy_arrays(copy_sources, host_views)
        copy_sources = gpu_views
    _copy_arrays(copy_sources, outputs)
    return outputs


def _allocate_staging_arrays(
    graph: MultiDeviceGraph, gpu: Device, arrays: list[Array]
) -> tuple[list[Array], list[Array]]:
    """Allocate pinned staging memory for `arrays`. Return its GPU views and its host views."""
    byte_offsets = [0, *accumulate(array.nbytes + -array.nbytes % 64 for array in arrays)]
    block = graph.allocate_staging_block(gpu, byte_offsets[-1])

    def create_views(buffer: Buffer) -> list[Array]:
        return [
            create_contiguous_view(buffer, array.dtype, array.shape, byte_offset)
            for array, byte_offset in zip(arrays, byte_offsets)
        ]

    gpu_views = create_views(Buffer(gpu, block))
    host_views = create_views(Buffer(get_cpu_device(), block.host_block))
    return gpu_views, host_views


def _copy_arrays(sources: list[Array], targets: list[Array]) -> None:
    for source, target in zip(sources, targets):
        copy_array(source, target)


def _copy_via_host(pairs: list[tuple[Array, Array]]) -> None:
    for source, target in pairs:
        target.fill_from(np.asarray(source))
