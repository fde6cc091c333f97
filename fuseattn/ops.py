"""The operators that stand for fused sites in a graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .cost.problem import ceil_div
from .ir.dtypes import TORCH_DTYPES
from .ir.evaluate import Captured
from .ir.expr import INDEX_LIMIT
from .ir.spec import Spec
from .ir.text import parse_mask, parse_spec
from .kernels.call import Call, Schedule
from .kernels.dispatch import run_attention, run_schedule

_library = torch.library.Library("fuseattn", "DEF")
# Without this tag Inductor may expand a broadcast mask to its full size.
_TAGS = (torch.Tag.needs_exact_strides,)
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] scalars, str spec,"
    " Tensor? schedule=None, int[] tile=[]) -> (Tensor, Tensor)",
    tags=_TAGS,
)
_library.define(
    "tile_schedule(Tensor[] tensors, SymInt[] scalars, str mask, SymInt[] sizes, int[] tile, Device device) -> Tensor",
    tags=_TAGS,
)


def _empty_results(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None = None,
    tile: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    parsed = parse_spec(spec)
    if not q.dim() == k.dim() == v.dim() == 5:
        raise ValueError("fuseattn::attention takes operands shaped (batch, head, group, length, feature)")
    out = torch.empty_permuted(
        (*q.shape[:4], v.shape[4]), parsed.layout, dtype=TORCH_DTYPES[parsed.dtype], device=q.device
    )
    return out, q.new_empty((*q.shape[:4], len(parsed.row_outputs)), dtype=torch.float32)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None = None,
    tile: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    out, row_out = _empty_results(q, k, v, tensors, scalars, spec)
    parsed, captured = parse_spec(spec), Captured(tensors, scalars)
    _check_captured(parsed, captured)
    if not 0 < k.shape[3] == v.shape[3] < INDEX_LIMIT or q.shape[3] >= INDEX_LIMIT or q.shape[4] != k.shape[4]:
        raise ValueError(f"fuseattn::attention cannot pair queries {q.shape} with keys {k.shape} and values {v.shape}")
    if out.numel():
        k, v = (t.expand(*q.shape[:2], 1, -1, -1) for t in (k, v))
        run_attention(
            Call(parsed, q, k, v, captured, out, row_out, None if schedule is None else Schedule(schedule, *tile))
        )
    return out, row_out


def _check_captured(spec: Spec, captured: Captured) -> None:
    for slot, rank in spec.loads:
        if slot >= len(captured.tensors) or captured.tensors[slot].dim() != rank:
            raise ValueError(f"fuseattn::attention needs a tensor of {rank} dimensions in slot {slot}")


def _empty_schedule(
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    mask: str,
    sizes: Sequence[int],
    tile: Sequence[int],
    device: torch.device,
) -> Tensor:
    shape = (*sizes[:3], ceil_div(sizes[3], tile[0]), ceil_div(sizes[4], tile[1]) + 2)
    return torch.empty(shape, dtype=torch.int32, device=device)


def _tile_schedule(
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    mask: str,
    sizes: Sequence[int],
    tile: Sequence[int],
    device: torch.device,
) -> Tensor:
    """`sizes` is (batch, head, group, queries, keys), with one for an axis that the mask ignores."""
    table = _empty_schedule(tensors, scalars, mask, sizes, tile, device)
    if table.numel():
        run_schedule(table, parse_mask(mask), (sizes[3], sizes[4]), (tile[0], tile[1]), Captured(tensors, scalars))
    return table


_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("tile_schedule", _tile_schedule, "CompositeExplicitAutograd")
torch.library.register_fake("fuseattn::attention", _empty_results, lib=_library)
torch.library.register_fake("fuseattn::tile_schedule", _empty_schedule, lib=_library)


def _no_backward(*_: object) -> None:
    # Compiled sites that need gradients are declined. This guards a fused module that is later trained.
    raise NotImplementedError("fuseattn::attention has no gradients yet: train the unfused module")


torch.library.register_autograd("fuseattn::attention", _no_backward, lib=_library)
