"""`exp`, `log` and the activations built on them.

The plain functions are accurate for every f32. They detect and build infinities and NaNs as integer
bit patterns, because WGSL and SPIR-V leave the results of their built-in functions undefined for
those inputs.
The `fast_` functions use the target's cheapest instructions, and have a restricted domain.
"""

import math

from quantlane.lang.functions import fma, maximum, minimum, rint, select, target
from quantlane.lang.types import f32, i32
from quantlane.lang.values import Number, Value, as_value

# ln(2) = LN2_HIGH + LN2_LOW. The product of LN2_HIGH and any f32 exponent is exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = 1.4286068e-06
_MAGNITUDE_MASK = 0x7FFFFFFF
_INFINITY_BITS = 0x7F800000
_NEGATIVE_INFINITY_BITS = _INFINITY_BITS - 2**31  # as an i32
_NAN_BITS = 0x7FC00000
_MIN_NORMAL_BITS = 0x00800000
_MAX_EXP_ARGUMENT = 88.72283172607422  # the largest f32 whose exponential is finite
_MIN_EXP_ARGUMENT = -104.0  # exp(-104) rounds to 0 in f32


def exp(x: Number) -> Value:
    x = as_value(x).to(f32)
    is_nan = x.bitcast(i32) & _MAGNITUDE_MASK > _INFINITY_BITS
    clamped_x = minimum(maximum(select(is_nan, 0.0, x), _MIN_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    exponent = rint(clamped_x * (1 / math.log(2)))
    # `minimum` changes no value. It stops Mesa from folding LN2_HIGH + LN2_LOW into one constant.
    remainder = minimum(fma(exponent, -LN2_HIGH, clamped_x), 1.0)
    mantissa = compute_exp_series(fma(exponent, -LN2_LOW, remainder), degree=7)
    # 2^exponent may be outside the normal range, so multiply by two smaller powers of two.
    first_half = exponent.to(i32) >> 1
    second_half = exponent.to(i32) - first_half
    scaled_mantissa = (mantissa.bitcast(i32) + first_half * 2**23).bitcast(f32)
    result = scaled_mantissa * (second_half + 127 << 23).bitcast(f32)
    result_bits = select(x > _MAX_EXP_ARGUMENT, _INFINITY_BITS, result.bitcast(i32))
    return select(is_nan, _NAN_BITS, result_bits).bitcast(f32)


def log(x: Number) -> Value:
    x = as_value(x).to(f32)
    bits = x.bitcast(i32)
    # A subnormal equals its bits times 2^-149.
    is_subnormal = bits < _MIN_NORMAL_BITS
    result = compute_normal_log(select(is_subnormal, bits.to(f32), x))
    result_bits = select(is_subnormal, result - 149 * math.log(2), result).bitcast(i32)
    result_bits = select(bits >= _INFINITY_BITS, bits, result_bits)  # infinity or NaN
    result_bits = select(bits < 0, _NAN_BITS, result_bits)
    return select(bits & _MAGNITUDE_MASK == 0, _NEGATIVE_INFINITY_BITS, result_bits).bitcast(f32)


def sigmoid(x: Number) -> Value:
    x = as_value(x).to(f32)
    exp_negative_abs = exp(-abs(x))
    return select(x < 0.0, exp_negative_abs, 1.0) / (1.0 + exp_negative_abs)


def silu(x: Number) -> Value:
    return x * sigmoid(x)


def fast_exp(x: Value) -> Value:
    """Return e^x for x in [-87, 88]. Outside that range, the result may be 0 or infinity."""
    return target().fast_exp(x)


def fast_log(x: Value) -> Value:
    """Return the natural logarithm of `x`, which must be positive, normal and finite."""
    return target().fast_log(x)


def fast_sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + fast_exp(-x))


def fast_silu(x: Value) -> Value:
    return x / (1.0 + fast_exp(-x))


def compute_exp_series(x: Value, degree: int) -> Value:
    """Return e^x for |x| <= ln(2) / 2, by a Taylor series."""
    polynomial = as_value(1 / math.factorial(degree), x.type)
    for term_degree in reversed(range(degree)):
        polynomial = fma(polynomial, x, 1 / math.factorial(term_degree))
    return polynomial


def compute_normal_log(x: Value) -> Value:
    """Return the natural logarithm of a positive, normal and finite `x`, by a series."""
    bits = maximum(x, 2.0**-126).bitcast(i32)
    # a mantissa in [sqrt(1/2), sqrt(2)) needs few series terms
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (exponent << 23)).bitcast(f32)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    polynomial = as_value(2 / 9, x.type)
    for degree in (7, 5, 3, 1):
        polynomial = fma(polynomial, z * z, 2 / degree)
    return fma(exponent.to(f32), math.log(2), polynomial * z)
