"""From an operator's arguments straight to the launch, for a call whose sizes and strides have been seen before.

All else is done only the first time: parsing the spec, checking the arguments, and finding the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..kernels.call import Call, layout_of
from ..kernels.reference import forward, fused
from ..torch_private.launch import numerical_settings
from . import dispatch
from .direct import DirectLaunch

_MAX_SHORTCUTS = 1024  # for each thread. Every step over a growing cache makes one


class Request(NamedTuple):
    call: dispatch.AnyCall | None  # None where there is nothing to compute
    inputs: Sequence[str]  # the names of the operator's tensors among the call's `bindings`
    results: Mapping[str, Tensor]  # that the call fills


def serve(settings: Hashable, inputs: Sequence[Tensor | None], request: Callable[[], Request]) -> list[Tensor]:
    """The operator's results. `settings` must hold its name, and all of its arguments that are not in `inputs`."""
    dispatcher = dispatch.current()
    shortcuts = dispatcher.of_thread.shortcuts
    key = settings, numerical_settings(), *map(layout_of, inputs)
    if (shortcut := shortcuts.get(key)) and (results := shortcut(*inputs)) is not None:
        return results
    call, names, named_results = request()
    results = list(named_results.values())
    launch = None if call is None else dispatcher.run(call)
    if len(shortcuts) >= _MAX_SHORTCUTS:
        shortcuts.clear()
    if isinstance(launch, DirectLaunch):
        shortcuts[key] = launch.shortcut(call, (*names, *named_results), results)
    elif launch is forward.run and isinstance(call, Call):
        # One that gave way would likely do so again, and torch's kernel would then run twice at each call.
        shortcuts[key] = None if key in shortcuts else fused.shortcut(call, results)
    return results
