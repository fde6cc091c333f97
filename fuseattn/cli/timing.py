"""Measures calls, on a GPU or the CPU."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import pytree

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.5, 3, 50  # for each contender
_MOST_COPIED_BYTES = 2**31
_CALLS_IN_A_GRAPH = 16


def race(contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of what each returns. They take turns, in changing order, so that drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + _SECONDS * len(contenders)
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in list(contenders)[:: -1 if done % 2 else 1]:
            times[name].append(contenders[name]())
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def wall_seconds(call: Callable[[], Any]) -> float:
    _wait()
    start = time.perf_counter()
    call()
    _wait()
    return time.perf_counter() - start


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def operator_seconds(operator: Callable[..., Any], args: Sequence[Any]) -> float:
    """On a GPU, the time of its kernels alone."""
    operator(*args)
    if not args[0].is_cuda:
        return race({"": lambda: wall_seconds(lambda: operator(*args))})[""]
    with torch.cuda.device_of(args[0]):
        # In a model, the other layers push a site's operands out of the L2 cache. Here, copies of them do.
        sets = _operand_sets(args, 4 * torch.cuda.get_device_properties(args[0].device).L2_cache_size)
        for inputs in sets:
            operator(*inputs)
        calls = sets * (_CALLS_IN_A_GRAPH // len(sets))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for inputs in calls:
                operator(*inputs)
        return race({"": lambda: _replay_seconds(graph)})[""] / len(calls)


def _operand_sets(args: Sequence[Any], wanted_bytes: int) -> list[Sequence[Any]]:
    """These arguments, and copies enough that a pass over all of them reads so many bytes."""
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
    stored = [max(1, tensor.untyped_storage().nbytes()) for tensor in tensors]
    read = sum(map(min, stored, (tensor.nbytes for tensor in tensors)))  # `nbytes` counts a broadcast axis in full
    copies = min(_CALLS_IN_A_GRAPH - 1, wanted_bytes // max(1, read), _MOST_COPIED_BYTES // sum(stored))
    detached = pytree.tree_map_only(Tensor, Tensor.detach, args)
    return [args, *(copy.deepcopy(detached) for _ in range(copies))]  # unlike clone, it keeps every stride


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is launched
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
