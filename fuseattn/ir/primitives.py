"""The ops that are not elementwise: leaves, loads and reductions, with the stages at which each may appear.

The elementwise ops of `table.py` may appear at every stage. `verify.py` holds an expression to both tables.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple

from .dtypes import Number

AXES = ("batch", "head", "group", "query", "key", "feature")
SOFTMAX_STATE = ("row_max", "row_sum", "weighted")  # the leaves for the state that `reduction.py` defines


class Stage(enum.Flag):
    """The forms that an expression takes on its way from the trace to a kernel."""

    INDEX = enum.auto()  # from `ExprBuilder`: over loop variables and traced tensors, with reductions over the keys
    MATCH = enum.auto()  # from the matcher: the same, but the softmax's state has replaced those reductions
    SPEC = enum.auto()  # from `Lowering`: over the kernel's axes and numbered slots. Only this form has a text
    TILE = enum.auto()  # from the analyses: the same, and the extent of a tile


class MatchOp(str, enum.Enum):
    """The ops that never reach a spec."""

    PRODUCT = "product"  # an element of a matmul that may be queries times keys
    POSITION = "position"  # a sum of multiples of loop variables, whose roles are not known yet
    KEY_MAX = "key_max"  # max(x) over the keys
    KEY_SUM = "key_sum"  # sum(x) over the keys
    SHIFTED_EXP = "shifted_exp"  # exp(x - key_max(x)), and zero where every x is -inf

    __str__ = str.__str__


class Traced:
    """Base of the payloads that point into the trace. The passes define them, and the IR only compares them."""


class Scalar(NamedTuple):
    """The payload of an integer that the operator is given at launch."""

    slot: int
    positive: bool


Payload = Number | Scalar | Traced | None


@dataclass(frozen=True)
class Primitive:
    name: str
    stages: Stage
    gives: str  # the kinds that its result may have: f float, i integer, b boolean
    takes: tuple[str, ...] = ()  # the kinds that each argument may have
    variadic: bool = False  # whether its one kind of argument comes any number of times
    payload: type | tuple[type, ...] = NoneType
    reads: frozenset[str] = frozenset()  # what it adds to `Expr.reads`
    binds: frozenset[str] = frozenset()  # what it removes from that, by reducing over it
    reduces_keys: bool = False


_TRACED, _LOWERED = Stage.INDEX | Stage.MATCH, Stage.SPEC | Stage.TILE
_KEY, _MEMORY = frozenset({"key"}), frozenset({"load"})


def _input(name: str, stages: Stage, gives: str, payload: type = NoneType) -> Primitive:
    return Primitive(name, stages, gives, payload=payload, reads=frozenset({name}))


PRIMITIVES = (
    Primitive("const", _TRACED | _LOWERED, "fib", payload=(bool, int, float)),
    # A load's payload is its tensor, and once lowered that tensor's slot. Its arguments are the indices.
    Primitive("load", _TRACED, "fib", ("i",), variadic=True, payload=Traced, reads=_MEMORY),
    Primitive("load", _LOWERED, "fib", ("i",), variadic=True, payload=int, reads=_MEMORY),
    Primitive(MatchOp.PRODUCT, _TRACED, "f", payload=Traced, reads=_KEY | {"score"}),
    Primitive(MatchOp.POSITION, _TRACED, "i", payload=Traced),  # it reads "key" or "row" as its variables do
    Primitive(MatchOp.KEY_MAX, Stage.INDEX, "f", ("f",), binds=_KEY, reduces_keys=True),
    Primitive(MatchOp.KEY_SUM, Stage.INDEX, "f", ("f",), binds=_KEY, reduces_keys=True),
    Primitive(MatchOp.SHIFTED_EXP, Stage.INDEX, "f", ("f",), reduces_keys=True),
    *(_input(name, Stage.MATCH | _LOWERED, "f") for name in ("score", *SOFTMAX_STATE)),
    *(_input(axis, _LOWERED, "i", payload=int) for axis in AXES),  # the payload is the axis's extent
    _input("scalar", _LOWERED, "i", payload=Scalar),
    *(_input(name, Stage.TILE, "i") for name in ("first_query", "last_query", "queries", "keys")),
    *(Primitive(name, Stage.TILE, "ib", ("ib",)) for name in ("tile_min", "tile_max")),  # over a tile's queries
)

_BY_NAME = {row.name: row for row in PRIMITIVES}
_BY_STAGE = {(row.name, stage): row for row in PRIMITIVES for stage in Stage if stage in row.stages}


def primitive(name: str, stage: Stage | None = None) -> Primitive | None:
    """Without a stage, any row of that name: such rows differ only in their payload."""
    return _BY_NAME.get(name) if stage is None else _BY_STAGE.get((name, stage))
