"""The encoder of each format, compared with ggml's and across devices."""

import numpy as np
import pytest
from weights import BLOCK_FORMATS, get_block_size, make_gaussian

import quantlane as ql
from quantlane.devices import get_device
from quantlane.formats import get_format
from quantlane.formats.encoding import get_encoder
from quantlane.lang import grid_position, target
from quantlane.ops.quantize import RowEncoder
from quantlane.ops.quantize.error_feedback import ErrorFeedback

RNG = np.random.default_rng(0)
# Like real weights: heavy-tailed, with magnitude and importance that vary by column.
WEIGHTS = (0.02 * RNG.standard_t(6, (70, 512)) * RNG.lognormal(0, 0.3, 512)).astype("f4")
IMPORTANCE = RNG.lognormal(0, 1.5, 512).astype("f4")
UNIFORM_IMPORTANCE = np.ones(512, "f4")


def get_block_format_params(*default_formats):
    """Parametrize all block formats. Formats not in `default_formats` need --exhaustive."""
    return [
        name if name in default_formats else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in BLOCK_FORMATS
    ]


def compute_weighted_error(values, importance=UNIFORM_IMPORTANCE):
    return ((np.asarray(values) - WEIGHTS) ** 2 @ importance).sum()


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["unweighted", "weighted"])
def test_quantization_error_does_not_exceed_ggml(format, importance):
    pytest.importorskip("llama_cpp")
    from peers import ggml

    actual_bytes = ql.quantize(WEIGHTS, format, importance=importance).to_bytes()
    actual = ggml.dequantize(actual_bytes, format, WEIGHTS.shape)
    reference = ggml.dequantize(ggml.quantize(WEIGHTS, format, importance), format, WEIGHTS.shape)
    column_weights = UNIFORM_IMPORTANCE if importance is None else importance
    assert compute_weighted_error(actual, column_weights) <= 1.001 * compute_weighted_error(
        reference, column_weights
    )


@pytest.mark.parametrize("format", ["IQ1_S", "IQ2_S", "IQ3_S"])
def test_codebook_search_matches_brute_force(format):
    codebook = get_encoder(get_format(format)).levels
    cpu = get_device("cpu")

    def find_nearest_levels(samples, importance, entries, indices, out):
        lane_offset = grid_position()[0] * target().lanes
        weights = [samples.at(i, lane_offset).load(target().lanes) for i in range(8)]
        levels_and_codes = codebook.find_nearest(
            weights, [importance[i] for i in range(8)], entries.base_pointer, indices.base_pointer
        )
        for i, (level, _) in enumerate(levels_and_codes):
            out.at(i, lane_offset).store(level)

    samples = (
        np.random.default_rng(1).uniform(-1, 1, (8, 512)).astype("f4") * codebook.entries.max()
    )
    importance = IMPORTANCE[:8]
    out = ql.asarray(np.zeros_like(samples))
    arrays = map(ql.asarray, (samples, importance, codebook.entries, codebook.index_table))
    cpu.launch(find_nearest_levels, (512 // cpu.target.lanes,), *arrays, out)
    target_values = (np.abs(samples) if codebook.sign_mode else samples).T.reshape(
        512, -1, 1, codebook.entry_size
    )
    costs = (target_values - codebook.entries) ** 2 * importance.reshape(-1, 1, codebook.entry_size)
    min_costs = costs.sum(axis=-1).min(axis=-1).sum(axis=-1)
    np.testing.assert_allclose(importance @ (samples - np.asarray(out)) ** 2, min_costs, rtol=1e-4)


@pytest.mark.parametrize("format", get_block_format_params("Q4_K", "IQ2_XXS", "NVFP4"))
def test_quantization_error_on_device_matches_cpu(format, device):
    device_weight = ql.quantize(WEIGHTS, format, device, IMPORTANCE)
    cpu_weight = ql.quantize(WEIGHTS, format, "cpu", IMPORTANCE)
    assert device_weight.device is device
    device_error = compute_weighted_error(ql.dequantize(device_weight), IMPORTANCE)
    cpu_error = compute_weighted_error(ql.dequantize(cpu_weight), IMPORTANCE)
    assert device_error == pytest.approx(cpu_error, rel=0.01)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_constant_blocks_round_trip_across_magnitudes(format):
    block_values = np.array([0, 1, -1, 0.37, -300, 3e4, 1e-30], np.float32)
    block_values = np.clip(block_values, -2000, 2000) if format == "NVFP4" else block_values
    values = ql.dequantize(
        ql.quantize(np.outer(block_values, UNIFORM_IMPORTANCE), format, importance=IMPORTANCE)
    )
    # MXFP4 scales have 1 significant bit, and NVFP4 scales have 4.
    has_coarse_scale = format in ("MXFP4", "NVFP4")
    np.testing.assert_allclose(
        values,
        np.outer(block_values, UNIFORM_IMPORTANCE),
        0.2 if has_coarse_scale else 0.04,
        atol=1e-29,
    )
    assert not values[0].any()


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("importance", [None, UNIFORM_IMPORTANCE], ids=["unweighted", "weighted"])
def test_unrepresentable_weights_are_rejected(format, importance):
    for invalid_value in np.nan, -np.inf, 1e12:
        weights = WEIGHTS[:3].copy()
        weights[2, 300] = invalid_value
        if format == "MXFP4" and invalid_value == 1e12:
            actual = ql.dequantize(ql.quantize(1e25 * weights, format, importance=importance))
            assert actual[2, 300] == pytest.approx(1e37, rel=0.25)
            continue
        with pytest.raises(
            ValueError, match=f"{format} cannot represent (NaN|weights of magnitude 1e)"
        ):
            ql.quantize(weights, format, importance=importance)


@pytest.mark.parametrize("shape", [(512,), (0, 512), (3, 0), (2, 3, 5, 256)], ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_quantize_accepts_empty_and_batched_shapes(shape, dtype):
    x = make_gaussian(*shape).astype(dtype)
    w = ql.quantize(x[..., ::-1], "Q6_K", importance=np.ones(shape[-1]))
    np.testing.assert_allclose(ql.dequantize(w), x[..., ::-1], atol=0.1)


def test_per_matrix_importance_matches_separate_calls():
    matrices = WEIGHTS.reshape(2, 35, 512)
    importance = np.stack([IMPORTANCE, 0 * UNIFORM_IMPORTANCE])
    expected = [
        ql.quantize(matrix, "Q3_K", importance=matrix_importance).to_bytes()
        for matrix, matrix_importance in zip(matrices, (IMPORTANCE, UNIFORM_IMPORTANCE))
    ]
    actual = ql.quantize(matrices, "Q3_K", importance=importance).to_bytes()
    assert np.array_equal(actual, np.concatenate(expected))


@pytest.mark.parametrize(
    "importance",
    [
        UNIFORM_IMPORTANCE[:-1],
        -UNIFORM_IMPORTANCE,
        np.nan * UNIFORM_IMPORTANCE,
        [UNIFORM_IMPORTANCE, UNIFORM_IMPORTANCE],
    ],
)
def test_invalid_importance_is_rejected(importance):
    with pytest.raises(ValueError, match="importance must"):
        ql.quantize(WEIGHTS, "Q4_K", importance=importance)


@pytest.mark.parametrize("format", get_block_format_params("Q4_K", "IQ4_NL", "IQ3_XXS"))
@pytest.mark.many_kernels
def test_error_feedback_reduces_output_error(format, device):
    """The input covariance has a decaying spectrum, like that of real activations."""
    rng = np.random.default_rng(1)
    quant_format = get_format(format)
    mixing_matrix = rng.standard_normal((512, 512)) / np.arange(1, 513) ** 0.7
    hessian = (mixing_matrix @ mixing_matrix.T * np.outer(IMPORTANCE, IMPORTANCE) ** 0.25).astype(
        "f4"
    )

    def compute_output_error(calibration, encoder_device):
        data = RowEncoder(quant_format, 512, get_device(encoder_device), calibration)(WEIGHTS)
        errors = ql.dequantize(ql.QuantizedTensor.from_bytes(data, format, WEIGHTS.shape)) - WEIGHTS
        return (errors @ hessian * errors).sum()

    feedback = ErrorFeedback.from_hessian(hessian, get_encoder(quant_format))
    feedback_error = compute_output_error(feedback, device)
    baseline_error = compute_output_error(hessian.diagonal(), "cpu")
    max_ratio = 0.5 if get_block_size(format) < 256 or "Q4" in format else 0.7
    assert feedback_error < max_ratio * baseline_error


def test_round_to_nearest_accepts_weights_above_f16_max():
    weights = np.linspace(0, 9e5, 32, dtype=np.float32)
    np.testing.assert_allclose(ql.dequantize(ql.quantize(weights, "Q4_1")), weights, atol=3.1e4)
