"""Divides a site over DTensors among the ranks: each runs the operator on its own heads, batch or queries.

A sharded variable counts through one rank's part. Expressions still see the global position, by an offset. Along a mesh
axis that divides the keys the operator itself adds the offsets: see `sequence.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...ir.build import apply
from ...ir.expr import Expr, load, scalar, walk
from ..index.axes import Axes
from ..index.lowering import Lowering
from ..index.maps import Index, Indexer, Position, Restart, Variable, flattened
from ..index.strided import Axis, View
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes, product, quotient
from ..trace.values import Size, Value
from .placements import distributed, leading_variable, sharded_axes
from .sequence import SequenceShards, sequence_shards

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_HINT = "shard the queries, keys and values alike, by heads, by batch or along the sequence"


@dataclass(frozen=True)
class Sharding:
    """Without a mesh it changes nothing."""

    mesh: DeviceMesh | None = None
    variables: dict[int, Variable] = dataclasses.field(default_factory=dict)  # by the mesh axis that divides each
    sequence: SequenceShards | None = None  # along a further mesh axis

    def _mesh_axes(self, variable: Variable) -> list[int]:
        return [n for n, sharded in sorted(self.variables.items()) if sharded == variable]

    def local(self, variable: Variable) -> Variable:
        if self.mesh is None:
            return variable
        if self.sequence and variable in self.sequence.variables:
            return self.sequence.local(variable)
        size = quotient(variable.size, product(map(self.mesh.size, self._mesh_axes(variable))))
        if size is None:
            raise Refusal("its shards are uneven", "use a mesh whose size divides the heads and the key heads")
        return replace(variable, size=size)

    def offset(self, variable: Variable) -> Size:
        """Where this rank's part begins."""
        assert self.mesh is not None
        part = 0
        for n in self._mesh_axes(variable):
            part = part * self.mesh.size(n) + self.mesh.get_local_rank(n)
        return part * self.local(variable).size

    def axes(self, axes: Axes) -> Axes:
        """With all of the keys, which the rank's queries see whoever holds them."""
        local = Axes(**{name: [*map(self.local, variables)] for name, variables in vars(axes).items()})
        return replace(local, key=axes.key)

    def shards_of(self, value: Value) -> dict[int, int]:
        """Its axis for each mesh axis that shards it, other than that of the sequence."""
        return {n: axis for n, axis in (sharded_axes(value) or {}).items() if n in self.variables}

    def held(self, value: Value) -> set[Variable]:
        """The variables along which the value is sharded. Refuses a value that is only partly sharded along one."""
        sharded = self.shards_of(value)
        held = {self.variables[n] for n in sharded}
        if any(n not in sharded for variable in held for n in self._mesh_axes(variable)):
            raise _mismatch(value)
        return held

    def operand(self, view: View) -> View:
        """A view of the local tensor. Of one that is replicated, it takes this rank's slice."""
        whole = set(self.variables.values()) - self.held(view.value)

        def local(axis: Axis) -> Axis:
            if not whole.isdisjoint(axis.variables[1:]):
                raise _mismatch(view.value)
            start = axis.start
            if not whole.isdisjoint(axis.variables):
                start += self.offset(axis.variables[0]) * product(v.size for v in axis.variables[1:]) * axis.step
            return Axis(tuple(map(self.local, axis.variables)), start, axis.step)

        return View(view.value, tuple(map(local, view.axes)))

    def result(self, view: View) -> View:
        """A view of what this rank computes, which must be a shard of it."""
        if self.mesh is None:
            return view
        summed_over = self.sequence.mesh_axis if self.sequence else None  # eager may leave that sum for later
        if sharded_axes(view.value, summed_over) is None or distributed(view.value) is None:
            raise _unknown_placement(view.value)
        local = View(view.value, tuple(replace(x, variables=tuple(map(self.local, x.variables))) for x in view.axes))
        self.axes_in(local)
        return local

    def axes_in(self, result: View) -> dict[int, int]:
        """The axis of a local result that each mesh axis shards."""
        leading = {axis.variables[0]: n for n, axis in enumerate(result.axes) if axis.variables}
        variables = dict(self.variables)
        if self.sequence and self.sequence.query:
            variables[self.sequence.mesh_axis] = self.sequence.query
        if not all(self.local(variable) in leading for variable in variables.values()):
            raise _mismatch(result.value)
        return {n: leading[self.local(variable)] for n, variable in variables.items()}


def settle_sharding(indexer: Indexer, axes: Axes, operands: Sequence[View], roots: Iterable[Expr]) -> Sharding:
    """From the placements of what a site reads. All ranks must agree, or their collectives would hang.

    A symbolic size that is sharded is specialised, which restarts the match.
    """
    loads = [(expr.value_as(Value), expr.args) for expr in walk(*roots) if expr.op == "load"]
    values = [*(view.value for view in operands), *(value for value, _ in loads)]
    for value in values:
        if sharded_axes(value) is None:
            raise _unknown_placement(value)
    meshes = [tensor.device_mesh for tensor in map(distributed, values) if tensor is not None]
    if not meshes:
        return Sharding()
    if any(mesh != meshes[0] for mesh in meshes) or meshes[0].get_coordinate() is None:
        raise Refusal("its DTensors are not all on one mesh that includes this rank", "put them on the same mesh")
    reads: list[tuple[Value, Index]] = [
        (view.value, tuple(flattened(axis.variables) * axis.step + axis.start for axis in view.axes))
        for view in operands
    ]
    reads += [(value, tuple(map(indexer.position, indices))) for value, indices in loads if sharded_axes(value)]
    sequence = sequence_shards(indexer, axes, meshes[0], reads[: len(operands)], loads)
    variables: dict[int, Variable] = {}
    for value, index in reads:
        for n, axis in (sharded_axes(value) or {}).items():
            if sequence and n == sequence.mesh_axis:
                continue
            variable = leading_variable(indexer, index[axis], value.shape[axis])
            if variable in (*axes.feature, *axes.summed):
                raise Refusal("it is sharded along the features", _HINT, value)
            if variable in axes.key or (sequence and variable in axes.query):
                raise _mismatch(value)
            if variable is None or variables.setdefault(n, variable) != variable:
                raise _mismatch(value)
    _specialise_sharded_sizes(indexer.sizes, meshes[0], variables)
    return Sharding(meshes[0], variables, sequence)


def common(shardings: Iterable[Sharding]) -> Sharding:
    """The one sharding of attentions whose results are summed."""
    first, *others = shardings
    if any(other != first for other in others):
        raise _mismatch(None)
    return first


def _specialise_sharded_sizes(sizes: Sizes, mesh: DeviceMesh, variables: dict[int, Variable]) -> None:
    """A symbolic size may divide evenly among the ranks in one call and not in the next."""
    for variable in variables.values():
        parts = product(mesh.size(n) for n, other in variables.items() if other == variable)
        if not isinstance(variable.size, int) and quotient(variable.size, parts) is None:
            sizes.specialise(variable.size)
            raise Restart


def _mismatch(value: Value | None) -> Refusal:
    return Refusal("its DTensors are not sharded alike", _HINT, value)


def _unknown_placement(value: Value) -> Refusal:
    return Refusal("one of its DTensors is partial, or sharded in strides", f"redistribute it first: {_HINT}", value)


class ShardedLowering(Lowering):
    """Over one rank's axes. The offsets are scalars and not constants, so that all ranks run the same kernel."""

    def __init__(self, sizes: Sizes, axes: Axes, sharding: Sharding, indexer: Indexer) -> None:
        self._sharding, self._indexer = replace(sharding, sequence=None), indexer
        super().__init__(sizes, self._sharding.axes(axes))

    def _leaf(self, expr: Expr) -> Expr | None:
        if expr.op != "load" or not (sharded := self._sharding.shards_of(tensor := expr.value_as(Value))):
            return super()._leaf(expr)
        self._sharding.held(tensor)
        leading = {axis: self._sharding.variables[n] for n, axis in sharded.items()}
        indices = [
            self._within_shard(at, leading[n]) if n in leading else self._lower(at) for n, at in enumerate(expr.args)
        ]
        return load(self.slots.tensor(tensor), expr.dtype, indices)

    def _within_shard(self, at: Expr, variable: Variable) -> Expr:
        position = self._indexer.position(at)
        factor = position.terms[variable]
        inside = super()._position(Position({self._sharding.local(variable): factor}))
        return apply("add", inside, self._lower(self._indexer.expr(position + Position({variable: -factor}))))

    def _position(self, position: Position) -> Expr:
        terms = {atom: factor for atom, factor in position.terms.items() if isinstance(atom, Variable)}
        total = super()._position(Position({self._sharding.local(v): f for v, f in terms.items()}, position.offset))
        for variable in dict.fromkeys(self._sharding.variables.values()):
            if variable in terms:
                offset = scalar(self.slots.scalar(self._sharding.offset(variable)), positive=False)
                total = apply("add", total, apply("mul", offset, self._number(terms[variable])))
        return total
