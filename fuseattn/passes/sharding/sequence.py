"""The mesh axis that divides a site's keys, and with them its queries, unless those are replicated.

Every refusal here follows from global shapes and placements, so all ranks make it or none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...cost.exchange import shard_lengths
from ...ir.expr import Expr
from ...torch_private.sizes import FloorDiv
from ..index.axes import Axes
from ..index.maps import Index, Indexer, Restart, Variable, variables_of
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes, plain, product, quotient
from ..trace.values import Size, Value
from .placements import leading_variable, sharded_axes

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_HINT = "shard the keys and values along the sequence over one axis of the mesh, and the queries alike or not at all"


def shard_sizes(size: Size, ranks: int) -> list[Size]:
    """`shard_lengths` of a size that may be symbolic, in which case the last shard must not be empty."""
    if isinstance(size, int):
        return [*shard_lengths(size, ranks)]
    most = quotient(size, ranks) or FloorDiv(size + ranks - 1, ranks)
    return [*[most] * (ranks - 1), plain(size - (ranks - 1) * most)]


@dataclass(frozen=True)
class SequenceShards:
    mesh_axis: int
    ranks: int
    rank: int
    key: Variable  # the outermost of the keys' variables
    query: Variable | None

    @property
    def variables(self) -> tuple[Variable | None, ...]:
        return self.key, self.query

    def local(self, variable: Variable) -> Variable:
        return replace(variable, size=shard_sizes(variable.size, self.ranks)[self.rank])

    def lengths(self, variable: Variable | None, axis: Sequence[Variable]) -> list[Size]:
        """Each rank's, of an axis that the variable leads."""
        inner = [x.size for x in axis[1:]]
        return [product([length, *inner]) for length in shard_sizes(variable.size, self.ranks)] if variable else []


def sequence_shards(
    indexer: Indexer,
    axes: Axes,
    mesh: DeviceMesh,
    operands: Sequence[tuple[Value, Index]],
    loads: Sequence[tuple[Value, Sequence[Expr]]],
) -> SequenceShards | None:
    def sharded(value: Value, index: Index) -> dict[int, Variable | None]:
        return {
            n: leading_variable(indexer, index[at], value.shape[at]) for n, at in (sharded_axes(value) or {}).items()
        }

    of_q, of_k, of_v = (sharded(*operand) for operand in operands[:3])
    if not (found := {n for of in (of_k, of_v) for n, variable in of.items() if variable in axes.key}):
        return None
    n, keys = min(found), operands[1][0]
    key, query = axes.key[0], axes.query[0] if n in of_q and axes.query else None
    if len(found) > 1 or of_k.get(n) != key or of_v.get(n) != key or (n in of_q and not (query and of_q[n] == query)):
        raise Refusal("its keys are sharded, but its values or queries are not sharded alike", _HINT, keys)
    if axes.rest:
        raise Refusal("it is latent attention, and its keys are sharded", None, keys)
    for (value, _), variable in zip(operands, (query, key, key), strict=False):
        if variable:
            _check_lengths(indexer.sizes, value, variable, mesh.size(n), (sharded_axes(value) or {})[n])
    for value, indices in loads:
        _check_gathered(indexer.sizes, value, indices, n, axes)
    return SequenceShards(n, mesh.size(n), mesh.get_local_rank(n), key, query)


def _check_lengths(sizes: Sizes, value: Value, variable: Variable, ranks: int, axis: int) -> None:
    lengths = shard_sizes(variable.size, ranks)
    if not sizes.decide_at_most(1, lengths[-1]):
        raise Refusal("a rank holds none of its queries or keys", "use fewer ranks for so short a sequence", value)
    if not sizes.equal(value.shape[axis], variable.size) and not sizes.decide_at_most(lengths[0], lengths[-1]):
        raise Refusal("its shards are uneven", "use a mesh whose size divides the sequence", value)


def _check_gathered(sizes: Sizes, value: Value, indices: Sequence[Expr], mesh_axis: int, axes: Axes) -> None:
    """A tensor that the scores load is gathered along the sequence."""
    if mesh_axis not in (shards := sharded_axes(value) or {}):
        return
    read = set().union(*map(variables_of, indices))
    if not read.isdisjoint(axes.query) and not read.isdisjoint(axes.key):
        hint = "compute it from vectors inside the compiled function, or replicate it"
        raise Refusal("a mask or bias of queries by keys is sharded beside its keys", hint, value)
    if [*shards.values()].count(shards[mesh_axis]) > 1:
        raise Refusal("one axis of its mask or bias is sharded twice", "replicate it", value)
    # DTensor's gather ties a symbolic size to each rank's own shard, and Inductor then fails on the backward graph.
    if not isinstance(size := value.shape[shards[mesh_axis]], int):
        sizes.specialise(size)
        raise Restart
