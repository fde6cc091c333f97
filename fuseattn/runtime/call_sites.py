"""The shortest way to a launch, for code that Inductor generated: it knows its tensors' sizes and strides.

Such a call comes with a key that stands for those, and with the buffers that its tensors are views of. From its third
time on, no view is made and no layout is read. `integration/direct_calls.py` writes the calls.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ..torch_private.launch import numerical_settings, operators_are_observed
from . import dispatch
from .direct import Place, Run
from .shortcuts import Invocation, Shortcut, remember, serve


class _Site(enum.Enum):
    SEEN_ONCE = enum.auto()  # most lengths of a growing cache never come again
    NEEDS_VIEWS = enum.auto()


def entry_point(
    operator: Callable[..., Any], invoke: Callable[..., Invocation], has_one_result: bool
) -> Callable[..., Any]:
    def at_call_site(site: Hashable, bases: Sequence[Tensor], arguments: Callable[[], Sequence[Any]]) -> Any:
        """`bases` has one for each tensor among the `arguments`, in their order."""
        if operators_are_observed():
            return operator(*arguments())
        known = dispatch.current().of_thread.shortcuts.get(key := (site, numerical_settings()))
        if not callable(known) or (results := known(*bases)) is None:
            if known is None:
                remember(key, _Site.SEEN_ONCE)
            if known is None or known is _Site.NEEDS_VIEWS:
                results, _ = serve(invoke(*arguments()))
            else:
                tensors: list[Tensor] = []
                args = _distinct([*arguments()], tensors)
                results, shortcut = serve(invocation := invoke(*args))
                remember(key, _from_bases(shortcut, invocation, tensors, bases) or _Site.NEEDS_VIEWS)
        return results[0] if has_one_result else results

    return at_call_site


def _distinct(argument: Any, tensors: list[Tensor]) -> Any:
    """Two arguments that are one tensor at this call may be two at the next. It adds each to the `tensors`.

    As a closure it would refer to itself, and keep them alive past the recording of a CUDA graph.
    """
    if isinstance(argument, Tensor):
        tensors.append(argument := argument.detach() if any(argument is other for other in tensors) else argument)
    return [_distinct(x, tensors) for x in argument] if isinstance(argument, list) else argument


def _from_bases(
    shortcut: Shortcut | None, invocation: Invocation, tensors: Sequence[Tensor], bases: Sequence[Tensor]
) -> Run | None:
    if not (shortcut and shortcut.from_places):
        return None
    if shortcut.needs_same_dtypes and any(x.dtype != base.dtype for x, base in zip(tensors, bases, strict=True)):
        return None
    names = {id(x): name for name, x in zip(shortcut.names, invocation.inputs, strict=True) if x is not None}
    places = [
        Place(names.pop(id(x), None), x.data_ptr() - base.data_ptr()) for x, base in zip(tensors, bases, strict=True)
    ]
    return None if names else shortcut.from_places(places, True)  # any name left is of a view that the operator made
