"""Puts the pass in front of Inductor, for libraries that call `torch.compile` themselves.

Inductor's hook for this stage, `pre_grad_custom_pass`, cannot serve. It can neither choose Inductor's settings for one
graph nor check the calls of what is compiled, and the backend's safeguards need both.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ..torch_private.dynamo import forget_all_compiled
from ..torch_private.inductor import Inductor, divert_default_backend
from .backend import compile_graph, split_options

_lock = threading.Lock()
_installations: list[Installation] = []  # the last one is in force
_diversion = contextlib.ExitStack()


def install(**options: Any) -> Installation:
    """Makes every `torch.compile` with the default backend fuse attention, as `backend="fuseattn"` does.

    It takes the backend's options, and applies to all threads. The result undoes it, by `remove()` or at the end of a
    `with` block. After either change, whatever was compiled before is compiled again at its next call.
    """
    split_options(None, options)  # so that a bad option fails here, and not inside some library's compile
    installation = Installation(options)
    with _lock:
        if not _installations:
            _diversion.callback(divert_default_backend(_compile))
        _installations.append(installation)
        forget_all_compiled()  # Dynamo would reuse code for a backend that compares equal
    return installation


class Installation:
    """The handle that `install` returns."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def remove(self) -> None:
        """Undoes this call of `install`, and leaves any other in place. A second call does nothing."""
        with _lock:
            if self in _installations:
                _installations.remove(self)
                if not _installations:
                    _diversion.close()
                forget_all_compiled()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def installed_options() -> Mapping[str, Any]:
    """Empty if nothing is installed."""
    return next((installation._options for installation in _installations[-1:]), {})


def _compile(
    graph: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any], inductor: Inductor
) -> Callable[..., Any]:
    """The `patches` come from the caller's own mode or options, which win over those of `install`."""
    return compile_graph(graph, inputs, *split_options(None, {**installed_options(), **patches}), inductor)
