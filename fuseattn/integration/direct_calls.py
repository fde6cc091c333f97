"""Has Inductor's generated code call our operators without torch's dispatcher, which costs more than a launch."""

from __future__ import annotations

from ..ops.attention import DIRECT, DIRECT_OPERATORS
from ..torch_private.inductor import call_by_attribute


def register() -> None:
    for operator in DIRECT_OPERATORS:
        call_by_attribute(operator, DIRECT)
