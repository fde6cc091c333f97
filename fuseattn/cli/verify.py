"""`fuseattn verify`: the fused model's error beside eager's own, both against a run in higher precision."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..report.copies import converted_copies
from ..report.sites import NO_ATTENTION
from ..torch_private import pytree
from ..torch_private.dynamo import unlimited_recompiles
from . import terminal, training
from .common import compiled, default_gpu, device_at_hand, examine, fresh, heading, run_summary, tensors_in
from .failures import BadInput, blaming, cause
from .targets import Request, Target
from .terminal import text

# The error that passes even where eager happens to be exact, and the distance from eager that passes unchecked.
_SLACK = {torch.bfloat16: 2e-3, torch.float16: 3e-4}
_SLACK_OF_WIDER_TYPES = 5e-6
_SLACKS_FROM_EAGER = 20
_LEAST_FILL = 2**13  # a constant such as -1e4 or -1e9 that stands for minus infinity
_MOST_ROWS = 12
_CHUNK = 2**24  # elements widened at a time

Outputs = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str
    largest: float  # difference from eager
    error: float
    eagers_error: float | None  # None without a run in higher precision, and `error` is then against eager
    limit: float
    fault: str | None = None

    @property
    def passes(self) -> bool:
        return self.fault is None and self.error <= self.limit


def print_errors(request: Request) -> bool:
    """Whether every output passes."""
    with torch.set_grad_enabled(request.train), terminal.working(3) as steps:
        target, findings = examine(request, default_gpu(), steps, device_at_hand(), train_mode=False)
        if any(finding.site.dropout for finding in findings):
            raise BadInput(f"{request.name} drops attention weights at random, and eager drops others: turn that off")
        comparisons = _compare_runs(target, request.name, steps) if findings else []
    if not findings:
        terminal.show([*heading(request, target), text(NO_ATTENTION)])
        return True
    terminal.show([*heading(request, target), *run_summary(findings), ""])
    _print_comparisons(comparisons)
    return all(comparison.passes for comparison in comparisons)


def _compare_runs(target: Target, name: str, steps: terminal.Steps) -> list[Comparison]:
    steps.begin("Running in eager")
    with blaming(f"{name} fails in eager"):
        eager = _outputs(fresh(target))
    if not eager:
        raise BadInput(f"{name} returns no tensors to compare")
    if not any(output.isfinite().any() for output in eager.values()):
        raise BadInput(f"{name} returns no finite numbers in eager, so there is nothing to compare")
    steps.begin("Running in higher precision")
    narrow = _narrow_types(target, eager)
    exact = _widened_outputs(target, eager, torch.float32 if narrow else torch.float64)
    steps.begin("Compiling with fuseattn")
    # Past its limit Dynamo would run eager, which always matches.
    with blaming(f"{name} fails when compiled"), unlimited_recompiles():
        # Inductor then draws the random numbers that eager draws.
        fused = _outputs(fresh(target), lambda model: compiled(model, "fuseattn", fallback_random=True))
    slack = max((_SLACK[dtype] for dtype in narrow), default=_SLACK_OF_WIDER_TYPES)
    return [_compare(path, fused.get(path), want, exact.get(path), slack) for path, want in eager.items()]


def _outputs(target: Target, wrap: Callable[[Any], Any] = lambda model: model) -> Outputs:
    torch.manual_seed(0)
    trains = torch.is_grad_enabled()
    outputs = dict(tensors_in(wrap(target.model)(*target.args, **target.kwargs), "output"))
    if trains:
        random = torch.Generator().manual_seed(0)
        # Small integers are the same numbers in every precision.
        upstream = [torch.randint(-2, 3, x.shape, generator=random, dtype=torch.int8).to(x) for x in outputs.values()]
        outputs |= training.gradients(target, list(outputs.values()), upstream)
    return {name: output.detach() for name, output in outputs.items()}


def _narrow_types(target: Target, outputs: Outputs) -> set[torch.dtype]:
    weights = list(target.model.parameters()) if isinstance(target.model, torch.nn.Module) else []
    leaves = pytree.tree_leaves((weights, target.args, target.kwargs, outputs))
    return {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor) and leaf.dtype in _SLACK}


def _widened_outputs(target: Target, eager: Outputs, wide: torch.dtype) -> Outputs:
    """Empty if the program fixes its own types, as an exported one may."""
    parts = [target.model, target.args, target.kwargs]
    try:
        exact = _outputs(Target(*converted_copies(parts, None, lambda dtype: torch.promote_types(dtype, wide))))
    except Exception as error:
        warnings.warn(f"it does not run in {wide} ({cause(error)})", stacklevel=1)
        return {}
    # An output that did not change was not computed any wider.
    same = {path for path in eager.keys() & exact.keys() if eager[path].shape == exact[path].shape}
    return {path: exact[path] for path in same if not _identical(exact[path], eager[path])}


def _identical(exact: Tensor, eager: Tensor) -> bool:
    return torch.equal(exact.nan_to_num(0, 0, 0), eager.nan_to_num(0, 0, 0).to(exact.dtype))


def _compare(name: str, got: Tensor | None, eager: Tensor, exact: Tensor | None, slack: float) -> Comparison:
    if got is None or (got.shape, got.dtype) != (eager.shape, eager.dtype):
        return Comparison(name, math.nan, math.nan, None, 0, "its shape or type is not eager's")
    largest, squares, fault = 0.0, [0.0] * 3, None
    for chunks in zip(
        *(x.flatten().split(_CHUNK) for x in (got, eager, eager if exact is None else exact)), strict=True
    ):
        have, want, truth = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in chunks)
        finite, same = have.isfinite() & want.isfinite(), (have == want) | (have.isnan() & want.isnan())
        if not (finite | same).all():
            fault = "its NaNs or infinities are not eager's"
        filled = same & (want.abs() >= _LEAST_FILL)  # it would swamp the norm, and so hide any error
        counted = finite & truth.isfinite() & ~filled
        have, want, truth = (x[counted] for x in (have, want, truth))
        largest = max(largest, float((have - want).abs().max()) if have.numel() else 0)
        parts = (have - truth, want - truth, truth)
        squares = [total + float(x.norm()) ** 2 for total, x in zip(squares, parts, strict=True)]
    error, eagers = (math.sqrt(square / (squares[2] or 1)) for square in squares[:2])
    if exact is None:
        return Comparison(name, largest, error, None, _SLACKS_FROM_EAGER * slack, fault)
    if name.endswith(".grad") and eagers > 1:  # it is zero but for rounding, as that of a bias on the keys is
        return Comparison(name, largest, error, eagers, math.inf, fault)
    return Comparison(name, largest, error, eagers, 2 * eagers + slack, fault)


def _print_comparisons(comparisons: list[Comparison]) -> None:
    table = terminal.table(["Output", "Max diff", "Error", "Eager's", "Limit", ""])
    shown = sorted(comparisons, key=lambda comparison: comparison.passes)[:_MOST_ROWS]
    for one in shown:
        numbers = ("-" if x is None else f"{x:.1e}" for x in (one.largest, one.error, one.eagers_error, one.limit))
        table.add_row(text(one.name), *numbers, text("ok", "green") if one.passes else text("FAIL", "red"))
    notes = [f"{len(comparisons) - len(shown)} more outputs are not shown."] * (len(shown) < len(comparisons))
    notes += [f"{one.name}: {one.fault}." for one in shown if one.fault]
    if any(one.eagers_error is not None for one in shown):
        notes.append("Errors are relative norms against a run in higher precision. Max diff is the")
        notes.append("largest difference from eager.")
    if any(one.eagers_error is None for one in shown):
        notes.append("Where eager's error is unknown, the error is the relative distance from eager.")
    passes = all(comparison.passes for comparison in comparisons)
    verdict = text("Matches eager.", "bold green") if passes else text("Does not match eager.", "bold red")
    terminal.show([table, "", *(text(note, "dim") for note in notes), verdict])
