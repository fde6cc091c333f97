"""The operators of a site that needs no gradients, and the tile schedule that sites share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ir.dtypes import TORCH_DTYPES
from ..ir.evaluate import Captured
from ..ir.expr import INDEX_LIMIT
from ..ir.residual import residual_words
from ..ir.spec import Spec
from ..ir.text import parse_mask, parse_policy, parse_spec
from ..kernels.call import Call, Scan, Schedule, slot_names
from ..kernels.common.schedule_plan import table_shape
from ..runtime.shortcuts import Invocation, Request
from .autograd import register_autograd
from .registry import define, library

SITE_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] scalars, str spec"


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
    words = len(parsed.row_outputs) + residual_words(parsed, v.shape[4])
    return out, q.new_empty((*q.shape[:4], words), dtype=torch.float32)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None = None,
    tile: Sequence[int] = (),
) -> Invocation:
    tensors, scalars, tile = tensors or (), scalars or (), tile or ()

    def request() -> Request:
        out, row_out = empty_results(q, k, v, tensors, scalars, spec)
        return forward_request({"out": out, "row_out": row_out}, q, k, v, tensors, scalars, spec, schedule, tile)

    return Invocation(("attention", spec, (*scalars,), *tile), (q, k, v, schedule, *tensors), request)


def forward_request(
    results: Mapping[str, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None,
    tile: Sequence[int],
) -> Request:
    parsed, captured, call = parse_spec(spec), Captured(tensors, scalars), None
    check_captured(parsed, captured)
    key_size = k.shape[4] + v.shape[4] * parsed.latent
    if not 0 < k.shape[3] == v.shape[3] < INDEX_LIMIT or q.shape[3] >= INDEX_LIMIT or q.shape[4] != key_size:
        raise ValueError(f"fuseattn::attention cannot pair queries {q.shape} with keys {k.shape} and values {v.shape}")
    if results["out"].numel():
        k, v = (t.expand(*q.shape[:2], 1, -1, -1) for t in (k, v))
        scheduled = None if schedule is None else Schedule(schedule, *tile)
        out, row_out, copy = results["out"], results["row_out"], results.get("copy")
        call = Call(parsed, parse_policy(spec), q, k, v, captured, out, row_out, scheduled, copy)
    return Request(call, ("q", "k", "v", "schedule", *slot_names(tensors)), results)


def check_captured(spec: Spec, captured: Captured) -> None:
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
    return torch.empty(table_shape(sizes[:3], sizes[3:], tile), dtype=torch.int32, device=device)


def _tile_schedule(
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    mask: str,
    sizes: Sequence[int],
    tile: Sequence[int],
    device: torch.device,
) -> Invocation:
    """`sizes` is (batch, head, group, queries, keys), with one for an axis that the mask ignores."""
    tensors, scalars = tensors or (), scalars or ()

    def request() -> Request:
        table = _empty_schedule(tensors, scalars, mask, sizes, tile, device)
        scan = Scan(parse_mask(mask), (sizes[3], sizes[4]), (tile[0], tile[1]), Captured(tensors, scalars), table)
        return Request(scan if table.numel() else None, slot_names(tensors), {"table": table})

    return Invocation(("tile_schedule", mask, device, (*scalars,), *sizes, *tile), tensors, request)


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
register_autograd(library, "attention", _no_backward)
