"""Embedding look-up for model code. Unvalidated, and recordable in a graph."""

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, empty
from quantlane.arrays.transfers import transfer
from quantlane.ops.dequantize.kernels import dequantize_rows
from quantlane.ops.offload.disk_table import DiskTable


def lookup_embeddings(ids: Array, table: QuantizedTensor | DiskTable, scale: float = 1.0) -> Array:
    """Dequantize rows `ids` on `table.device`, and return `scale * rows` on `ids.device`."""
    [table_ids] = transfer(table.device, ids)
    if isinstance(table, DiskTable):
        table_ids, w = table.fetch_rows(table_ids)
    else:
        w = table
    out = empty((len(ids), w.shape[1]), np.float32, w.device)
    dequantize_rows(table_ids, w, out, float(scale))
    return transfer(ids.device, out)[0]
