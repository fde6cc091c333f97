"""What the matcher gives: each attention's spec, and the values of the trace that it stands for."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch

from ...ir.spec import Spec
from ..index.axes import Axes
from ..index.builder import RangeCheck
from ..index.lowering import Slots
from ..index.maps import Indexer
from ..index.strided import View
from ..sharding.shards import Sharding
from ..trace.values import Value
from .operands import Operand
from .parts import Part
from .readouts import Readout


@dataclass(frozen=True)
class Attention:
    """One softmax between two matmuls, and so one call of the operator."""

    spec: Spec
    axes: Axes
    operands: tuple[Operand, Operand, Operand]  # Q, K and V
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # in which the operator takes them
    slots: Slots
    row_outputs: tuple[View, ...]  # the values that the spec's row outputs replace
    checks: tuple[RangeCheck, ...]
    indexer: Indexer
    trains: bool  # whether it needs gradients
    sharding: Sharding  # the axes and views are those of this rank's part
    rest_of_q: Operand | None = None  # of latent attention, where two matmuls are added
    part: Part | None = None  # of a softmax over further keys. Its spec's row outputs are then the maximum and the sum
    readouts: tuple[Readout, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.operands[0].view.value.fake.device

    @property
    def stored_operands(self) -> list[Operand]:
        """Those that the operator is given as tensors."""
        given = (operand for operand, row in zip(self.operands, self.spec.operands, strict=True) if not row)
        return [*given, *filter(None, [self.rest_of_q])]

    @property
    def inputs(self) -> list[Value]:
        loaded = (x for slots in (self.slots, *(one.slots for one in self.readouts)) if slots for x in slots.tensors)
        return [*(operand.view.value for operand in self.stored_operands), *loaded]

    @property
    def further_results(self) -> list[Value]:
        return [*(view.value for view in self.row_outputs), *(readout.value for readout in self.readouts)]


class NoMatch(enum.Enum):
    """Why a candidate is neither matched nor refused."""

    NO_FIRST_MATMUL = enum.auto()  # there is nothing to walk back to, so the listing judges whether it is attention
    NOT_ATTENTION = enum.auto()  # a look-alike, such as a router's softmax, that the report does not list


@dataclass(frozen=True)
class Match:
    attentions: tuple[Attention, ...]  # their results are summed
    result: View
    region: frozenset[Value]  # the scores and weights, with both matmuls
    bypassed: frozenset[Value]  # what else eager computes that the kernel makes unnecessary
    absorbed: frozenset[Value]  # the part of that which is in the prologue or the epilogue

    @property
    def trains(self) -> bool:
        return self.attentions[0].trains
