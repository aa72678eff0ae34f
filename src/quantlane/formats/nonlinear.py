"""4-bit formats with 16 non-uniformly spaced levels."""

from collections.abc import Iterator, Sequence
from typing import Any

from quantlane.formats.bits import byte, field, half, look_up_nibbles
from quantlane.formats.codebooks import get_gguf_quant_class
from quantlane.formats.definition import block_format
from quantlane.formats.encoding import encoder, packed, woven
from quantlane.formats.sub_block import Run
from quantlane.lang import Value, f32, i32, select


def _get_code_table(format_name: str, zero_point: int) -> list[int]:
    return [level + zero_point for level in get_gguf_quant_class(format_name).kvalues]


class _LazyLevels(Sequence[float]):
    """A format's levels, loaded on first use because `gguf` is slow to import."""

    def __init__(self, format_name: str) -> None:
        self._format_name = format_name

    def __len__(self) -> int:
        return 16

    def __getitem__(self, code: Any) -> Any:
        return get_gguf_quant_class(self._format_name).kvalues[code]


@block_format(32, largest=241, zero=128, d=2, qs=16)
def IQ4_NL(block: Any) -> Iterator[Run]:
    yield Run(look_up_nibbles(_get_code_table("IQ4_NL", 128), block.qs), half(block.d))


@encoder(IQ4_NL, _LazyLevels("IQ4_NL"))
def _(block: Any) -> Any:
    return {"d": block.d, "qs": packed(woven(block.codes, 2, 16), 4)}


@block_format(256, largest=241, zero=128, d=2, scales_h=2, scales_l=4, qs=128)
def IQ4_XS(block: Any) -> Iterator[Run]:
    for j in range(8):
        sub_scale = (field(block.scales_l, j, 4) | block.scales_h.bits(2 * j, 2) << 4) - 32
        yield Run(
            look_up_nibbles(_get_code_table("IQ4_NL", 128), block.qs[4 * j :][:4]),
            half(block.d),
            sub_scale,
        )


@encoder(IQ4_XS, _LazyLevels("IQ4_NL"), steps=range(-32, 32))
def _(block: Any) -> Any:
    scales = {"scales_h": packed(block.steps, 2, 4), "scales_l": packed(block.steps, 4)}
    return {"d": block.d, **scales, "qs": packed(woven(block.codes, 2, 16), 4)}


def _decode_e8m0_halved(bits: Value) -> Value:
    """Decode an E8M0 scale as 2^(bits - 128), halved because levels are twice the FP4 values.

    The result is subnormal if `bits < 2`.
    """
    return select(bits < 2, (bits + 1) << 21, (bits - 1) << 23).bitcast(f32)


@block_format(32, largest=24, zero=12, e=1, qs=16)
def MXFP4(block: Any) -> Iterator[Run]:
    yield Run(look_up_nibbles(_get_code_table("MXFP4", 12), block.qs), _decode_e8m0_halved(block.e))


@encoder(MXFP4, _LazyLevels("MXFP4"), scales=(253, _decode_e8m0_halved))
def _(block: Any) -> Any:
    return {"e": block.steps[0], "qs": packed(woven(block.codes, 2, 16), 4)}


def _decode_e4m3_halved(bits: Value) -> Value:
    """Decode an unsigned E4M3 scale times 0.5, including subnormals. 0x7F (NaN) decodes to 0."""
    magnitude = bits & 0x7F
    normal_value = ((magnitude << 20) + (119 << 23)).bitcast(f32)
    value = select(magnitude < 8, magnitude.bitcast(i32).to(f32) * 2.0**-10, normal_value)
    return select(bits == 0x7F, 0.0, value)


@block_format(64, largest=24, zero=12, scales=4, qs=32)
def NVFP4(block: Any) -> Iterator[Run]:
    for j in range(4):
        words = look_up_nibbles(_get_code_table("NVFP4", 12), block.qs[2 * j :][:2])
        yield Run(words, _decode_e4m3_halved(byte(block.scales, j)))


@encoder(NVFP4, _LazyLevels("NVFP4"), scales=(127, _decode_e4m3_halved))
def _(block: Any) -> Any:
    return {"scales": packed(block.steps, 8), "qs": packed(woven(block.codes, 2, 8), 4)}
