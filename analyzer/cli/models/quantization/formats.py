"""How a quantized matrix is stored."""

from __future__ import annotations

from dataclasses import dataclass

from analyzer.predict.speed.demand import ceil_div

_TABLE_4_BITS, _TABLE_8_BITS = 16 * 4, 256 * 4  # bytes of bitsandbytes' tables of float32 values
_SCALES_PER_BLOCK = 256  # in its second quantization


@dataclass(frozen=True)
class Format:
    """Packed numbers, and a scale for each tile of ``rows`` outputs by ``group`` inputs. None is all of them."""

    bits: int
    group: int | None = None
    rows: int | None = 1
    scale_bits: int = 16
    zero_bits: int = 0  # of the zero point beside each scale
    bytes_per_input: int = 0  # as for GPTQ's g_idx, which gives each input its group
    other_bytes: int = 0  # as for a scale of the whole matrix, or of its activations
    compute: str = ""  # these two are as in Packing
    fused_rows: int = 1024  # where AutoAWQ changes kernels

    def nbytes(self, outputs: int, inputs: int) -> int:
        tiles = ceil_div(outputs, self.rows or outputs) * ceil_div(inputs, self.group or inputs)
        bits = outputs * inputs * self.bits + tiles * (self.scale_bits + self.zero_bits)
        return ceil_div(bits, 8) + inputs * self.bytes_per_input + self.other_bytes

    def __str__(self) -> str:
        if self.rows == 1:
            tile = f"in groups of {self.group}" if self.group else "with a scale for each output"
        else:
            tile = f"in blocks of {self.rows}x{self.group}" if self.group else "with one scale"
        return f"{self.bits} bits {tile}"


@dataclass(frozen=True)
class Blockwise(Format):
    """bitsandbytes' 4 bits, whose groups run through the flattened matrix. ``twice`` quantizes the scales too."""

    twice: bool = False
    fused_rows: int = 32  # it changes kernels between 8 and 512 rows, by the GPU and the shape

    def nbytes(self, outputs: int, inputs: int) -> int:
        blocks = ceil_div(outputs * inputs, self.group or 1)
        second_scales = 4 * ceil_div(blocks, _SCALES_PER_BLOCK) + _TABLE_8_BITS + 4  # the last is their offset
        return ceil_div(outputs * inputs, 2) + _TABLE_4_BITS + (blocks + second_scales if self.twice else 4 * blocks)

    def __str__(self) -> str:
        return super().__str__() + (" with double quantization" if self.twice else "")
