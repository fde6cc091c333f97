"""The two calls of the CUDA driver that a launch needs, by ctypes. The layouts and numbers are those of `cuda.h`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..torch_private.launch import cuda_calls

TENSOR_MAP_BYTES = 128
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_NO_INTERLEAVE, _L2_PROMOTION_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
# Up to 13.1 the driver sets a bit that is wrong for a tensor under 128 KiB. CUTLASS and Triton 3.8 clear it too.
LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, FAULTY_BIT = 13010, 128 * 1024, 1 << 21


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_MAY_START_EARLY = ctypes.pointer(LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


def launch_config(grid: tuple[int, int, int], warps: int, shared_bytes: int, starts_early: bool) -> LaunchConfig:
    """A kernel that `starts_early` is a programmatic dependent launch."""
    return LaunchConfig(grid, (32 * warps, 1, 1), shared_bytes, None, _MAY_START_EARLY, starts_early)


class TensorMapLayout(NamedTuple):
    """The axes are listed innermost first."""

    data_type: int  # a CUtensorMapDataType
    swizzle: int  # a CUtensorMapSwizzle
    shape: Sequence[int]
    byte_strides: Sequence[int]
    box: Sequence[int]

    @property
    def is_small(self) -> bool:
        last_byte = sum((size - 1) * stride for size, stride in zip(self.shape, self.byte_strides, strict=True))
        return last_byte + 1 < _SMALL_TENSOR_BYTES


class Driver:
    """With what a launch needs of torch's own CUDA state."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.launch_kernel: Callable[[int, int, int, None], int] = self._library.cuLaunchKernelEx
        self._library.cuLaunchKernelEx.argtypes = [c_void_p] * 4
        self.current_device, self.current_stream, self.empty_strided = cuda_calls()
        self.check(self._library.cuDriverGetVersion(ctypes.byref(version := c_int())))
        self._version = version.value

    def check(self, result: int) -> None:
        if result:
            self._library.cuGetErrorString(result, ctypes.byref(text := ctypes.c_char_p()))
            raise RuntimeError(f"CUDA error {result}: {(text.value or b'unknown').decode()}")

    def tensor_map_encoder(self, layout: TensorMapLayout) -> Callable[[int], bytes]:
        """From the address of a tensor of that layout to its CUtensorMap."""
        rank = len(layout.shape)
        is_faulty = self._version <= LAST_FAULTY_DRIVER and layout.is_small
        sizes = (c_uint64 * rank)(*layout.shape), (c_uint64 * rank)(*layout.byte_strides[1:])
        boxes = (c_uint * rank)(*layout.box), (c_uint * rank)(*[1] * rank)
        modes = _NO_INTERLEAVE, layout.swizzle, _L2_PROMOTION_128_BYTES, _FILL_WITH_ZEROS

        def encode(address: int) -> bytes:
            room = (ctypes.c_char * (2 * TENSOR_MAP_BYTES))()
            aligned = -ctypes.addressof(room) % TENSOR_MAP_BYTES
            words: Any = (c_uint64 * (TENSOR_MAP_BYTES // 8)).from_buffer(room, aligned)
            encode_tiled = self._library.cuTensorMapEncodeTiled
            self.check(encode_tiled(words, layout.data_type, rank, c_void_p(address), *sizes, *boxes, *modes))
            if is_faulty:
                words[1] &= ~FAULTY_BIT
            return bytes(words)

        return encode


@functools.cache
def driver() -> Driver:
    return Driver()
