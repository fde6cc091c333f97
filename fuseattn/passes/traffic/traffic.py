"""The bytes that a site moves across HBM and holds there: operator by operator in eager, and once fused."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable

from ...ir.dtypes import TORCH_DTYPES
from ...ir.expr import AXES, find
from ...torch_private.tensors import local_tensor
from ..match.result import Attention, Match
from ..sharding.placements import distributed
from ..trace import locate
from ..trace.decompositions import is_one_kernel
from ..trace.sizes import Sizes
from ..trace.values import Memory, Trace, Value, size_of
from .saved_tensors import SavedTensorBytes

STATISTICS_BYTES = 8  # of the maximum and the sum that a site that trains saves for each row


class Traffic:
    def __init__(self, trace: Trace, sizes: Sizes) -> None:
        self.trace, self.sizes = trace, sizes
        self.saved_by_eager, self.saved_by_kernels = SavedTensorBytes(sizes), SavedTensorBytes(sizes)
        self.first_sites: dict[Value, Match] = {}  # the site in whose backward pass each operator is counted

    def stored_bytes(self, value: Value) -> int:
        """A broadcast axis takes no memory."""
        stored = (n for n, stride in zip(self._local_shape(value), value.strides, strict=True) if stride != 0)
        return math.prod(stored) * value.dtype.itemsize

    def broadcast_bytes(self, value: Value) -> int:
        return math.prod(self._local_shape(value)) * value.dtype.itemsize

    def _local_shape(self, value: Value) -> list[int]:
        """Of a DTensor, one rank's part, which is what the kernel is counted for."""
        shape = value.shape if (tensor := distributed(value)) is None else map(size_of, local_tensor(tensor).shape)
        return [*map(self.sizes.example, shape)]

    @functools.cached_property
    def _torch_kernels(self) -> dict[Value, Value]:
        """The trace decomposes SDPA, but eager runs one kernel. Maps each value of the decomposition to that kernel."""
        found: dict[Value, Value] = {}
        for kernel in self.trace.values:
            if is_one_kernel(kernel.name) and not kernel.part:
                # The decomposition ends by giving the kernel's result a new value.
                ends = [x for x in kernel.memory.values if x.fake is kernel.fake and x.position >= kernel.position][:2]
                for value in self.trace.values[kernel.position : ends[-1].position + 1]:
                    found.setdefault(value, kernel)
        return found

    def as_run(self, value: Value) -> Value:
        """SDPA's kernel, for a value of its decomposition. Any other value is itself."""
        return self._torch_kernels.get(value, value)

    def runs(self, value: Value) -> bool:
        return not value.is_view and not _is_idle_dropout(value)

    def operators(self, values: Iterable[Value]) -> list[Value]:
        """What eager runs to give these values, in order."""
        run = {self.as_run(value) for value in values if value.op is not None}
        return sorted(run, key=lambda value: value.position)

    def kernels(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in self.operators(values) if self.runs(value)]

    def own_kernels(self, values: Iterable[Value]) -> list[Value]:
        """Those that are not a part of SDPA."""
        return self.kernels(value for value in values if value not in self._torch_kernels)

    def eager_bytes(self, values: Iterable[Value]) -> int:
        """Each operator reads its inputs and writes its result, and a dropout its mask too."""
        kernels = self.kernels(values)
        masks = sum(math.prod(self._local_shape(value)) for value in kernels if value.draws)
        return masks + sum(self.stored_bytes(tensor) for value in kernels for tensor in (value, *value.inputs))

    def crossings(self, values: Iterable[Value], elements: int) -> int:
        """How often eager reads or writes one of these values that has so many elements."""
        inside = set(values)
        tensors = (x for value in self.own_kernels(inside) for x in (value, *value.inputs) if x in inside)
        return sum(math.prod(self._local_shape(tensor)) == elements for tensor in tensors)

    def eager_peak(self, values: Iterable[Value], saved: Collection[Memory] = ()) -> int:
        """The most that these operators hold at once, if each result not `saved` is freed after its last reader."""
        kernels = self.kernels(values)
        last_use = {_memory_of(tensor): value for value in kernels for tensor in value.inputs}
        last_use = {memory: value for memory, value in last_use.items() if memory not in saved}
        held: dict[Memory, int] = {}
        peak = 0
        for value in kernels:
            if value not in value.memory.writes:
                held[value.memory] = self.stored_bytes(value)
            peak = max(peak, sum(held.values()))
            held = {memory: size for memory, size in held.items() if last_use.get(memory) is not value}
        return peak

    def captured_bytes(self, attention: Attention) -> int:
        """What the kernel moves beyond plain operands and a result: whatever it loads, once, and the statistics."""
        statistics = sum(self.stored_bytes(view.value) for view in attention.row_outputs)
        if attention.trains:
            rows = self.sizes.count(map(attention.axes.size, ("batch", "head", "group", "query")))
            statistics += STATISTICS_BYTES * rows
        read_again = (x.variables for readout in attention.readouts for x in readout.operands)
        statistics += sum(self.sizes.count(x.size for x in some) for some in read_again) * attention.dtypes[0].itemsize
        statistics += self.readout_bytes(attention)
        return self.loaded_bytes(attention) + statistics + self._beyond_plain_operands(attention)

    def readout_bytes(self, attention: Attention) -> int:
        """Of the arrays that they write."""
        return sum(
            self.sizes.count(x.size for x in one.array.variables)
            * (one.array.value.dtype.itemsize if one.is_matrix else 4)
            for one in attention.readouts
        )

    def loaded_bytes(self, attention: Attention) -> int:
        spec, axes = attention.spec, attention.axes
        reached: Counter[int] = Counter()  # elements of each slot, which may be a projection that holds Q, K and V
        for root in spec.roots:
            features = ("rest" if spec.latent else "summed") if root in spec.operands[:2] else "feature"
            most: Counter[int] = Counter()
            for load in find(root, lambda expr: expr.op == "load"):
                rows = self.sizes.count(axes.size(axis) for axis in AXES if axis in load.reads - {"feature"})
                spans = (at.bounds[1] - at.bounds[0] + 1 for at in load.args if "feature" in at.reads)
                each = min(self.sizes.example(axes.size(features)), int(math.prod(spans)))  # fewer for a block's scale
                most[load.slot] = max(most[load.slot], rows * each)
            reached += most
        tensors = enumerate(attention.slots.tensors)
        return sum(min(self.stored_bytes(value), reached[slot] * value.dtype.itemsize) for slot, value in tensors)

    def _beyond_plain_operands(self, attention: Attention) -> int:
        """The cost model takes the operands and the result to be stored, all in the operands' widest type."""
        spec, widest = attention.spec, max(dtype.itemsize for dtype in attention.dtypes)
        results = self.sizes.count(map(attention.axes.size, ("batch", "head", "group", "query", "feature")))
        total = results * (TORCH_DTYPES[spec.dtype].itemsize - widest)
        for which, (operand, dtype) in enumerate(zip(attention.operands, attention.dtypes, strict=True)):
            stored = operand.view.value.dtype
            conversion = (stored.itemsize + dtype.itemsize) * (stored != dtype)
            moved = 0 if spec.operands[which] else conversion + dtype.itemsize
            total += self.operand_elements(attention, which) * (moved - widest)
        return total

    def operand_elements(self, attention: Attention, which: int) -> int:
        return self.sizes.count(variable.size for variable in attention.operands[which].view.variables)


def _is_idle_dropout(value: Value) -> bool:
    """It is traced as a copy, but in eager it returns its input."""
    return value.name == "clone" and "dropout" in locate.target_name(value.step.node).lower()


def _memory_of(value: Value) -> Memory:
    owner = value.memory.values[0]
    return _memory_of(owner.inputs[0]) if _is_idle_dropout(owner) else value.memory
