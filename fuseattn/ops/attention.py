"""The operators of a site that needs no gradients, and the tile schedule that sites share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cost.problem import ceil_div
from ..ir.dtypes import TORCH_DTYPES
from ..ir.evaluate import Captured
from ..ir.expr import INDEX_LIMIT
from ..ir.spec import Spec
from ..ir.text import parse_mask, parse_spec
from ..kernels.call import Call, Schedule
from ..kernels.dispatch import run_attention, run_schedule

library = torch.library.Library("fuseattn", "DEF")
SITE_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] scalars, str spec"


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # Without this tag Inductor may expand a broadcast mask to its full size.
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fuseattn::{name}", fake, lib=library)


def empty_results(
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


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    out, row_out = empty_results(*args)
    fill_results(out, row_out, None, *args)
    return out, row_out


def fill_results(
    out: Tensor,
    row_out: Tensor,
    copy: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None = None,
    tile: Sequence[int] = (),
) -> None:
    parsed, captured = parse_spec(spec), Captured(tensors, scalars)
    _check_captured(parsed, captured)
    key_size = k.shape[4] + v.shape[4] * parsed.latent
    if not 0 < k.shape[3] == v.shape[3] < INDEX_LIMIT or q.shape[3] >= INDEX_LIMIT or q.shape[4] != key_size:
        raise ValueError(f"fuseattn::attention cannot pair queries {q.shape} with keys {k.shape} and values {v.shape}")
    if out.numel():
        k, v = (t.expand(*q.shape[:2], 1, -1, -1) for t in (k, v))
        scheduled = None if schedule is None else Schedule(schedule, *tile)
        run_attention(Call(parsed, q, k, v, captured, out, row_out, scheduled, copy))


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


def _no_backward(*_: object) -> None:
    raise NotImplementedError(
        "this attention was fused for inference, so it has no gradients: fuse it with inputs that require them"
    )


define(
    f"attention({SITE_ARGUMENTS}, Tensor? schedule=None, int[] tile=[]) -> (Tensor, Tensor)", _attention, empty_results
)
define(
    "tile_schedule(Tensor[] tensors, SymInt[] scalars, str mask, SymInt[] sizes, int[] tile, Device device) -> Tensor",
    _tile_schedule,
    _empty_schedule,
)
torch.library.register_autograd("fuseattn::attention", _no_backward, lib=library)
