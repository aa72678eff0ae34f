"""DLPack import and export, for zero-copy sharing of CPU and CUDA memory."""

import ctypes
from typing import Any

import numpy as np

from quantlane.devices import (
    Block,
    Buffer,
    BufferView,
    Device,
    get_device,
    get_dtype_name,
    to_dtype,
)
from quantlane.devices.buffers import ELEMENT_TYPES, compute_contiguous_strides

_DL_CPU = 1
_DL_CUDA = 2
_DL_CUDA_HOST = 3
_DL_CUDA_MANAGED = 13
_LEGACY_STREAM = 1
_NO_SYNC_STREAM = -1
_READ_ONLY_FLAG = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _unpack_capsule(capsule: object) -> tuple[_DLTensor, bool]:
    """Return the DLTensor in `capsule`, and whether its data is known to be writable."""
    name = _get_capsule_name(capsule)
    address = _get_capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _DLTensor.from_address(address), False
    if name != b"dltensor_versioned" or _DLManagedTensor.from_address(address).version[0] != 1:
        raise BufferError(f"unsupported DLPack capsule {name!r}, expected major version 0 or 1")
    managed_tensor = _DLManagedTensor.from_address(address)
    return managed_tensor.tensor, not managed_tensor.flags & _READ_ONLY_FLAG


_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4}
_TYPE_NAMES = {
    (_TYPE_CODES[element_type.type_code], element_type.bits, 1): name
    for name, element_type in ELEMENT_TYPES.items()
}


def to_dlpack_device(device: Device) -> tuple[int, int]:
    device_type, _, device_index = device.name.partition(":")
    if device_type not in ("cpu", "cuda"):
        raise BufferError(
            f"memory on {device} cannot be shared: DLPack export requires a cpu or cuda device; "
            "use np.asarray for a host copy"
        )
    return (_DL_CPU, 0) if device_type == "cpu" else (_DL_CUDA, int(device_index))


def get_array_device(x: Any) -> Device:
    device_type, device_index = x.__dlpack_device__()
    if device_type not in (_DL_CPU, _DL_CUDA, _DL_CUDA_HOST, _DL_CUDA_MANAGED):
        raise ValueError(
            f"arrays must be on a CPU or a CUDA device, not on DLPack device type {device_type!r}"
        )
    return get_device(
        f"cuda:{device_index}" if device_type in (_DL_CUDA, _DL_CUDA_MANAGED) else "cpu"
    )


def import_array(x: Any) -> BufferView:
    """Return a view of `x`. The next launch waits for the pending writes to `x`."""
    device: Any = get_array_device(x)
    stream = None if device == "cpu" else device.get_stream() or _LEGACY_STREAM
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = x.__dlpack__(stream=stream)
    tensor, is_writable = _unpack_capsule(capsule)
    dtype_label = _TYPE_NAMES.get((tensor.type_code, tensor.bits, tensor.lanes))
    if dtype_label is None:
        raise TypeError(f"dtype must be one of {', '.join(ELEMENT_TYPES)}, not {x.dtype}")
    dtype = to_dtype(dtype_label)
    shape = [tensor.shape[i] for i in range(tensor.ndim)]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else compute_contiguous_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    if address % dtype.itemsize:
        raise ValueError(
            f"an array of {dtype} must be aligned to {dtype.itemsize} bytes, got address "
            f"{address:#x}"
        )
    # Hold the capsule without marking it as consumed, so that its destructor frees the tensor.
    buffer = Buffer(device, Block(capsule, 0, address))
    buffer.is_readonly = not is_writable
    return BufferView(buffer, dtype, tuple(shape), tuple(strides))


def export_array(
    array: BufferView,
    numpy_view: np.ndarray,
    stream: int | None,
    max_version: tuple[int, int] | None,
) -> object:
    """Return a DLPack capsule of `array` for use on `stream`. `numpy_view` must alias `array`."""
    dlpack_device = to_dlpack_device(array.device)
    device: Any = array.device
    if dlpack_device[0] == _DL_CPU and stream is not None:
        raise ValueError(f"stream must be None for a CPU array, not {stream}")
    if dlpack_device[0] == _DL_CUDA:
        consumer_stream = 0 if stream in (None, _LEGACY_STREAM) else stream
        if consumer_stream != device.get_stream():
            if array.buffer.pool is not None:  # prevent reuse: the consumer stream is not tracked
                array.buffer.pool.evict_block(array.buffer.block)
                array.buffer.pool = None
            if consumer_stream != _NO_SYNC_STREAM:
                device.synchronize_consumer_stream(consumer_stream)
    # Reuse NumPy's capsule, whose deleter is safe on any thread and at exit, and patch its fields.
    capsule = numpy_view.view(f"u{array.dtype.itemsize}").__dlpack__(max_version=max_version)
    tensor, _ = _unpack_capsule(capsule)
    tensor.device_type, tensor.device_index = dlpack_device
    tensor.type_code = _TYPE_CODES[ELEMENT_TYPES[get_dtype_name(array.dtype)].type_code]
    return capsule
