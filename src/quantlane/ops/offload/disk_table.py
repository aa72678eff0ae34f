"""Disk-offloaded embedding tables."""

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, empty
from quantlane.devices import Device
from quantlane.devices.cpu.file_io import FileSpan
from quantlane.formats import get_format
from quantlane.lang import Tensor, Value, grid_position, select, target
from quantlane.ops.offload.disk import DiskTensor, check_read_errors


class DiskTable:
    """An embedding table whose rows are read from the file on demand."""

    def __init__(
        self, disk_tensor: DiskTensor, format: str, column_count: int, device: Device
    ) -> None:
        self._disk_tensor = disk_tensor
        self._format = get_format(format)
        self._column_count = column_count
        self.device = device

    def fetch_rows(self, ids: Array) -> tuple[Array, QuantizedTensor]:
        """Read rows `ids` into a new table. Return their indices in that table, and the table."""
        device = self.device
        format = self._format
        file, byte_offset, row_count = self._disk_tensor
        shape = (len(ids), self._column_count)
        row_bytes = self._column_count // format.block_size * format.block_bytes
        raw_bytes = empty((1, len(ids), row_bytes), np.uint8, device)
        local_ids = empty(ids.shape, np.int32, device)
        span = file.get_span(byte_offset)
        device.launch(read_rows, ids.shape, span, ids, row_count, raw_bytes, local_ids)
        check_read_errors(file, device)
        storage_shape = QuantizedTensor.storage_shape(format.registry_key, shape, device)
        table = QuantizedTensor(empty(storage_shape, np.uint32, device), format.registry_key, shape)
        table.launch_interleave(raw_bytes)
        return local_ids, table


def read_rows(
    span: FileSpan, ids: Tensor, row_count: Value, out: Tensor, local_ids: Tensor
) -> None:
    (i,) = grid_position()
    row_bytes = out.shape[2]
    is_valid = (ids[i] >= 0) & (ids[i] < row_count)
    destination = out.at(0, i)
    byte_offset = select(is_valid, ids[i], 0).to(target().index_type) * row_bytes
    span.read(destination, byte_offset, row_bytes)
    local_ids[i] = select(is_valid, i, -1)
