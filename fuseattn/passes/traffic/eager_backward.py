"""Replays a site on meta tensors, to see what eager's autograd saves and which operators its backward pass runs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...torch_private import pytree
from ...torch_private.operators import TorchDispatchMode, op_name, outside_modes, written_arguments
from ...torch_private.tensors import storage_key
from ..match.result import Match
from ..trace.decompositions import FLEX
from ..trace.recorder import tensors_in
from ..trace.values import Value, size_of
from .traffic import Traffic

aten = torch.ops.aten
_META = torch.device("meta")
# A write in place is replayed out of place, which may change strides and types. `aten.copy` has no derivative.
_STAND_INS: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.copy.default: lambda target, source, *_, **__: source.expand_as(target),
}


@dataclass(frozen=True)
class EagerBackward:
    hbm_bytes: int
    saved: list[Value]
    other_saved_bytes: int  # of operators' further results, such as a dropout's mask


def eager_backward(match: Match, traffic: Traffic) -> EagerBackward:
    saved: dict[int, Tensor] = {}

    def save(tensor: Tensor) -> Tensor:
        if tensor.is_meta:  # and so not a Python number
            saved[storage_key(tensor)] = tensor
        return tensor

    replay, counter = _Replay(traffic), _Counter()
    with outside_modes(), torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            for value in traffic.operators(match.region | match.bypassed):
                if traffic.first_sites.setdefault(value, match) is match:  # else an earlier site has counted it
                    replay.run(value)
        ends = (match.result, *(view for attention in match.attentions for view in attention.row_outputs))
        results = [result for end in ends if (result := replay.tensor(end.value)).grad_fn]
        gradients = [torch.empty_like(result) for result in results]
        if results:
            with counter:
                torch.autograd.grad(results, replay.leaves, gradients, allow_unused=True)
    owners = {storage_key(tensor): value for value, tensor in reversed(replay.tensors.items())}
    others = sum(_stored_bytes(tensor) for key, tensor in saved.items() if key not in owners)
    # The gradient of what an earlier site computed on its way is added to that site's own.
    earlier = ((value, traffic.first_sites.get(value, match)) for value, x in replay.tensors.items() if x.requires_grad)
    shared = (x for x, first in earlier if first is not match and x is not traffic.as_run(first.result.value))
    # The replay has global shapes.
    sharding = match.attentions[0].sharding
    ranks = math.prod(map(sharding.mesh.size, sharding.variables)) if sharding.mesh else 1
    hbm_bytes = counter.hbm_bytes // ranks + 3 * sum(map(traffic.stored_bytes, shared))
    return EagerBackward(hbm_bytes, [owners[key] for key in saved if key in owners], others // ranks)


def _stored_bytes(tensor: Tensor) -> int:
    return (
        torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel() * tensor.itemsize
    )


class _AsOneKernel(torch.autograd.Function):
    """Saves and moves what `flex_attention` does, which cannot run on meta tensors."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, strides: list[int]) -> Tensor:
        out = q.new_empty_strided((*q.shape[:-1], v.shape[-1]), strides)
        ctx.save_for_backward(q, k, v, out, q.new_empty(q.shape[:-1], dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *results = ctx.saved_tensors
        for read in (*results, *gradients):
            read.sum()
        return q.clone(), k.clone(), v.clone(), None


class _Replay:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._example = traffic, traffic.sizes.example
        self.tensors: dict[Value, Tensor] = {}
        self.leaves: list[Tensor] = []
        self._results: dict[int, Any] = {}

    def run(self, value: Value) -> None:
        if value.name == FLEX:
            operands, strides = map(self.tensor, value.args[:3]), [*map(self._example, value.strides)]
            self.tensors[value] = _AsOneKernel.apply(*operands, strides)
            return
        args, kwargs = pytree.tree_map(self._argument, (value.args, value.kwargs))
        op: Any = _STAND_INS.get(value.op, value.op)
        call = value.position - (value.part or 0)  # the parts of a split come from one call
        with torch.set_grad_enabled(value.grad_enabled):
            if call not in self._results:
                self._results[call] = op(*args, **kwargs) if self._traffic.runs(value) or value.is_view else args[0]
            result = self._results[call]
            self.tensors[value] = (result if value.part is None else result[value.part]).to(value.dtype)

    def tensor(self, value: Value) -> Tensor:
        value = self._traffic.as_run(value)
        if value not in self.tensors:
            self.tensors[value] = self._patched(value) if value.name == "partial write" else self._input(value)
        return self.tensors[value]

    def _input(self, value: Value) -> Tensor:
        shape, strides = (list(map(self._example, sizes)) for sizes in (value.shape, value.strides))
        tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device=_META)
        if value.fake.requires_grad:
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def _patched(self, value: Value) -> Tensor:
        """Autograd copies the whole gradient to undo a write to a part, wherever that lies."""
        whole, *writes = (self.tensor(source) for source in value.inputs)
        whole = whole.clone()
        for write in writes:
            whole.as_strided(write.shape, torch.empty(write.shape, device=_META).stride()).copy_(write)
        return whole

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.tensor(argument)
        if isinstance(argument, torch.SymInt):
            return self._example(size_of(argument))
        if isinstance(argument, torch.SymFloat):
            return 0.5  # no number changes the traffic, and reading this one would add a guard
        return _META if isinstance(argument, torch.device) else argument


class _Counter(TorchDispatchMode):
    """Each operator but a view reads its inputs and writes its results."""

    def __init__(self) -> None:
        super().__init__()
        self.hbm_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op_name(op)
        read, written = tensors_in((args, kwargs)), tensors_in(result)
        is_view = not written_arguments(op) and not {*map(storage_key, read)}.isdisjoint(map(storage_key, written))
        if not is_view and "empty" not in name:
            takes_shape = name.endswith("_like") or name.startswith("new_") or name in ("copy_", "fill_", "zero_")
            self.hbm_bytes += sum(map(_stored_bytes, (*read[takes_shape:], *written)))
        return result
