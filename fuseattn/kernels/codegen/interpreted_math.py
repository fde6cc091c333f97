"""libdevice, which Triton's interpreter lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter

from ...ir.table import OPS


class Math:
    """Stands in for libdevice, by way of torch's function of the same name, or else the table's."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(torch, {"rint": "round"}.get(name, name), None) or OPS[name].evaluate

        def call(*args: Any) -> Any:
            data = function(*(torch.tensor(x.handle.data) if isinstance(x, tl.tensor) else x for x in args)).numpy()
            scalars = not any(isinstance(x, tl.tensor) and x.shape for x in args)
            kind = tl.float32 if scalars else tl.block_type(tl.float32, list(data.shape))
            return tl.tensor(interpreter.TensorHandle(data, tl.float32), kind)

        return call
