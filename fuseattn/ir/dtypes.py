"""The types of the expression language.

Every float is held as float32; a narrower type on a node means that its result is rounded to that type.
"""

from __future__ import annotations

import enum
import math
import struct
from fractions import Fraction

import torch

Number = bool | int | float
Interval = tuple[Number, Number]


class DType(enum.Enum):
    BOOL = "bool"
    INT32 = "i32"
    INT64 = "i64"
    FLOAT16 = "f16"
    BFLOAT16 = "bf16"
    FLOAT32 = "f32"
    # These are only ever loaded.
    INT8 = "i8"
    UINT8 = "u8"
    FLOAT8_E4M3 = "e4m3"
    FLOAT8_E5M2 = "e5m2"

    @property
    def is_float(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT8_E4M3, DType.FLOAT8_E5M2)

    @property
    def is_int(self) -> bool:
        return self in (DType.INT32, DType.INT64, DType.INT8, DType.UINT8)

    @property
    def kind(self) -> str:
        """The letter for it in the signature of an op."""
        return "f" if self.is_float else "i" if self.is_int else "b"

    @property
    def is_byte(self) -> bool:
        return self in BYTE_DTYPES.values()

    @property
    def is_half(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @property
    def limits(self) -> Interval:
        if self.is_float:
            return -math.inf, math.inf
        if self is DType.BOOL:
            return False, True
        if self is DType.UINT8:
            return 0, 255
        half = 2 ** (8 * TORCH_DTYPES[self].itemsize - 1)
        return -half, half - 1

    def convert(self, number: Number) -> Number:
        """Round or wrap a Python number as a tensor of this type would."""
        if self is DType.BOOL:
            return bool(number)
        if self.is_int:
            low, high = map(int, self.limits)
            if isinstance(number, float) and not low <= number <= high:
                raise OverflowError(f"each device has its own {self.value} for {number}")
            return (int(number) - low) % (high - low + 1) + low
        single = _round_trip("f", number if isinstance(number, float) else rounded_to_odd(number))
        if self is DType.FLOAT16:
            return _round_trip("e", single)
        if self is DType.BFLOAT16 and math.isfinite(single):
            (bits,) = struct.unpack("<I", struct.pack("<f", single))
            nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
            return struct.unpack("<f", struct.pack("<I", nearest_even))[0]
        return single


def rounded_to_odd(number: int | Fraction) -> float:
    """A float64 that rounds to the same float32 as the number does. The nearest float64 might round twice."""
    nearest = float(number)
    if nearest == number or struct.pack("<d", nearest)[0] & 1:
        return nearest
    return math.nextafter(nearest, math.inf if number > nearest else -math.inf)


def _round_trip(code: str, number: float) -> float:
    try:
        return struct.unpack("<" + code, struct.pack("<" + code, number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


TORCH_DTYPES = {
    DType.BOOL: torch.bool,
    DType.INT32: torch.int32,
    DType.INT64: torch.int64,
    DType.FLOAT16: torch.float16,
    DType.BFLOAT16: torch.bfloat16,
    DType.FLOAT32: torch.float32,
}
FROM_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
BYTE_DTYPES = {
    torch.int8: DType.INT8,
    torch.uint8: DType.UINT8,
    torch.float8_e4m3fn: DType.FLOAT8_E4M3,
    torch.float8_e5m2: DType.FLOAT8_E5M2,
}
TORCH_DTYPES |= {ours: theirs for theirs, ours in BYTE_DTYPES.items()}
