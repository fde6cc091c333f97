"""How much of each chunk of keys each chunk of queries sees. Every rank finds the same."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from ...cost.exchange import halved, in_order
from ...ir.analysis.masks import find_mask
from ...ir.evaluate import evaluate
from ...ir.expr import TRUE
from ...kernels.common.layouts import sizes_read
from ...runtime import dispatch
from ...torch_private.collectives import all_gather, awaited
from .call import Part, Ranks

_TILE = 128
_EVALUATED_AT_ONCE = 2**20
_MOST_KNOWN = 256
_known: dict[tuple[str, int], dict[Hashable, list[list[float]]]] = {}


def visible_shares(site: Part, q: Tensor, ranks: Ranks) -> list[list[float]]:
    """A mask that depends on data is scanned at each call, and the host waits for that."""
    mask = find_mask(site.spec.score)
    if mask.keep is TRUE:
        return [[1.0] * 2 * ranks.size] * 2 * ranks.size
    # A group's ranks make the same calls, so all of them remember this one or none does.
    known = _known.setdefault((ranks.group, ranks.rank), {})
    key = mask, (*site.scalars,), q.shape[:3], (*ranks.queries,), (*ranks.keys,)
    if (shares := known.get(key)) is None:
        # Each rank's own word counts, since a scan that failed to build finds other shares.
        shares = awaited(all_gather(_own_shares(site, q, ranks), ranks.size, ranks.group)).tolist()
        if len(known) >= _MOST_KNOWN:
            known.clear()
        if not any("load" in root.reads for root in mask.roots):
            known[key] = shares
    return shares


def _own_shares(site: Part, q: Tensor, ranks: Ranks) -> Tensor:
    scan = _by_schedule if dispatch.current().runs_kernels(q.device) else _by_evaluation
    queries, keys = halved(ranks.queries), halved(ranks.keys)

    def of_chunk(n: int) -> Tensor:
        if not queries[n]:
            return torch.zeros(len(keys), device=q.device)
        seen = scan(site.of_rank("query", queries, n), q, queries[n], sum(keys))
        return torch.stack([block.sum() / max(1, len(block)) for block in seen.split(keys)])

    return torch.stack([*map(of_chunk, in_order(ranks.size)[ranks.rank])])


def _by_schedule(rows: Part, q: Tensor, queries: int, keys: int) -> Tensor:
    """For each key, the share of the tiles of queries that visit it."""
    table = rows.schedule(q, queries, keys, (_TILE, _TILE)).flatten(0, 3)
    count, tiles = table[:, 1:2], table[:, 2:]
    is_listed = torch.arange(tiles.shape[1], device=q.device) < count
    visits = torch.zeros(tiles.shape, device=q.device).scatter_add_(
        1, tiles.where(is_listed, 0).long(), is_listed.float()
    )
    return visits.mean(0).repeat_interleave(_TILE)[:keys]


def _by_evaluation(rows: Part, q: Tensor, queries: int, keys: int) -> Tensor:
    """For each key, the share of the rows that see it."""
    mask = find_mask(rows.spec.score)
    owners = sizes_read(q.shape, *mask.roots)
    sizes = zip(("batch", "head", "group", "query", "key"), (*owners, queries, keys), strict=True)
    leaves = {
        name: torch.arange(size, device=q.device).view(-1, *[1] * (4 - n)) for n, (name, size) in enumerate(sizes)
    }
    seen = torch.zeros(keys, device=q.device)
    for query in leaves["query"].split(max(1, _EVALUATED_AT_ONCE // (keys * torch.Size(owners).numel()))):
        shape = *owners, len(query), keys
        visible = evaluate(mask.keep, leaves | {"query": query}, rows.captured, q.device).expand(shape)
        if mask.anchor is not None:
            anchors = evaluate(mask.anchor, leaves | {"query": query}, rows.captured, q.device).expand(shape)
            visible = visible | ~anchors.any(-1, keepdim=True)
        seen += visible.sum(3, dtype=torch.int32).flatten(0, 2).float().mean(0)
    return seen / queries
