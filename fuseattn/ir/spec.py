"""A site's meaning, as the operator carries it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .dtypes import DType
from .expr import Expr, walk
from .primitives import Stage
from .verify import is_well_typed
from .weights import has_softmax

MAX_NODES = 200
MAX_HEAD_SIZE = 1024
NARROW_HEAD_SIZE = 256  # the most for which one kernel holds a tile's sums beside its scores
NARROW_FLOAT32_SIZE = 128  # the most for which it holds the pieces of float32 queries without spilling
MAX_LATENT_SIZES = (512, 128)  # of the values, and of what follows them in the keys

_ROW = {"batch", "head", "group", "query", "scalar", "load"}
_KEY_ROW = {"batch", "head", "key", "scalar", "load"}
SCORE_READS = _ROW | {"key"}
_STATISTICS = {"row_max", "row_sum"}


class SpecError(ValueError):
    """A spec, or its text, is malformed."""


@dataclass(frozen=True)
class Spec:
    """Attention over operands shaped (batch, head, group, length, feature), where a group shares its keys."""

    score: Expr  # what the softmax sees, from the dot product
    output: Expr  # an element of the result, from the weighted sum of values and the row's statistics
    dtype: DType  # of the result
    layout: tuple[int, ...] = (0, 1, 2, 3, 4)  # the result's axes, outermost in memory first
    row_outputs: tuple[Expr, ...] = ()  # further results, one number a row, such as a log-sum-exp
    # An element of Q, K or V, where the kernel computes it. The operator's argument then gives only its shape and type.
    operands: tuple[Expr | None, Expr | None, Expr | None] = (None, None, None)
    dropout_mask: Expr | None = None  # where it is false, a weight counts in the row sum but weighs no value
    any_shift: bool = False  # whether the results may take any point near the row's maximum for that maximum
    latent: bool = False  # whether a key is its value, followed by the features of K
    tf32: bool = False  # whether float32 matmuls follow `torch.set_float32_matmul_precision`, which SDPA's do not
    residual: bool = False  # whether the backward pass gets more bits of a 16-bit result: see `residual.py`
    passes_tangents: bool = False  # whether its derivative is the program's in forward mode too: no detach was left out

    def __post_init__(self) -> None:
        _check_root("score", self.score, SCORE_READS | {"score"})
        _check_root("output", self.output, _ROW | _STATISTICS | {"feature", "weighted"})
        for row_output in self.row_outputs:
            _check_root("row output", row_output, _ROW | _STATISTICS)
        for operand, allowed in zip(self.operands, (_ROW, _KEY_ROW, _KEY_ROW), strict=True):
            if operand is not None:
                _check_root("operand", operand, allowed | {"feature"})
        if self.dropout_mask is not None:
            _check_root("dropout", self.dropout_mask, SCORE_READS, is_condition=True)
        if self.latent and self.operands[0]:
            raise SpecError("the queries of latent attention cannot be computed")
        if not self.dtype.is_float or self.dtype.is_byte:
            raise SpecError(f"the result cannot have type {self.dtype.value}")
        if self.residual and not self.dtype.is_half:
            raise SpecError("only a 16-bit result has a residual")
        if sorted(self.layout) != list(range(5)):
            raise SpecError(f"the layout {self.layout} is no order of five axes")

    @property
    def roots(self) -> tuple[Expr, ...]:
        return self.score, self.output, *self.row_outputs, *filter(None, (*self.operands, self.dropout_mask))

    @functools.cached_property
    def has_softmax(self) -> bool:
        """If not, the score gives the weights themselves: see `weights.py`."""
        return has_softmax(self.score)

    @functools.cached_property
    def loads(self) -> frozenset[tuple[int, int]]:
        """The slot and rank of each tensor that is read."""
        return frozenset((expr.slot, len(expr.args)) for expr in walk(*self.roots) if expr.op == "load")


def _check_root(name: str, root: Expr, allowed: set[str], is_condition: bool = False) -> None:
    if root.dtype.kind != "fb"[is_condition]:
        raise SpecError(f"the {name} is not a {'condition' if is_condition else 'float'}")
    if extra := root.reads - allowed:
        raise SpecError(f"the {name} reads {', '.join(sorted(extra))}")
    for expr in walk(root):
        check_types(expr.op, expr.dtype, expr.args)


def check_types(op: str, dtype: DType, args: tuple[Expr, ...]) -> None:
    if not is_well_typed(Stage.SPEC, op, dtype, args):
        raise SpecError(f"{op[:40]!r} cannot give {dtype.value} from ({', '.join(arg.dtype.value for arg in args)})")
