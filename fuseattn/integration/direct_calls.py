"""Has Inductor's generated code call our operators without torch's dispatcher, which costs more than a launch."""

from __future__ import annotations

from .. import torch_private as private
from ..ops.attention import DIRECT, DIRECT_OPERATORS


def register() -> None:
    for operator in DIRECT_OPERATORS:
        private.call_by_attribute(operator, DIRECT)
