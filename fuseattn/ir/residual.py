"""Six more bits of a 16-bit result, which a site that trains may keep for its backward pass.

The gradient of a score is `weight * (d_weight - delta)`, where `delta = sum(result * d_result)` over the row. If one
key holds nearly all the weight, as an attention sink does, the result's rounding is most of that difference.

A code is seven bits of the float32 result: the six that follow its last 16-bit place, and that place itself, which
tells whether it was rounded up. A row's codes follow its two statistics, a byte each, and four of them never spell a
NaN. Within each run of 16 features they lie as a thread of the tensor cores holds them: 0, 1, 8, 9, 2, 3, 10, 11, ...
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .dtypes import DType
from .spec import Spec
from .training import is_core

CODE_BITS, FIRST_WORD, RUN = 7, 2, 16
_DROPPED_BITS = {DType.BFLOAT16: 16, DType.FLOAT16: 13}


def residual_shift(spec: Spec) -> int:
    """Where in the float32 a code begins. Zero if the spec keeps no residual."""
    return _DROPPED_BITS[spec.dtype] - (CODE_BITS - 1) if spec.residual and is_core(spec) else 0


def residual_words(spec: Spec, features: int) -> int:
    """Of 32 bits, for each row."""
    return (features + RUN - 1) // RUN * (RUN // 4) if residual_shift(spec) else 0


def encode_residual(spec: Spec, result: Tensor) -> Tensor:
    """The words for rows of float32 results."""
    codes = (result.view(torch.int32) >> residual_shift(spec) & 2**CODE_BITS - 1).to(torch.int8)
    runs = F.pad(codes, (0, -codes.shape[-1] % RUN)).unflatten(-1, (-1, 2, 4, 2))
    return runs.transpose(-3, -2).flatten(-4).view(torch.float32)
