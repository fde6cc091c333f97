"""The shortcut to torch's fused kernel on a CPU, where each of torch's calls around it costs a part of a short step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..kernels.call import Call, slot_names
from ..kernels.reference.fused import ShortCall
from ..torch_private.launch import empty_on_cpu, reinterpret
from .direct import Place, Run


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def _view_of(tensor: Tensor) -> _View:
    return _View(tuple(tensor.shape), tensor.stride(), tensor.element_size())


class CpuShortcut:
    """For the very sizes and strides of a call. It keeps none of the call's tensors."""

    def __init__(self, call: Call, short: ShortCall, results: Sequence[Tensor]) -> None:
        names = "q", "k", "v", *slot_names(call.captured.tensors)
        self._inputs = dict(zip(names, map(_view_of, (*short.operands, *call.captured.tensors)), strict=True))
        self._mean_of = short.mean_of
        self._results = [(tuple(x.shape), x.stride(), x.dtype) for x in results]

    def from_places(self, places: Sequence[Place], _: bool) -> Run:
        """It gives None where a row is suspect, and the call then runs again the long way."""
        given_at = {place.name: (n, place.offset) for n, place in enumerate(places)}
        views = [
            (given_at[name][0], view.shape, view.strides, given_at[name][1] // view.itemsize)
            for name, view in self._inputs.items()
        ]
        mean_of, ((shape, strides, dtype), *empty) = self._mean_of, self._results

        def run(*given: Tensor) -> list[Tensor] | None:
            mean = mean_of(*[reinterpret(given[n], sizes, steps, offset) for n, sizes, steps, offset in views])
            if mean is None:
                return None
            if mean.dtype == dtype and _lies_as_wanted(mean.stride(), shape, strides):
                out = reinterpret(mean, shape, strides, 0)
            else:
                out = empty_on_cpu(shape, strides, dtype).copy_(mean.view(shape))
            return [out, *[empty_on_cpu(*layout) for layout in empty]]

        return run


@functools.lru_cache(maxsize=256)
def _lies_as_wanted(given: tuple[int, ...], shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """The `given` strides have one axis for the heads and their groups."""
    batch, head, *others = given
    split = batch, head * shape[2], head, *others
    return all(a == b for a, b, size in zip(split, strides, shape, strict=True) if size > 1)
