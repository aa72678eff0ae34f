"""Memory accesses and workgroup operations match NumPy in every GPU backend."""

import numpy as np
import pytest

from quantlane import lang
from quantlane.arrays import asarray, copy_array, empty, zeros
from quantlane.devices.buffers import ELEMENT_TYPES, to_dtype
from quantlane.lang import Table, barrier, f16, f32, i32, shared, u8, u32, when, workgroup
from quantlane.lang.gpu.targets import gpu as get_gpu_target

DTYPES = [to_dtype(name) for name in ELEMENT_TYPES]
rng = np.random.default_rng(0)


def run_kernel(device, kernel, x, dtype=None, output_size=None, **constants):
    out = empty((output_size or x.size,), dtype or x.dtype, device)
    device.launch(kernel, (1,), asarray(x, device), out, **constants)
    return np.asarray(out)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strided_store_preserves_adjacent_elements(gpu, dtype):
    values = rng.integers(0 if dtype.kind == "u" else -100, 100, (2, 301)).astype(dtype)
    destination = asarray(values[0], gpu)
    copy_array(asarray(values[1], gpu)[3::2], destination[1:-2:2])
    values[0, 1:-2:2] = values[1, 3::2]
    np.testing.assert_array_equal(destination, values[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vector_and_scalar_accesses_share_buffer(gpu, dtype):
    def kernel(x, out):
        offset = 16 * workgroup(4)
        out.at(offset).write(x.at(offset).read(8)[::-1])
        out.at(offset + 8).write(x.at(offset + 8).read(4)[::-1])
        out.at(offset + 12).write(x.at(offset + 12).read(2)[::-1])
        swapped_pair = x[offset + 15], x[offset + 14]
        out[offset + 14], out[offset + 15] = swapped_pair

    x = rng.integers(0 if dtype.kind == "u" else -100, 100, 64).astype(dtype)
    permutation = [7, 6, 5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 13, 12, 15, 14]
    np.testing.assert_array_equal(
        run_kernel(gpu, kernel, x), x.reshape(4, 16)[:, permutation].ravel()
    )


def test_int64_id_above_32_bits_fails_bounds_check(gpu):
    def kernel(ids, out):
        i = workgroup(5)
        out[i] = (ids[i] >= 0) & (ids[i] < 10)

    ids = np.array([3, -1, 2**32 + 3, -(2**32) + 3, 2**31])
    np.testing.assert_array_equal(run_kernel(gpu, kernel, ids, np.int32), [1, 0, 0, 0, 0])


def test_shared_memory_casts_reinterpret_bytes(gpu):
    def kernel(x, out):
        i = workgroup(32)
        f16_buffer = shared(f16, 32)
        f16_buffer[i] = x[i]
        barrier()
        with when(i < 4):
            out.at(4 * i).write((f16_buffer.cast(u32) + 4 * i).read(4))
        out[16 + i] = f16_buffer.cast(u8)[2 * i + 1]

    x = rng.standard_normal(32).astype(np.float16)
    expected = np.concatenate([x.view(np.uint32), x.view(np.uint8)[1::2]])
    np.testing.assert_array_equal(run_kernel(gpu, kernel, x, np.uint32, 48), expected)


def test_special_float_constants_are_bit_exact(gpu):
    constants = [np.inf, -np.inf, np.nan, -0.0, 1e-30, -3.4028235e38, 0.1]

    def kernel(x, out):
        for i, constant in enumerate(constants):
            out[i] = constant
        out.base_pointer.cast(i32)[7] = -(2**31)

    expected = np.float32([*constants, -0.0])
    actual = run_kernel(gpu, kernel, np.ones(8, np.float32))
    np.testing.assert_array_equal(actual.view("u4"), expected.view("u4"))


def test_input_and_output_arguments_can_alias(gpu):
    def kernel(a, b, out):
        i = workgroup(32)
        out[i] = a[i] + b[i]

    x = asarray(np.arange(64, dtype=np.float32), gpu)
    gpu.launch(kernel, (1,), x[:32], x[32:], x[:32])
    np.testing.assert_array_equal(x[:32], 32 + 2 * np.arange(32))


@pytest.mark.parametrize("thread_count", [4, 64, 512])
def test_workgroup_reductions_and_shuffles_match_numpy(any_gpu, thread_count):
    thread_count = min(thread_count, any_gpu.target.max_threads)

    def kernel(x, out):
        i = workgroup(thread_count)
        out[i] = get_gpu_target().reduce_workgroup(lang.Value.__add__, x[i])
        out[thread_count + i] = get_gpu_target().shuffle_xor(x[i], thread_count // 2)
        out[2 * thread_count + i] = get_gpu_target().reduce_neighbours(lang.maximum, x[i], 4)

    x = rng.integers(-999, 999, thread_count, np.int32)
    shuffled_values = np.roll(x, thread_count // 2)
    group_maxima = x.reshape(-1, 4).max(1).repeat(4)
    expected = np.concatenate([np.full(thread_count, x.sum()), shuffled_values, group_maxima])
    np.testing.assert_array_equal(
        run_kernel(any_gpu, kernel, x, output_size=3 * thread_count), expected
    )


def test_dot4_multiplies_signed_bytes(any_gpu):
    def kernel(x, out):
        i = workgroup(32)
        out[i] = get_gpu_target().dot4(x[i], x[i + 32], i)

    x = rng.integers(-128, 128, (2, 32, 4), np.int8)
    actual = run_kernel(any_gpu, kernel, x.reshape(-1).view(np.uint32), np.int32, 32)
    np.testing.assert_array_equal(actual, (x[0].astype(int) * x[1]).sum(1) + np.arange(32))


def test_table_lookup_with_atomic_add_computes_histogram(gpu):
    words = rng.integers(0, 8, 300, np.uint32)
    table = Table(lambda: words)

    def kernel(counts):
        i = workgroup(50) + 50 * lang.grid_position()[0]
        counts.at(table[i]).atomic_add(1)

    counts = zeros((8,), np.int32, gpu)
    gpu.launch(kernel, (6,), counts)
    np.testing.assert_array_equal(counts, np.bincount(words))


def test_kernel_exceeding_shared_memory_is_rejected(limited_gpu):
    def kernel(x, out):
        tile = shared(f32, 4097)
        tile[0] = x[0]
        out[0] = tile[0]

    with pytest.raises(ValueError, match="16400 bytes of shared memory"):
        run_kernel(limited_gpu, kernel, np.ones(1, np.float32))
