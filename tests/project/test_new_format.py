"""A user-defined format is validated, and runs in every matmul on every device."""

import itertools
from unittest import mock

import numpy as np
import pytest
from harness import compute_nmse
from weights import NMSE_BOUNDS, make_gaussian

import quantlane as ql
from quantlane.devices import get_device
from quantlane.formats import (
    byte,
    byte_bits,
    definition,
    encoder,
    encoding,
    field,
    half,
    look_up_nibbles,
    nibbles,
    packed,
    spread_bits,
    woven,
)
from quantlane.ops.quantize import validate_round_trip


@pytest.fixture(scope="module", autouse=True)
def _register_custom_format():
    with mock.patch.dict(definition.FORMATS):

        @ql.block_format(64, largest=3, zero=2, d=2, steps=2, qs=16)
        def Q2_X(b):
            """Four sub-blocks with 4-bit scales. Byte i holds code i of every sub-block."""
            for j in range(4):
                codes = [byte_bits(word, 2 * j, 2) for word in b.qs]
                yield ql.Run(codes, half(b.d), step=b.steps.bits(4 * j, 4))

        yield


def make_custom_weight(shape, device):
    """Return a random Q2_X tensor, and its values decoded with NumPy."""
    rng = np.random.default_rng(0)
    sub_block_indices = np.arange(4)[:, None]
    blocks = np.empty(np.prod(shape) // 64, [("d", "<f2"), ("steps", "<u2"), ("qs", "u1", 16)])
    blocks["d"] = rng.uniform(1e-3, 2e-3, len(blocks))
    blocks["steps"] = rng.integers(0, 1 << 16, len(blocks))
    blocks["qs"] = rng.integers(0, 256, (len(blocks), 16))
    steps = blocks["steps"][:, None, None] >> 4 * sub_block_indices & 15
    codes = blocks["qs"][:, None] >> 2 * sub_block_indices & 3
    values = (blocks["d"][:, None, None].astype(float) * steps * (codes - 2)).reshape(shape)
    return ql.QuantizedTensor.from_bytes(blocks.tobytes(), "Q2_X", shape, device), values


def test_custom_format_is_listed_and_dequantizes(device):
    w, values = make_custom_weight((43, 320), device)
    assert "Q2_X" in ql.list_formats()
    np.testing.assert_array_equal(ql.dequantize(w), values)


@pytest.mark.smoke
@pytest.mark.parametrize("token_count", [1, 40])
def test_linear_matches_reference(token_count, device):
    w, values = make_custom_weight((83, 1280), device)
    x = make_gaussian(token_count, 1280)
    assert compute_nmse(ql.linear(x, w), x @ values.T) <= NMSE_BOUNDS["fast"]


@pytest.mark.smoke
@pytest.mark.parametrize("token_count", [1, 40])
def test_expert_linear_matches_reference(token_count, device):
    w, values = make_custom_weight((5, 43, 320), device)
    x = make_gaussian(token_count, 320)
    ids = np.random.default_rng(0).integers(0, 5, (token_count, 3))
    expected = np.einsum("tk,tumk->tum", x, values[ids])
    assert compute_nmse(ql.expert_linear(x, w, ids), expected) <= NMSE_BOUNDS["fast"]


def test_invalid_definition_raises_descriptive_error():
    with pytest.raises(ValueError, match="32, 64, 128 or 256 weights"):
        ql.block_format(48, largest=3, qs=12)
    with pytest.raises(ValueError, match="field qs must have"):
        ql.block_format(32, largest=3, qs=6)

    with pytest.raises(TypeError, match="qs must be an integer"):
        ql.block_format(32, largest=3, qs=16.0)
    with pytest.raises(ValueError, match="built-in format named Q4_0 already"):
        define_format(lambda b: [], name="Q4_0")


def define_format(decode, name="CUSTOM", weights=32, max_code=15):
    """Register a format with Q4_0's fields. Return the same 3 rows in that format and in Q4_0."""
    decode.__name__ = name
    ql.block_format(weights, largest=max_code, zero=min(8, max_code), d=2, qs=16)(decode)
    q4_0_weight = ql.quantize(make_gaussian(3, 32), "Q4_0")
    return ql.QuantizedTensor.from_bytes(q4_0_weight.to_bytes(), name, (3, weights)), q4_0_weight


def make_run(b, **overrides):
    return ql.Run(**{"words": nibbles(b.qs), "scale": half(b.d), **overrides})


@pytest.mark.parametrize(
    ("error_type", "message", "decode"),
    [
        (TypeError, "scale must be an f32.*half", lambda b: [make_run(b, scale=b.d)]),
        (TypeError, "scale must be an f32", lambda b: [make_run(b, scale=b.qs)]),
        (TypeError, "minimum must be an f32", lambda b: [make_run(b, minimum=b.d)]),
        (TypeError, "step must be an integer", lambda b: [make_run(b, step=half(b.d))]),
        (TypeError, "step must be an integer", lambda b: [make_run(b, step=0.5)]),
        (TypeError, "words must be a list", lambda b: [ql.Run(half(b.d), nibbles(b.qs))]),
        (TypeError, "words must be integers", lambda b: [make_run(b, words=[half(b.d)] * 8)]),
        (TypeError, "words must be integers", lambda b: [make_run(b, words=[b.d > 0] * 8)]),
        (TypeError, "must yield Run objects", lambda b: [(nibbles(b.qs), half(b.d))]),
        (TypeError, "must `yield`", lambda b: make_run(b)),
        (TypeError, "half expects", lambda b: [make_run(b, scale=half(half(b.d)))]),
        (TypeError, "half expects", lambda b: [make_run(b, scale=half(b.qs))]),
        (TypeError, "indexes", lambda b: [make_run(b, step=byte(b.d, 1))]),
        (ValueError, "yields 0 sub-blocks", lambda b: []),
        (ValueError, "yields 1 sub-block of 16", lambda b: [make_run(b, words=b.qs)]),
        (ValueError, "yields 2 sub-blocks of 32", lambda b: [make_run(b)] * 2),
        (ValueError, "more than 16", lambda b: itertools.repeat(make_run(b))),
        (
            ValueError,
            "a minimum",
            lambda b: [make_run(b, words=b.qs, minimum=m) for m in (1, None)],
        ),
        (ValueError, "`largest` is 15", lambda b: [make_run(b, words=b.qs)] * 2),
        (ValueError, "fit in a byte", lambda b: [byte_bits(b.qs[0], 6, 4)]),
        (ValueError, "0 to 255", lambda b: look_up_nibbles(range(-8, 8), b.qs)),
    ],
)
def test_invalid_decoder_raises_descriptive_error(error_type, message, decode):
    with pytest.raises(error_type, match=message):
        define_format(decode)


def test_overflowing_sub_scale_is_rejected():
    with pytest.raises(ValueError, match=r"multiply Run\.step into Run\.scale"):
        define_format(lambda b: [make_run(b, step=-40000)] * 2, weights=64)


@pytest.mark.smoke
def test_max_code_is_validated_against_tensor_data(device):
    @ql.block_format(32, largest=9, d=2, qs=16)
    def DIGITS(b):
        yield make_run(b)

    data = bytearray((np.float16(1).tobytes() + b"\x99" * 16) * 40)
    w = ql.QuantizedTensor.from_bytes(data, "DIGITS", (2, 20, 32), device)
    assert (np.asarray(ql.dequantize(w)) == 9).all()
    data[-1] = 0xA9
    with pytest.raises(ValueError, match="the code 10, but the format's `largest` is 9"):
        ql.QuantizedTensor.from_bytes(data, "DIGITS", (2, 20, 32), device)


@pytest.mark.parametrize("token_count", [1, 8])
def test_decoder_accepts_python_constants(token_count, device):
    w, _ = define_format(lambda b: [make_run(b, scale=0.5, step=-3, minimum=2)])
    x = make_gaussian(token_count, 32)
    data = w.to_bytes().reshape(3, 18)[:, 2:].astype(int)
    values = -1.5 * (np.hstack([data & 15, data >> 4]) - 8) - 2
    assert compute_nmse(ql.linear(x, w.to(device)), x @ values.T) <= NMSE_BOUNDS["fast"]


def test_bit_helpers_accept_unaligned_offsets(device):
    def decode(b):  # the 3-bit field at index 10 spans two words
        yield ql.Run([spread_bits(b.qs[0], 6, 1)] * 8, 1.0, step=field(b.qs, 10, 3))

    w, _ = define_format(decode)
    bits = np.unpackbits(w.to_bytes().reshape(3, 18)[:, 2:], 1, bitorder="little").astype(int)
    expected = (np.tile(bits[:, 6:10], 8) - 8) * (bits[:, 30:33] @ [1, 2, 4])[:, None]
    np.testing.assert_array_equal(ql.dequantize(w.to(device)), expected)


def test_redefinition_affects_only_new_tensors():
    old_weight, q4_0_weight = define_format(lambda b: [make_run(b)])
    x = make_gaussian(32)
    expected = ql.linear(x, old_weight)
    new_weight, _ = define_format(lambda b: [make_run(b, step=2)])
    np.testing.assert_array_equal(expected, ql.linear(x, q4_0_weight))
    np.testing.assert_array_equal(ql.linear(x, new_weight), 2 * expected)
    np.testing.assert_array_equal(ql.linear(x, old_weight.row_slice(0, 3)), expected)


@pytest.mark.parametrize("name", ["q8_0", "bf16", "Mxfp4"])
def test_format_names_are_case_insensitive(name):
    w = ql.quantize(make_gaussian(2, 32), name)
    restored_tensor = ql.QuantizedTensor.from_bytes(w.to_bytes(), name, w.shape)
    assert w.format == restored_tensor.format == name.upper()


def test_custom_encoder_is_validated_and_round_trips(device):
    format = definition.FORMATS["Q2_X"]
    x = make_gaussian(20, 128)
    with mock.patch.dict(encoding._ENCODERS):
        with pytest.raises(ValueError, match="Q2_X has no encoder"):
            ql.quantize(x, "Q2_X", device)
        encoder(format, steps=range(16))(lambda b: {"d": b.d, "qs": packed(b.codes, 2)})
        with pytest.raises(ValueError, match=r"returned the fields .*, expected d, steps, qs"):
            ql.quantize(x, "Q2_X", device)

        @encoder(format, steps=range(16))
        def _(b):
            return {"d": b.d, "steps": packed(b.steps, 4), "qs": packed(woven(b.codes, 4, 16), 2)}

        assert compute_nmse(np.asarray(ql.dequantize(ql.quantize(x, "Q2_X", device))), x) < 0.15


@pytest.mark.parametrize(
    ("options", "interleave_distance", "step_shift"),
    [
        ({"steps": range(16)}, 1, 0),
        ({"steps": range(16)}, 16, 1),
        ({"steps": range(1, 17)}, 16, 0),
        ({"steps": range(16), "levels": [-1, 0, 1, 2]}, 16, 0),
    ],
    ids=["code_order", "step_bits", "step_range", "levels"],
)
def test_encoder_that_does_not_match_decoder_is_rejected(options, interleave_distance, step_shift):
    with mock.patch.dict(encoding._ENCODERS):

        @encoder(definition.FORMATS["Q2_X"], **options)
        def _(b):
            codes = packed(woven(b.codes, 4, interleave_distance), 2)
            return {"d": b.d, "steps": packed(b.steps, 4, step_shift), "qs": codes}

        for _ in range(2):
            with pytest.raises(ValueError, match="encoder of Q2_X does not match its decoder"):
                ql.quantize(np.zeros((1, 64), np.float32), "Q2_X")


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "NVFP4", "IQ3_XXS"])
def test_builtin_encoder_passes_round_trip_validation(name):
    builtin_encoder = encoding.get_encoder(definition.FORMATS[name])
    assert builtin_encoder.is_builtin
    validate_round_trip(builtin_encoder, get_device("cpu"))
