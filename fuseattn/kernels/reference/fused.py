"""Runs a call on torch's fused attention for CPUs.

That kernel adds a bias where a program may replace a score, and gives zeros for a row with no visible key. Its
log-sum-exp shows the rows where either matters, and those are left to `blocks.py`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...ir.analysis.affine import Affine, affine_form
from ...ir.evaluate import Captured, evaluate
from ...ir.expr import Expr, const
from ...ir.reduction import SoftmaxState
from ...ir.training import is_core, is_plain_mean
from ...torch_private.operators import cpu_attention, cpu_attention_backward
from ..backward.call import Backward
from ..call import Call
from .blocks import Rows, all_rows, along, cuts, indices_of, operand, store_results, visited_keys, with_contiguous_rows

_BIAS_ELEMENTS, _BIAS_QUERIES = 2**21, 256  # that are evaluated at once
_SMALL_CALL = 2**20  # multiply-adds of the first matmul, which take about as long as finding the keys to skip
_LARGEST_SHORTCUT = 2**24  # multiply-adds, beside which the host's work no longer counts
_FEW_ROWS = 128  # that Python checks faster than torch does
_UNDERFLOW = 104.0  # exp(-x) is zero in float32 from here on
_LARGEST_LSE = 1024.0  # above it, one float32 cannot hold a row's maximum beside the logarithm of its sum


class _Part(NamedTuple):
    """The arguments of one call of torch's kernel. Q is shaped (batch, head times group, query, feature)."""

    rows: Rows
    keys: slice
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None


class _Limits(NamedTuple):
    """A row is trusted if its log-sum-exp lies strictly between them and is not zero, as it is with no visible key."""

    least: float
    most: float


def forward(call: Call) -> Iterator[Rows]:
    """Fills the results, but for the rows that it yields."""
    if form := _form_of(call):
        for part in _parts(call, form, call.dtype):
            out, lse = _kernel_for(part.q, part.k, form)(part.q, part.k, part.v, part.bias, form)
            _store(call, part.rows, out, lse)
            limits = _trusted_limits(form, exact=call.spec.row_outputs != () or _reads_max(call))
            if not _are_trusted(lse, limits):
                yield from _suspect_spans(part.rows, lse, limits)
    else:
        yield all_rows(call)


class ShortCall(NamedTuple):
    """Inference that torch's kernel takes whole, and with no copy of an operand."""

    operands: tuple[Tensor, Tensor, Tensor]  # views of the call's, as that kernel takes them
    # Of such operands, and of the captured tensors. It gives None where a row is suspect.
    mean_of: Callable[..., Tensor | None]


def as_a_short_call(call: Call) -> ShortCall | None:
    """None unless the host's work would be much of its time."""
    form, sizes = _form_of(call), _sizes_of(call)
    is_mean_alone = is_plain_mean(call.spec) and not call.spec.row_outputs
    is_short = _multiply_adds(call) <= _LARGEST_SHORTCUT
    if not (form and is_mean_alone and is_short and _is_one_part(call, form)):
        return None
    operands = _whole_operands(call, call.dtype)
    if any(x.data_ptr() != given.data_ptr() for x, given in zip(operands, (call.q, call.k, call.v), strict=True)):
        return None
    device, scalars, limits = call.device, tuple(call.captured.scalars), _trusted_limits(form, exact=False)
    has_bias, attend = _has_bias(form), _kernel_for(*operands[:2], form)

    def mean_of(q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Tensor | None:
        bias = _whole_mask(form, Captured(tensors, scalars), sizes, device) if has_bias else None
        mean, lse = attend(q, k, v, bias, form)
        return mean if _are_trusted(lse, limits) else None

    return ShortCall(operands, mean_of)


def _kernel_for(q: Tensor, k: Tensor, form: Affine) -> Callable[..., tuple[Tensor, Tensor]]:
    """torch's kernel reads K and V again for each head of a group. Given as one head's queries, they share a pass."""
    batch, heads, queries, _ = q.shape
    kv_heads, keys = k.shape[1:3]
    is_long_step = queries == 1 and heads > kv_heads and q.numel() * keys > _SMALL_CALL
    return (
        _by_groups if is_long_step and not form.is_causal and batch * kv_heads >= torch.get_num_threads() else _by_heads
    )


def _by_heads(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, form: Affine) -> tuple[Tensor, Tensor]:
    return cpu_attention(q, k, v, 0.0, form.is_causal, attn_mask=bias, scale=form.scale)


def _by_groups(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, form: Affine) -> tuple[Tensor, Tensor]:
    batch, heads, _, size = q.shape
    kv_heads, keys = k.shape[1:3]
    if bias is not None and bias.shape[1] > 1:
        bias = bias.view(len(bias), kv_heads, -1, keys)
    out, lse = cpu_attention(q.reshape(batch, kv_heads, -1, size), k, v, 0.0, False, attn_mask=bias, scale=form.scale)
    return out.reshape(q.shape), lse.reshape(batch, heads, 1)


def backward(call: Backward) -> bool:
    """Whether it filled the gradients. In 16 bits, the result's rounding would spoil them, so it is computed again."""
    site, form = call.forward, _form_of(call.forward)
    if not form or call.d_sum is not None or call.d_tensors or not is_plain_mean(site.spec):
        return False
    lse = site.row_out[..., 0] + site.row_out[..., 1].log()
    if not _are_trusted(lse.flatten(1, 2), _trusted_limits(form, exact=True)):
        return False
    totals: Sequence[Tensor] = ()
    for part in _parts(site, form, torch.float32):
        operands, options = (part.q, part.k, part.v), _options(part, form)
        results = site.out[part.rows].flatten(1, 2), lse[part.rows].flatten(1, 2)
        if site.out.dtype != torch.float32:
            results = cpu_attention(*operands, 0.0, form.is_causal, **options)
        d_out = with_contiguous_rows(call.d_out[part.rows].float().flatten(1, 2))
        found = cpu_attention_backward(d_out, *operands, *results, 0.0, form.is_causal, **options)
        totals = _with_part(totals, found, part, site)
    if not all(math.isfinite(total.sum()) for total in totals):  # perhaps only from a key that is masked
        return False
    for gradient, total in zip((call.d_q, call.d_k, call.d_v), totals, strict=True):
        if gradient is not None:
            gradient.copy_(total)
    return True


def _with_part(totals: Sequence[Tensor], found: Sequence[Tensor], part: _Part, site: Call) -> Sequence[Tensor]:
    """The gradients of Q, K and V so far. `totals` is empty before the first part."""
    gradients = [x.unflatten(1, (site.q.shape[1], -1)) for x in found]
    if part.rows == all_rows(site) and part.k.shape[2] == site.k.shape[3]:
        return gradients
    d_q, d_k, d_v = totals or [x.new_zeros(x.shape, dtype=torch.float32) for x in (site.q, site.k, site.v)]
    d_q[part.rows] = gradients[0]
    d_k[part.rows[0], :, :, part.keys] += gradients[1]
    d_v[part.rows[0], :, :, part.keys] += gradients[2]
    return d_q, d_k, d_v


def _form_of(call: Call) -> Affine | None:
    is_alike = call.q.shape[4] == call.v.shape[4] and call.q.dtype == call.v.dtype
    form = affine_form(call.spec, call.policy) if is_alike and call.device.type == "cpu" else None
    return Affine(form.scale, const(0.0)) if form and _has_idle_bias(call, form) else form


def _has_idle_bias(call: Call, form: Affine) -> bool:
    """A causal mask hides nothing from the newest query of a growing cache."""
    is_one_row = call.q.shape[3] == 1 and form.bias.reads.isdisjoint(("batch", "head", "group"))
    if not is_one_row or call.captured.tensors or not _has_bias(form):
        return False
    return not _shared_mask_over(
        form.bias, Captured((), tuple(call.captured.scalars)), _sizes_of(call), call.device
    ).any()


def _reads_max(call: Call) -> bool:
    return "row_max" in call.spec.output.reads and not is_plain_mean(call.spec)


def _has_bias(form: Affine) -> bool:
    return not (form.is_plain or form.is_causal)


def _multiply_adds(call: Call) -> int:
    return call.q.numel() * call.k.shape[3]


def _sizes_of(call: Call) -> tuple[int, ...]:
    """The batch, the heads, the group, the queries and the keys."""
    return *call.q.shape[:4], call.k.shape[3]


def _is_one_part(call: Call, form: Affine) -> bool:
    """In a step of generation, slicing takes longer than torch's kernel does."""
    return not any(call.spec.operands) and (not _has_bias(form) or _multiply_adds(call) <= _SMALL_CALL)


def _parts(call: Call, form: Affine, dtype: torch.dtype) -> Iterator[_Part]:
    """As few as keep the bias small."""
    batch, heads, group, queries = all_rows(call)
    has_bias, reads = _has_bias(form), form.bias.reads
    if _is_one_part(call, form):
        bias = _whole_mask(form, call.captured, _sizes_of(call), call.device)
        yield _Part(all_rows(call), slice(0, call.k.shape[3]), *_whole_operands(call, dtype), bias)
        return
    batch_step, query_step = batch.stop, queries.stop
    if has_bias and "query" in reads:
        each_row = call.k.shape[3] * (heads.stop * group.stop if reads & {"head", "group"} else 1)
        query_step = min(queries.stop, _BIAS_QUERIES, max(16, _BIAS_ELEMENTS // each_row))
        batch_step = max(1, _BIAS_ELEMENTS // (each_row * query_step)) if "batch" in reads else batch.stop
    for sequences in cuts(batch, batch_step):
        cached = sequences, heads, slice(0, 1), slice(0, call.k.shape[3])
        k, v = (with_contiguous_rows(operand(call, which, cached).to(dtype)[:, :, 0]) for which in (1, 2))
        for rows in itertools.product([sequences], [heads], [group], cuts(queries, query_step)):
            q, keys, bias = with_contiguous_rows(operand(call, 0, rows).to(dtype).flatten(1, 2)), cached[3], None
            if has_bias:
                keys = visited_keys(call, rows[3], indices_of(rows, call.device))
                bias = _as_a_mask(form.bias, call.captured, rows, keys, call.device)
            yield _Part(rows, keys, q, k[:, :, keys], v[:, :, keys], bias)


def _whole_operands(call: Call, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    flat = (x.flatten(1, 2) for x in (call.q, call.k, call.v))
    q, k, v = (with_contiguous_rows(x if x.dtype == dtype else x.to(dtype)) for x in flat)
    return q, k, v


def _whole_mask(form: Affine, captured: Captured, sizes: tuple[int, ...], device: torch.device) -> Tensor | None:
    if not _has_bias(form):
        return None
    if captured.tensors:
        return _mask_over(form.bias, captured, sizes, device)
    return _shared_mask_over(form.bias, Captured((), tuple(captured.scalars)), sizes, device)


def _mask_over(expr: Expr, captured: Captured, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    batch, heads, group, queries, keys = (slice(0, size) for size in sizes)
    return _as_a_mask(expr, captured, (batch, heads, group, queries), keys, device)


_shared_mask_over = functools.lru_cache(maxsize=8)(_mask_over)  # a model's layers ask for the same one


def _as_a_mask(expr: Expr, captured: Captured, rows: Rows, keys: slice, device: torch.device) -> Tensor:
    """`rows` must span all heads."""
    leaves = indices_of(rows, device, expr.reads) | {"key": along(4, keys, device)}
    bias = evaluate(expr, leaves, captured, device)
    if bias.dim() < 5:
        bias = bias.reshape(*[1] * (5 - bias.dim()), *bias.shape)
    heads = (rows[1].stop, rows[2].stop) if bias.shape[1:3] != (1, 1) else (1, 1)
    return bias.expand(-1, *heads, -1, keys.stop - keys.start).flatten(1, 2).contiguous()


def _options(part: _Part, form: Affine) -> dict[str, object]:
    return {"attn_mask": part.bias, "scale": form.scale}


def _store(call: Call, rows: Rows, mean: Tensor, lse: Tensor) -> None:
    spec, heads = call.spec, call.q.shape[1:3]
    mean = mean.view(mean.shape[0], *heads, *mean.shape[2:])
    if is_plain_mean(spec) and (is_core(spec) or not spec.row_outputs):
        (call.out if mean.shape == call.out.shape else call.out[rows]).copy_(mean)
        if spec.row_outputs:
            call.row_out[rows] = torch.stack([lse, torch.ones_like(lse)], -1).unflatten(1, heads)
    else:
        lse = lse[..., None].unflatten(1, heads)
        store_results(call, rows, SoftmaxState(lse, torch.ones_like(lse), mean.float()))


def _trusted_limits(form: Affine, exact: bool) -> _Limits:
    """`exact` says that more than the mean is needed of a row."""
    most = _LARGEST_LSE if exact else math.inf
    return _Limits(max(-most, form.ceiling + _UNDERFLOW), most)


def _are_trusted(lse: Tensor, limits: _Limits) -> bool:
    if lse.numel() <= _FEW_ROWS:
        least, most = limits
        return all(least < x < most and x != 0 for heads in lse.tolist() for rows in heads for x in rows)
    least, most = (x.item() for x in lse.aminmax())
    return limits.least < least and most < limits.most and (least > 0 or bool(lse.all()))


def _suspect_spans(rows: Rows, lse: Tensor, limits: _Limits) -> Iterator[Rows]:
    """For each sequence, its suspect queries from the first to the last."""
    suspect = ~((lse > limits.least) & (lse < limits.most) & (lse != 0))
    for number, queries in enumerate(suspect.any(1), rows[0].start):
        if len(found := queries.nonzero() + rows[3].start):
            yield slice(number, number + 1), rows[1], rows[2], slice(int(found[0]), int(found[-1]) + 1)
