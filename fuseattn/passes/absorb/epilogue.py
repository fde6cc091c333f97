"""Widens a match by the elementwise work on its result, such as a gate or a residual add, where that pays."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..index.builder import can_follow
from ..index.pointwise import is_pointwise
from ..index.reductions import SOFTMAXES
from ..match.contractions import Candidate, as_contraction, nearby
from ..match.elementwise import can_be_read_at
from ..match.epilogue import RESHAPES, arithmetic_in, only_moves, only_user
from ..match.matcher import match
from ..match.operands import FLOATS
from ..match.result import Match
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes
from ..trace.values import Step, Value
from .prologue import Pays

_MAX_LENGTH = 32  # operators in one epilogue
_MAX_DISTANCE = 16  # of the search for another attention's scores
_MAX_EPILOGUES = 3  # that are tried, each at the cost of a match


def with_epilogue(
    plain: Match, candidate: Candidate, sizes: Sizes, siblings: Sequence[Candidate], before: Step | None, pays: Pays
) -> Match:
    chains = _longer_epilogues(candidate.second.result, before)
    epilogues = [chain for chain in chains if _can_end_at(plain, chain[-1].step) and _can_be_erased(plain, chain)]
    for epilogue in epilogues[:_MAX_EPILOGUES]:
        with contextlib.suppress(Refusal):
            longer = match(candidate, sizes, siblings, epilogue)
            if not isinstance(longer, Match):
                continue
            stored = sizes.count(epilogue[-1].shape) * epilogue[-1].dtype.itemsize
            if longer.result.value is epilogue[-1] and pays(longer.attentions[0], plain.attentions[0], stored):
                return longer
    return plain


def _can_end_at(plain: Match, end: Step) -> bool:
    """Whether the operator can run that late: its inputs are unchanged, and no row statistic is read earlier."""
    attention = plain.attentions[0]
    readers = (user for view in attention.row_outputs for user in view.value.live_users() if user not in plain.region)
    in_time = all(user.step.number > end.number for user in readers)
    return in_time and can_be_read_at(attention.inputs, end, plain.result.value)


def _can_be_erased(plain: Match, epilogue: Sequence[Value]) -> bool:
    """A node that reads only a shape or a type, as `view_as` does, would keep the unfused attention in the graph."""
    start = plain.result.value
    inner = [start, *(value for value in epilogue[:-1] if value.position > start.position)]
    homes = {node for value in inner for node, _ in value.homes}
    gone = homes.union(value.step.node for value in epilogue)
    return all(user in gone or not user.users for node in homes for user in node.users)


def _longer_epilogues(result: Value, before: Step | None) -> list[list[Value]]:
    """The chains that also hold arithmetic, such as a gate or a residual add, longest first.

    They end `before` the next attention, so that sites are still replaced in the order in which they run.
    """
    chain: list[Value] = []
    epilogues: list[list[Value]] = []
    value = result
    while len(chain) < _MAX_LENGTH and (user := only_user(value)) and (not before or user.step.number < before.number):
        if not (only_moves(user, value) or (_computes(user, value) and not _serves_another_attention(user, value))):
            break
        if user.step.needs_grad:
            break
        chain.append(value := user)
        # A wider result would cost the kernel its fastest store.
        if user.name not in RESHAPES and user.dtype.itemsize <= result.dtype.itemsize and arithmetic_in(chain):
            epilogues.insert(0, list(chain))
    return epilogues


def _computes(user: Value, value: Value) -> bool:
    fresh = user not in user.memory.writes
    return is_pointwise(user) and fresh and user.shape == value.shape and user.dtype in FLOATS


def _serves_another_attention(user: Value, value: Value) -> bool:
    """Whether it is half of a matmul written as a product and a sum, or reads scores that are yet to be fused."""
    if any(found and user in found.values for found in map(as_contraction, user.live_users())):
        return True
    sides = [side for side in user.inputs if side is not value]
    earlier = nearby(sides, lambda x: () if x.replaced or as_contraction(x) else x.inputs, _MAX_DISTANCE)
    products = [x for x in earlier if not x.replaced and as_contraction(x)]
    later = nearby(products, lambda x: x.live_users() if x in products or can_follow(x) else (), _MAX_DISTANCE)
    return any(x.name in (*SOFTMAXES, "_log_softmax", "exp") for x in later)
