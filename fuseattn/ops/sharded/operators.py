"""The operator of a site whose keys are sharded, and the forward and backward passes of its core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...cost.exchange import TRADED_AXES, Route, ShardedProblem, fastest_exchange, halved, in_order
from ...errors import logger
from ...ir.text import parse_policy, parse_spec, spec_text
from ...ir.training import core, output_factor
from ..attention import SITE_ARGUMENTS, empty_results
from ..autograd import register_autograd
from ..core import empty_gradients, gradients_by, no_second_derivative
from ..registry import TAGS, library
from ..trainable import from_core
from .blocks import Blocks
from .call import Part, Ranks, Upstream
from .replicated import Replicated
from .ring import Ring
from .shares import visible_shares
from .trade import Trade
from .zigzag import Zigzag

_ARGUMENTS = f"{SITE_ARGUMENTS}, int[] tile, str group, int rank, SymInt[] queries, SymInt[] keys, float bandwidth"
_SITE_AND_RANKS = 9  # the arguments that follow the operands


def _exchange(
    q: Tensor, v: Tensor, tensors: Any, scalars: Any, spec: str, tile: Any, *layout: Any
) -> Ring | Zigzag | Trade | Replicated:
    site, ranks = Part(parse_spec(spec), parse_policy(spec), tensors, scalars, tile), Ranks(*layout)
    if not ranks.queries:
        return Replicated(site, q, ranks)
    sizes, lengths = (q.shape[0], q.shape[1], q.shape[2]), (halved(ranks.queries), halved(ranks.keys))
    chunks = ShardedProblem(sizes, *lengths, q.shape[4] + v.shape[4], v.element_size(), visible_shares(site, q, ranks))
    logger.debug("exchanging by %s", exchange := fastest_exchange(chunks, ranks.bandwidth))
    if exchange.route in TRADED_AXES:
        return Trade(site, q, ranks, TRADED_AXES[exchange.route])
    if exchange.route is Route.ZIGZAG:
        return Zigzag(site, ranks, chunks)
    return Ring(Blocks(site, q, ranks), ranks, chunks.dealt(in_order(ranks.size)).shares)


def _empty_forward(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, k, v, *args[:3])


def _forward(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, ...]:
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        found = _exchange(q, v, *args).forward(q, k, v)
        return tuple(result.copy_(x) for result, x in zip(_empty_forward(q, k, v, *args), found, strict=True))


@torch.compiler.disable
def _backward(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> list[Tensor]:
    site, (*upstream, wanted) = args[:_SITE_AND_RANKS], args[_SITE_AND_RANKS:]
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        found = _exchange(q, v, *site).backward(q, k, v, Upstream(*upstream), wanted)
        pairs = zip(empty_gradients(q, k, v, *args), (x for x, y in zip(found, wanted, strict=True) if y), strict=True)
        return [gradient.zero_() if x is None else gradient.copy_(x) for gradient, x in pairs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, tensors, ctx.scalars, ctx.spec, *ctx.layout = inputs
    ctx.save_for_backward(q, k, v, *output, *tensors)
    ctx.set_materialize_grads(False)


@torch.compiler.disable
def _differentiate(ctx: Any, d_out: Tensor | None, d_statistics: Tensor | None) -> tuple[Any, ...]:
    return gradients_by(torch.ops.fuseattn.sharded_backward, ctx.layout, ctx, d_out, d_statistics)


def _sharded_attention(
    q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor], scalars: Sequence[int], spec: str, *args: Any
) -> tuple[Tensor, Tensor]:
    """As `trainable_attention`, whether or not it trains."""
    tile, *layout, exposed = args
    site, ranks = Part(parse_spec(spec), parse_policy(spec), tensors, scalars, tile), Ranks(*layout)
    k, v = (t.expand(*q.shape[:2], 1, -1, -1) for t in (k, v))
    text = spec_text(core(site.spec), site.policy)
    out, statistics = torch.ops.fuseattn.sharded_forward(q, k, v, tensors, scalars, text, tile, *ranks)
    if exposed and out.requires_grad and output_factor(site.spec) is None:
        out = torch.ops.fuseattn.copy(out)
    rows = site.of_rank("query", ranks.queries, ranks.rank)
    return from_core(rows.spec, out, statistics[..., :1].detach(), statistics[..., 1:2], rows.captured)


def _define(schema: str, real: Any, fake: Any) -> None:
    # A mask that depends on data makes the host wait.
    name = library.define(schema, tags=(*TAGS, torch.Tag.cudagraph_unsafe))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fuseattn::{name}", fake, lib=library)


_define(f"sharded_forward({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _empty_forward)
_define(
    f"sharded_backward({_ARGUMENTS}, Tensor out, Tensor statistics, Tensor d_out, Tensor? d_statistics, bool[] wanted)"
    " -> Tensor[]",
    _backward,
    empty_gradients,
)
register_autograd(library, "sharded_forward", _differentiate, _save)
register_autograd(library, "sharded_backward", no_second_derivative)
library.define(f"sharded_attention({_ARGUMENTS}, bool exposed) -> (Tensor, Tensor)")
library.impl("sharded_attention", _sharded_attention, "CompositeImplicitAutograd")
