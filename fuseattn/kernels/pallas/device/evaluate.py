"""Evaluates expressions in XLA, outside the kernels, by the same text that a kernel would run."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ....ir.build import linear
from ....ir.expr import Expr, walk
from ..printer import function_text
from ..tiling import Sizes
from . import helpers


@functools.lru_cache(maxsize=1024)
def defined(text: str) -> SimpleNamespace:
    """The functions of a text from the printer."""
    functions: dict[str, object] = {}
    exec(compile(text, "<fuseattn generated>", "exec"), {"jnp": jnp, "lax": lax, "helpers": helpers}, functions)
    return SimpleNamespace(**functions)


class _Run(NamedTuple):
    """An index that steps evenly through one dimension of a tensor, as its axes count up."""

    start: int
    step: int
    axes: list[str]  # outermost first


@dataclass(frozen=True)
class Scope:
    """The elements at which expressions are evaluated. Results have five axes, with size one along those not read."""

    sizes: Mapping[str, int]  # of those axes, in order
    tensors: Sequence[Array]
    leaves: Mapping[str, Array] = field(default_factory=dict)  # beside the axes' own positions, or in place of them
    first_query: Array | None = None  # if it holds only a block of the queries

    @staticmethod
    def of_scores(sizes: Sizes, tensors: Sequence[Array]) -> Scope:
        return Scope(sizes._asdict(), tensors)

    @staticmethod
    def of_rows(shape: Sequence[int], tensors: Sequence[Array], length: str = "query") -> Scope:
        """Of an operand or a result."""
        return Scope(dict(zip(("batch", "head", "group", length, "feature"), shape, strict=True)), tensors)

    def given(self, **leaves: Array) -> Scope:
        return replace(self, leaves={**self.leaves, **leaves})

    def block(self, first_query: Array, count: int) -> Scope:
        queries = first_query + lax.broadcasted_iota(int, (1, 1, 1, count, 1), 3)
        return replace(self.given(query=queries), first_query=first_query)

    def rows_of(self, whole: Array) -> Array:
        """Those of this block, from an array that has all the queries or ignores them."""
        if self.first_query is None or whole.shape[3] == 1:
            return whole
        return lax.dynamic_slice_in_dim(whole, self.first_query, self.leaves["query"].shape[3], 3)

    def __call__(self, root: Expr) -> Array:
        """Floats come back as float32, and integers as JAX's `int`."""
        loads = [expr for expr in walk(root, closed=_loads_in(root)) if expr.op == "load"]
        positions = {axis: self._positions(axis) for axis in self.sizes if axis in root.reads}
        tile = SimpleNamespace(**{**positions, **self.leaves}, input=lambda n: self._held(loads[n]))
        return jnp.array(defined(function_text("value", root, loads)).value(tile), ndmin=5, copy=None)

    def _positions(self, axis: str) -> Array:
        shape = [size if name == axis else 1 for name, size in self.sizes.items()]
        return jnp.arange(self.sizes[axis]).reshape(shape)

    def _held(self, load: Expr) -> Array:
        return self.load(load).astype({"f": jnp.float32, "i": int, "b": bool}[load.dtype.kind])

    def load(self, load: Expr, tensor: Array | None = None) -> Array:
        """In the tensor's own type. A TPU gathers elements slowly, so plain indices become slices and reshapes."""
        tensor = self.tensors[load.slot] if tensor is None else tensor
        if (runs := self._runs(load, tensor.shape)) is None:
            return tensor.at[tuple(map(self, load.args))].get(mode="clip")
        counts = [math.prod(self.sizes[axis] for axis in run.axes) for run in runs]
        stops = [run.start + run.step * (count - 1) + 1 for run, count in zip(runs, counts, strict=True)]
        view = lax.slice(tensor, [run.start for run in runs], stops, [run.step for run in runs])
        own = [axis for run in runs for axis in run.axes]
        order = [*own, *(axis for axis in self.sizes if axis not in own)]
        view = view.reshape([self.sizes[axis] if axis in own else 1 for axis in order])
        return self.rows_of(view.transpose([order.index(axis) for axis in self.sizes]))

    def _runs(self, load: Expr, shape: Sequence[int]) -> list[_Run] | None:
        runs = []
        for position, size in zip(load.args, shape, strict=True):
            terms, start = linear(position)
            if start < 0 or any(atom.op not in self.sizes or factor < 0 for atom, factor in terms.items()):
                return None
            steps = sorted(((factor, atom.op) for atom, factor in terms.items()), reverse=True)
            is_even = all(outer == inner * self.sizes[axis] for (outer, _), (inner, axis) in itertools.pairwise(steps))
            if not is_even or start + sum(step * (self.sizes[axis] - 1) for step, axis in steps) >= size:
                return None
            runs.append(_Run(start, steps[-1][0] if steps else 1, [axis for _, axis in steps]))
        axes = [axis for run in runs for axis in run.axes]
        return runs if len(set(axes)) == len(axes) else None

    def scatter(self, load: Expr, amounts: Array) -> Array:
        """The float32 gradient of the load's tensor. The amounts are summed over the axes that it ignores."""
        zeros = jnp.zeros(self.tensors[load.slot].shape, jnp.float32)
        _, pull_back = jax.vjp(lambda tensor: jnp.broadcast_to(self.load(load, tensor), amounts.shape), zeros)
        return pull_back(amounts)[0]


def _loads_in(root: Expr) -> set[Expr]:
    return {expr for expr in walk(root) if expr.op == "load"}
