"""The kernel language's operators and primitives match NumPy on every device."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from quantlane import lang
from quantlane.arrays import asarray, empty, to_contiguous
from quantlane.lang import (
    BitField,
    Table,
    Team,
    Variable,
    grid_position,
    i32,
    loop,
    otherwise,
    target,
    u32,
    when,
)

rng = np.random.default_rng(0)
WORDS = rng.integers(0, 2**32, 1001, dtype=np.uint32)


def map_kernel(x, out, *, function):
    team = Team()
    for i in team.columns(x.shape[0]):
        team.store(out, i, value=function(team.load(x, i)))


def map_on_device(function, x, device, dtype=None):
    out = empty(x.shape, dtype or x.dtype, device)
    device.launch(map_kernel, (1,), asarray(x, device), out, function=function)
    return np.asarray(out)


@pytest.mark.smoke
def test_integer_operators_respect_signedness(device):
    def apply_operators(x):
        return (x >> 3 ^ x * 7) + (x.bitcast(i32) >> 30).bitcast(u32) - x % 10 + (~x & 0xF0000000)

    x = WORDS
    expected = (
        (x >> 3 ^ x * 7) + (x.view(np.int32) >> 30).view(np.uint32) - x % 10 + (~x & 0xF0000000)
    )
    np.testing.assert_array_equal(map_on_device(apply_operators, x, device), expected)


def test_fma_and_abs_accept_integers(device):
    actual = map_on_device(lambda x: lang.fma(abs(x), 3, x >> 1), WORDS, device)
    np.testing.assert_array_equal(actual, WORDS * 3 + (WORDS >> 1))


@pytest.mark.parametrize("table_size", [8, 16])
@pytest.mark.parametrize("nibble_index", [0, 1])
def test_lookup_nibbles_matches_table_indexing(device, table_size, nibble_index):
    table = rng.integers(0, 256, table_size, np.uint8)
    words = WORDS & (table_size - 1) * 0x11111111
    actual = map_on_device(
        lambda x: target().lookup_nibbles(table.tolist(), x)[nibble_index], words, device
    )
    expected = table[words.view(np.uint8) >> 4 * nibble_index & 15]
    np.testing.assert_array_equal(actual.view(np.uint8), expected)


@pytest.mark.parametrize("level_count", [1, 2, 9, 15, 16, 20])
def test_staircase_matches_searchsorted(device, level_count):
    edges = np.sort(rng.standard_normal(level_count - 1, np.float32))
    heights = rng.integers(-99, 99, level_count)
    x = np.concatenate([2 * rng.standard_normal(999, np.float32), edges])
    actual = map_on_device(
        lambda x: target().staircase(x, edges.tolist(), heights.tolist()), x, device
    )
    np.testing.assert_array_equal(actual, heights[np.searchsorted(edges, x)])


@pytest.mark.parametrize("start", [0, 12, 28])
def test_spread_bits_expands_bits_to_bytes(device, start):
    actual = map_on_device(lambda x: target().spread_bits(x, start, 0x90), WORDS, device)
    expected = (WORDS[:, None] >> start + np.arange(4) & 1) * 0x90
    np.testing.assert_array_equal(actual.view(np.uint8), expected.ravel())


@pytest.mark.parametrize(("start", "width"), [(0, 8), (24, 8), (0, 7), (9, 7), (25, 7)])
def test_spread_signs_sets_nibble_sign_bits(device, start, width):
    actual = map_on_device(
        lambda x: target().spread_signs(BitField(x, start, width)), WORDS, device
    )
    signs = WORDS[:, None] >> start + np.arange(8) & 1
    if width == 7:
        signs[:, 7] = signs[:, :7].sum(axis=1) % 2
    np.testing.assert_array_equal(actual, signs @ (4 << np.array([0, 8, 16, 24, 4, 12, 20, 28])))


@pytest.mark.parametrize(
    ("low_width", "high_width", "distinct_byte_count"),
    [(8, 0, 16), (8, 0, 17), (9, 0, 9), (8, 1, 8), (8, 2, 9), (8, 3, 9), (8, 4, 256), (4, 0, 5)],
)
def test_table_entries_are_gathered_by_bit_fields(
    device, low_width, high_width, distinct_byte_count
):
    byte_values = rng.permutation(256).astype(np.uint8)[:distinct_byte_count]
    table = Table(lambda: rng.choice(byte_values, 4 << low_width + high_width))
    low_offsets = (0, 8, 16, 0)
    high_offsets = (3, 7, 14, 28)

    def compute_checksum(x):
        low_fields = [
            BitField(word, start, low_width) for word, start in zip((x, x, ~x, ~x), low_offsets)
        ]
        high_fields = (
            [BitField(x, start, high_width) for start in high_offsets] if high_width else None
        )
        entries = table.gather(low_fields, high_fields)
        return lang.total([entry * (2 * i + 1) for i, entry in enumerate(entries)])

    indices = np.stack([WORDS, WORDS, ~WORDS, ~WORDS], axis=1) >> low_offsets & (1 << low_width) - 1
    indices |= (WORDS[:, None] >> high_offsets & (1 << high_width) - 1) << 8
    expected = table.words[indices] @ np.uint32([1, 3, 5, 7])
    np.testing.assert_array_equal(map_on_device(compute_checksum, WORDS, device), expected)


def test_exp_and_log_are_accurate(device):
    x = np.linspace(-80, 80, 999, dtype=np.float32)
    # GPUs compute 2^(x * log2(e)), and rounding the exponent adds up to 80 * 2^-23 relative error.
    tolerance = 2e-5 if device.target.is_gpu else 4e-7
    np.testing.assert_allclose(
        map_on_device(lang.exp, x, device), np.exp(x.astype(float)), tolerance
    )
    np.testing.assert_allclose(map_on_device(lang.log, np.exp(x), device), x, 1e-6, 1e-6)
    np.testing.assert_array_equal(map_on_device(lang.exp, np.float32([-1e30, -200]), device), 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_float_conversion_matches_numpy(device, dtype):
    all_values = np.arange(65536, dtype=np.uint16).view(dtype)
    actual = np.asarray(to_contiguous(asarray(all_values, device), np.float32))
    np.testing.assert_array_equal(actual, all_values.astype(np.float32))
    x = (rng.standard_normal(9999) * 10 ** rng.uniform(-9, 6, 9999)).astype(np.float32)
    x[:3] = np.nan, np.inf, -np.inf
    actual = np.asarray(to_contiguous(asarray(x, device), dtype)).astype(np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual, x.astype(dtype).astype(np.float32))


@pytest.mark.smoke
def test_control_flow_on_2d_grid_matches_python(device):
    def kernel(out, limit):
        row, column = grid_position()
        accumulator = Variable(0, i32)
        for i in loop(row, limit, 2):
            lang.break_if(i > 6)
            with when(i % 3 == column):
                accumulator += i
            with otherwise():
                accumulator -= 1
        out[row, column] = accumulator

    out = empty((9, 3), np.int32, device)
    device.launch(kernel, (9, 3), out, 8)
    expected = [
        [sum(i if i % 3 == column else -1 for i in range(row, 7, 2)) for column in range(3)]
        for row in range(9)
    ]
    np.testing.assert_array_equal(out, expected)


def test_bool_of_traced_value_raises_type_error(device):
    with pytest.raises(TypeError, match="use `when`"):
        map_on_device(lambda x: x if x > 0 else -x, WORDS, device)


@pytest.mark.smoke
def test_strided_view_copy_matches_numpy(device):
    host_array = rng.standard_normal((5, 6, 37), np.float32)
    for index in [np.s_[::-1], np.s_[:, 2], np.s_[..., ::-3], np.s_[1:4, None, ::2, 5:]]:
        view = asarray(host_array, device)[index].transpose()
        np.testing.assert_array_equal(view, host_array[index].T)
        np.testing.assert_array_equal(to_contiguous(view), host_array[index].T)


@pytest.mark.smoke
def test_graph_replay_reads_updated_input(device):
    x = asarray(np.zeros(50, np.int32), device)
    out = empty((50,), np.int32, device)

    def double_value(value):
        return value * 2

    with device.record() as graph:
        kernel_input = x
        for _ in range(4):
            kernel_output = empty((50,), np.int32, device)
            device.launch(map_kernel, (1,), kernel_input, kernel_output, function=double_value)
            kernel_input = kernel_output
        device.launch(map_kernel, (1,), kernel_input, out, function=double_value)
    for start in (1, 7):
        x.fill_from(np.arange(start, start + 50))
        graph.replay()
        np.testing.assert_array_equal(out, 32 * np.arange(start, start + 50))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lang.exp, np.exp),
        (lang.log, np.log),
        (lang.sigmoid, scipy.special.expit),
        (lang.silu, lambda x: x * scipy.special.expit(x)),
        (lang.rint, np.rint),
        (lang.sqrt, np.sqrt),
    ],
)
def test_math_functions_match_numpy_for_all_magnitudes(device, function, reference):
    magnitudes = [0, 1, 1 + 1e-6, 87.2, 88.5, 88.72283, 88.72284, 104, 3.4e38, np.inf, np.nan]
    magnitudes += [*np.geomspace(2e-38, 3e38, 500), *np.linspace(0, 110, 500)]
    if function is lang.log:
        magnitudes += [1e-45, 1e-40]
    x = np.float32([magnitudes, np.negative(magnitudes)]).ravel()
    with np.errstate(all="ignore"):
        expected = reference(x.astype(float)).astype(np.float32)
    # A GPU may flush a subnormal to zero, which `silu` multiplies by up to 104.
    min_magnitude = 2.0**-126 if device.target.is_gpu else 2.0**-149
    atol = min_magnitude * (104 if function is lang.silu else 1)
    np.testing.assert_allclose(map_on_device(function, x, device), expected, 5e-7, atol)


def test_fast_math_functions_match_numpy_in_their_domain(device):
    x = np.linspace(-20, 20, 101, dtype=np.float32)
    sigmoid = scipy.special.expit(x)
    np.testing.assert_allclose(map_on_device(lang.fast_exp, x, device), np.exp(x), 1e-5)
    np.testing.assert_allclose(map_on_device(lang.fast_log, np.exp(x), device), x, 1e-6, 1e-6)
    np.testing.assert_allclose(map_on_device(lang.fast_sigmoid, x, device), sigmoid, 1e-5)
    np.testing.assert_allclose(map_on_device(lang.fast_silu, x, device), x * sigmoid, 1e-5)
