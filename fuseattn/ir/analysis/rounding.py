"""Which parts of an expression must have eager's bits, and which a kernel may contract or approximate."""

from __future__ import annotations

from ..expr import Expr, walk
from ..primitives import SOFTMAX_STATE

# The kernel sums these in its own order, so nothing that reads them can match eager bit for bit.
SUMS = frozenset({"score", *SOFTMAX_STATE})
WHOLE_NUMBERS = ("floor", "ceil", "round")


def exact_parts(root: Expr) -> set[Expr]:
    """The nodes that must round as eager does: all that read none of `SUMS`, with two exceptions.

    Arithmetic on an operand's features is exact only if it feeds a comparison or a rounding to an integer. A product
    that is only added to the score, as ALiBi's is, may be contracted into a multiply-add.
    """
    exact: set[Expr] = set()
    decisive: set[Expr] = set()  # feeds a comparison or an integer, where the last bit can change the outcome
    read_alone = {root}  # read by something other than an addition to the score
    for expr in reversed(walk(root)):
        if expr.reads & SUMS:
            read_alone.update(() if expr.op in ("add", "sub") else expr.args)
            continue
        if expr in decisive or not expr.dtype.is_float or expr.op in WHOLE_NUMBERS:
            decisive.update((expr, *expr.args))
        if expr in decisive or ("feature" not in expr.reads and (expr.op != "mul" or expr in read_alone)):
            exact.add(expr)
            read_alone.update(expr.args)
    return exact
