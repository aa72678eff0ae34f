"""Zero-copy import and export through DLPack."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

from quantlane.arrays import asarray
from quantlane.ops.argmax import argmax


class DlPackArray:
    """A third-party array that implements only the DLPack protocol."""

    def __init__(self, values):
        self.values = values
        self.dtype = values.dtype

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class LegacyDlPackArray(DlPackArray):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class NamespacedDlPackArray(DlPackArray):
    def __array_namespace__(self):
        return np


@pytest.mark.parametrize("array_class", [DlPackArray, LegacyDlPackArray])
def test_imported_array_retains_source_memory(array_class):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, 1::2]
    array = asarray(array_class(values))
    values_ref = weakref.ref(values)
    expected = values.copy()
    assert array.address == values.ctypes.data
    del values
    np.testing.assert_array_equal(array, expected)
    assert values_ref() is not None
    del array
    gc.collect()
    assert values_ref() is None


def test_export_to_numpy_is_zero_copy():
    values = np.arange(12, dtype=np.int32).reshape(3, 4)
    shared_array = np.from_dlpack(asarray(values)[1:, ::-2])
    assert np.shares_memory(shared_array, values)
    np.testing.assert_array_equal(shared_array, values[1:, ::-2], strict=True)


def test_export_to_torch_preserves_bfloat16():
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(asarray(np.array([1.5, -2], ml_dtypes.bfloat16)))
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -2])


def test_result_uses_input_array_namespace():
    result = argmax(NamespacedDlPackArray(np.float32([[0, 5, 1]])))
    assert isinstance(result, np.ndarray)
    assert result.tolist() == [1]


def test_read_only_output_raises():
    out = np.zeros(1, np.int32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        argmax(np.float32([[0, 5, 1]]), out=DlPackArray(out))


def test_unsupported_dtype_raises():
    with pytest.raises(TypeError, match="not float64"):
        asarray(DlPackArray(np.zeros(3)))


def test_gpu_export_is_supported_only_on_cuda(gpu):
    array = asarray(np.zeros(3, np.float32), gpu)
    if gpu.name.startswith("cuda"):
        assert asarray(DlPackArray(array)).address == array.address
    else:
        with pytest.raises(BufferError, match="cannot be shared"):
            np.from_dlpack(array)
