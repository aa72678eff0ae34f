"""In-register quantization of a 32-value KV cache block, faster than `ops.quantize`."""

from collections.abc import Sequence

from quantlane.formats.definition import BlockFormat
from quantlane.formats.encoding import QuantizedBlock, get_encoder
from quantlane.formats.levels import ScalarLevels
from quantlane.lang import (
    Value,
    Variable,
    f32,
    fold,
    i32,
    loop,
    maximum,
    minimum,
    rint,
    select,
    target,
    total,
    u32,
)

_TRIAL_COUNT = 7  # candidate scales
_TRIAL_SPACING = 0.25  # difference between candidates in the code of the largest weight


def quantize_block(format: BlockFormat, weights: Sequence[Value]) -> dict[int, Value]:
    """Quantize `weights` and return the block's 32-bit words, keyed by byte offset."""
    encoder = get_encoder(format)
    assert isinstance(encoder.levels, ScalarLevels)
    codes, scale = _search_scale(weights, -format.zero_point, format.max_code - format.zero_point)
    min_level = int(encoder.levels.range_and_max_gap[0])
    half_scale = target().to_half(scale)
    unsigned_codes = [(code.to(i32) - min_level).bitcast(u32) for code in codes]
    return encoder.encode_fields(QuantizedBlock(half_scale, half_scale, (), (), unsigned_codes))


def _search_scale(
    weights: Sequence[Value], min_code: int, max_code: int
) -> tuple[list[Value], Value]:
    """Return the integer codes and the scale of the trial with the lowest squared error."""
    signed_max = fold(lambda a, b: select(abs(a) >= abs(b), a, b), weights)
    inverse_max = 1.0 / select(abs(signed_max) < 1e-20, 1.0, signed_max)

    def quantize_trial(trial: Value) -> tuple[list[Value], Value, Value]:
        inverse_scale = ((trial - _TRIAL_COUNT // 2) * _TRIAL_SPACING + min_code) * inverse_max
        codes = [minimum(maximum(rint(x * inverse_scale), min_code), max_code) for x in weights]
        dot_product = total([code * x for code, x in zip(codes, weights)])
        scale = dot_product / maximum(total([code * code for code in codes]), 1.0)
        error = total(
            [(residual := x - code * scale) * residual for code, x in zip(codes, weights)]
        )
        return codes, scale, error

    best_trial = Variable(0.0)
    min_error = Variable(3e38)
    for trial in loop(_TRIAL_COUNT, unroll=0):
        error = quantize_trial(trial.to(f32))[2]
        best_trial.set(select(error < min_error, trial.to(f32), best_trial))
        min_error.set(minimum(min_error, error))
    return quantize_trial(best_trial.get())[:2]
