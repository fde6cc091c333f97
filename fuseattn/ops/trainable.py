"""The operator of a site that trains. It calls the kernels' core, and leaves the rows' arithmetic to autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.analysis.shifts import differentiates_max
from ..ir.dtypes import TORCH_DTYPES
from ..ir.evaluate import Captured, evaluate
from ..ir.expr import Expr
from ..ir.spec import Spec, SpecError
from ..ir.text import parse_policy, parse_spec, spec_text
from ..ir.training import core, output_factor, over_ties
from .attention import SITE_ARGUMENTS
from .registry import library


class _OnlyGradient(torch.autograd.Function):
    """Zeros with the argument's gradient. Where none is needed, nothing depends on the argument."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _trainable_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None = None,
    tile: Sequence[int] = (),
    exposed: bool = True,
) -> tuple[Tensor, Tensor]:
    """An `exposed` result may be written to, so the backward pass gets a copy of its own."""
    site, policy, attend = parse_spec(spec), parse_policy(spec), torch.ops.fuseattn.attention_forward
    if any(site.operands) or "feature" in site.output.reads or site.latent:
        raise SpecError("a site that trains takes plain operands, and absorbs no work on its result")
    k, v = (t.expand(*q.shape[:2], 1, -1, -1) for t in (k, v))
    copies = exposed and output_factor(site) is None and torch.is_grad_enabled()
    out, statistics, _ = attend(q, k, v, tensors, scalars, spec_text(core(site), policy), schedule, tile, copies)
    row_max, row_sum = statistics[..., :1].detach(), statistics[..., 1:2]
    if differentiates_max(site):
        ties = spec_text(over_ties(site, len(tensors)), policy)
        count = attend(q, k, v, [*tensors, row_max[..., 0]], scalars, ties, None, [], False)[1][..., 1:2]
        rise = _OnlyGradient.apply(count.clamp(min=0.5).log())
        row_max, row_sum = row_max + rise, row_sum * (-rise).exp()
    return from_core(site, out, row_max, row_sum, Captured(tensors, scalars))


def from_core(site: Spec, out: Tensor, row_max: Tensor, row_sum: Tensor, captured: Captured) -> tuple[Tensor, Tensor]:
    """The site's results, from those of its core."""
    of_rows = _row_evaluator(row_max, row_sum, captured)
    if (factor := output_factor(site)) is not None:
        out = (out * of_rows(factor, site.has_softmax)).to(TORCH_DTYPES[site.dtype])
    rows = [of_rows(expr, False) for expr in site.row_outputs]
    return out, torch.cat(rows, -1) if rows else row_sum.detach()[..., :0]


def _row_evaluator(row_max: Tensor, row_sum: Tensor, captured: Captured) -> Callable[[Expr, bool], Tensor]:
    def value(expr: Expr, point: Tensor, total: Tensor) -> Tensor:
        leaves = {"row_max": point, "row_sum": total}
        for axis, name in enumerate(("batch", "head", "group", "query")):
            if name in expr.reads:
                leaves[name] = torch.arange(total.shape[axis], device=total.device).view(-1, *[1] * (4 - axis))
        return evaluate(expr, leaves, captured, total.device).expand(total.shape)

    def of_rows(expr: Expr, skips_empty: bool) -> Tensor:
        result = value(expr, row_max, row_sum)
        if not skips_empty:
            return result
        # A row that hides every key would multiply its zero gradient by infinity.
        empty = row_sum == 0
        return result.detach().where(empty, value(expr, row_max.masked_fill(empty, 0), row_sum.masked_fill(empty, 1)))

    return of_rows


library.define(
    f"trainable_attention({SITE_ARGUMENTS}, Tensor? schedule=None, int[] tile=[], bool exposed=True)"
    " -> (Tensor, Tensor)"
)
library.impl("trainable_attention", _trainable_attention, "CompositeImplicitAutograd")
