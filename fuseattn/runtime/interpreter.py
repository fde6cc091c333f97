"""What Triton's interpreter lacks. Imported only under TRITON_INTERPRET=1."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_lock = threading.Lock()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """The interpreter patches Triton's modules while it runs, and numpy warns of infinities that kernels intend."""
    with _lock, interpreter.np.errstate(all="ignore"):
        yield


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


def _keep_subnormal_bfloat16() -> None:
    """The interpreter widens these to zero."""
    cast = interpreter.InterpreterBuilder.cast_impl

    def patched(builder: Any, source: Any, to: Any) -> Any:
        if (source.dtype.scalar, to.scalar) != (tl.bfloat16, tl.float32):
            return cast(builder, source, to)
        return interpreter.TensorHandle((source.data.view("uint16").astype("uint32") << 16).view("float32"), tl.float32)

    interpreter.InterpreterBuilder.cast_impl = patched


def _patch_the_language_once_a_launch() -> None:
    """The interpreter does so at every call of a device function, which takes nearly half of its time."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patched(executor: Any, *args: Any, **kwargs: Any) -> Any:
        scopes: dict[int, Any] = {}

        def once_a_module(function: Any) -> Any:
            if (module := id(function.__globals__)) not in scopes:
                scopes[module] = patch_language(function)
            return scopes[module]

        interpreter._patch_lang = once_a_module
        try:
            return launch(executor, *args, **kwargs)
        finally:
            interpreter._patch_lang = patch_language

    interpreter.GridExecutor.__call__ = patched


_allow_runtime_loop_bounds()
_patch_the_language_once_a_launch()
_keep_subnormal_bfloat16()
_give_comparisons_their_type()
