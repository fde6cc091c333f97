"""What Triton's interpreter lacks. Imported only under TRITON_INTERPRET=1."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter

_lock = threading.Lock()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """The interpreter patches Triton's modules while it runs, and numpy warns of infinities that kernels intend."""
    with _lock, interpreter.np.errstate(all="ignore"):
        yield


class Math:
    """Stands in for libdevice, by way of torch's function of the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(torch, {"rint": "round"}.get(name, name))

        def call(*args: Any) -> Any:
            data = function(*(torch.tensor(x.handle.data) if isinstance(x, tl.tensor) else x for x in args)).numpy()
            scalars = not any(isinstance(x, tl.tensor) and x.shape for x in args)
            kind = tl.float32 if scalars else tl.block_type(tl.float32, list(data.shape))
            return tl.tensor(interpreter.TensorHandle(data, tl.float32), kind)

        return call


def _allow_runtime_loop_bounds() -> None:
    """Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


def _give_comparisons_their_type() -> None:
    """The interpreter labels one with its operands' type, to which a scalar is then converted as it is broadcast."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def patched(builder: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary_op(builder, left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = patched


_allow_runtime_loop_bounds()
_give_comparisons_their_type()
