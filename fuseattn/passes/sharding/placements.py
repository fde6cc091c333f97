"""How the values of a trace lie on a mesh of devices, where they are DTensors."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ..index.maps import Index, Indexer, Position, Variable
from ..trace.values import Size, Value

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_MODULE = "torch.distributed.tensor"  # slow to import, and absent from some builds


def distributed(value: Value) -> DTensor | None:
    module = sys.modules.get(_MODULE)
    return value.fake if module and type(value.fake) is module.DTensor else None  # type: ignore[return-value]


def sharded_axes(value: Value, ignored: int | None = None) -> dict[int, int] | None:
    """The value's axis for each mesh axis that shards it. None if it is partial, strided or of unknown placement."""
    if (tensor := distributed(value)) is None:
        return None if value.stands_in else {}
    module = sys.modules[_MODULE]
    placements = {n: one for n, one in enumerate(tensor.placements) if n != ignored}
    if any(type(one) not in (module.Shard, module.Replicate) for one in placements.values()):
        return None
    return {n: one.dim for n, one in placements.items() if isinstance(one, module.Shard)}


def leading_variable(indexer: Indexer, position: Position, size: Size) -> Variable | None:
    """The outermost variable of a position that spans its axis, which alone decides the shard."""
    for atom, factor in position.terms.items():
        if isinstance(atom, Variable) and indexer.sizes.equal(atom.size * factor, size):
            return atom if indexer.within(position + Position({atom: -factor}), 0, factor) else None
    return None


def is_read_by_shards(indexer: Indexer, value: Value, index: Index) -> bool:
    """Whether dividing the loop variables among the ranks has each rank read only its own shard."""
    axes = sharded_axes(value)
    return axes is not None and all(leading_variable(indexer, index[n], value.shape[n]) for n in axes.values())
