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
from .cpu_shortcut import CpuShortcut
from .direct import DirectLaunch, Place, Run

_MAX_SHORTCUTS = 4096  # for each thread. Every step over a growing cache makes one


class Request(NamedTuple):
    call: dispatch.AnyCall | None  # None where there is nothing to compute
    inputs: Sequence[str]  # the names of the operator's tensors among the call's `bindings`
    results: Mapping[str, Tensor]  # that the call fills


class Invocation(NamedTuple):
    """An operator with its arguments."""

    settings: Hashable  # its name, and all of its arguments that are not in `inputs`
    inputs: Sequence[Tensor | None]
    request: Callable[[], Request]


class Shortcut(NamedTuple):
    run: Run  # takes the `inputs`
    # If the launch needs only the inputs' addresses: their names, and the same shortcut for other places.
    names: Sequence[str] = ()
    from_places: Callable[[Sequence[Place], bool], Run] | None = None
    needs_same_dtypes: bool = False  # whether each input must have the dtype of the buffer that it lies in


def serve(invocation: Invocation) -> tuple[list[Tensor], Shortcut | None]:
    """The operator's results, and the way to them for the next such call."""
    settings, inputs, request = invocation
    dispatcher = dispatch.current()
    shortcuts = dispatcher.of_thread.shortcuts
    key = settings, numerical_settings(), *map(layout_of, inputs)
    if (shortcut := shortcuts.get(key)) and (results := shortcut.run(*inputs)) is not None:
        return results, shortcut
    call, names, named_results = request()
    results = list(named_results.values())
    launch = None if call is None else dispatcher.run(call)
    if isinstance(launch, DirectLaunch) and not launch.needs_call:
        from_places = launch.shortcuts(call, named_results)
        run = from_places([*map(Place, names)], False)
        remember(key, Shortcut(run, names, from_places if launch.given_to_torch.isdisjoint(names) else None))
    elif launch is forward.run and isinstance(call, Call):
        # One that gave way would likely do so again, and torch's kernel would then run twice at each call.
        if key not in shortcuts and (short := fused.as_a_short_call(call)):
            from_places = CpuShortcut(call, short, results).from_places
            remember(
                key, Shortcut(from_places([*map(Place, names)], False), names, from_places, needs_same_dtypes=True)
            )
        else:
            remember(key, None)
    return results, shortcuts.get(key)


def remember(key: Hashable, shortcut: object) -> None:
    shortcuts = dispatch.current().of_thread.shortcuts
    if len(shortcuts) >= _MAX_SHORTCUTS:
        shortcuts.clear()
    shortcuts[key] = shortcut
