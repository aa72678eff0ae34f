"""Common definitions for disk-offloaded weights, which CPU kernels read from the model file."""

from typing import NamedTuple

from quantlane.devices import Device
from quantlane.devices.cpu.file_io import WatchedFile
from quantlane.devices.multi_device_graph import MultiDeviceGraph


class DiskTensor(NamedTuple):
    """The location of a tensor in a file. `row_count` is per matrix."""

    file: WatchedFile
    byte_offset: int
    row_count: int


def check_read_errors(file: WatchedFile, device: Device) -> None:
    if graph := MultiDeviceGraph.get_active(device):
        graph.add_post_replay_check(file.validate_reads)
    else:
        file.validate_reads()
