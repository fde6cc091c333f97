"""What the kernels share: the blocks that a step of the grid fetches, and the tile that generated functions read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ....ir.dtypes import DType
from ....ir.expr import Expr
from ..source import Input, KernelSource, is_matrix
from ..tiling import Tiling
from .evaluate import Scope
from .softmax import State, precision_of

Ref = Any  # to a block in VMEM, or to the walk's table in scalar memory


class Step(NamedTuple):
    """The tile of scores at a point of a kernel's grid."""

    batch: Array
    head: Array
    group: Array
    row_tile: Array
    key_tile: Array
    is_active: Array | bool
    is_masked: Array | bool
    split: Array | int = 0


class Fetched(NamedTuple):
    """An array, or the shape and type of a result, with the block of it that each step holds."""

    array: Any
    block: tuple[int | None, ...]  # None for an axis that the kernel does not see
    position: Callable[[Step], tuple[Any, ...]]  # in blocks


def by_rows(array: Any, tiling: Tiling) -> Fetched:
    block = None, None, None, tiling.config.rows, array.shape[4]
    return Fetched(array, block, lambda at: (at.batch, at.head, at.group, at.row_tile, 0))


def by_keys(array: Any, tiling: Tiling) -> Fetched:
    """Heads that share K or V by broadcasting read the same blocks."""
    block, (batch, heads) = (None, None, None, tiling.config.keys, array.shape[4]), array.shape[:2]
    return Fetched(array, block, lambda at: (at.batch * (batch > 1), at.head * (heads > 1), 0, at.key_tile, 0))


def like_expression(array: Any, expr: Expr, tiling: Tiling) -> Fetched:
    """Of an array with the `Tiling.shape_of` the expression."""
    by_row, by_key = tiling.varies_by_row(expr), "key" in expr.reads
    block = None, None, None, tiling.config.rows if by_row or not by_key else 1, tiling.config.keys if by_key else 1
    return Fetched(array, block, lambda at: (*_heads(at, array), at.row_tile * by_row, at.key_tile * by_key))


def _heads(at: Step, array: Any) -> list[Any]:
    return [place if size > 1 else 0 for place, size in zip(at[:3], array.shape, strict=False)]


def inputs_of(source: KernelSource, tiling: Tiling, tensors: Sequence[Array]) -> list[Fetched]:
    scope = Scope.of_scores(tiling.sizes, tensors)
    return [(_windows if x.by_distance else _array)(x.expr, scope, tiling) for x in source.inputs]


def _array(expr: Expr, scope: Scope, tiling: Tiling) -> Fetched:
    value, shape = _stored(expr, scope.load(expr) if expr.op == "load" else scope(expr)), tiling.shape_of(expr)
    if tiling.config.packed and tiling.varies_by_row(expr):
        value = jnp.broadcast_to(value, (*shape[:2], tiling.sizes.group, tiling.sizes.query, shape[4])).reshape(shape)
    return like_expression(jnp.broadcast_to(value, shape), expr, tiling)


def _stored(expr: Expr, value: Array) -> Array:
    """In 32 bits, but for a matrix whose type a TPU can read as it is."""
    if is_matrix(expr) and expr.dtype in (DType.BOOL, DType.BFLOAT16):
        return value.astype(jnp.int8 if expr.dtype is DType.BOOL else jnp.bfloat16)
    return value.astype(jnp.float32 if expr.dtype.is_float else jnp.int32)


def _windows(load: Expr, scope: Scope, tiling: Tiling) -> Fetched:
    windows, config, sizes = tiling.windows, tiling.config, tiling.sizes
    corners = (jnp.arange(windows.total)[:, None] - windows.before) * windows.spacing
    distances = jnp.clip(corners + jnp.arange(-windows.margin, config.keys), 1 - sizes.query, sizes.key - 1)
    values = scope.given(query=jnp.maximum(-distances, 0), key=jnp.maximum(distances, 0))(load)
    values = jnp.broadcast_to(values, (*tiling.shape_of(load)[:3], *distances.shape))[..., None, :]

    def position(at: Step) -> tuple[Any, ...]:
        diagonal = at.key_tile * (config.keys // windows.spacing) - at.row_tile * (config.rows // windows.spacing)
        return *_heads(at, values), windows.before + diagonal, 0, 0

    held = values.astype(jnp.float32 if load.dtype.is_float else jnp.int32)
    return Fetched(held, (None, None, None, None, 1, distances.shape[1]), position)


@dataclass(frozen=True)
class Tile:
    """The argument of a generated function. All that it gives has the tile's whole shape."""

    shape: tuple[int, int]
    at: Step
    tiling: Tiling
    inputs: Sequence[tuple[Input, Ref]]
    dots: Array | None = None
    state: State | None = None  # for the output, whose columns are features

    @property
    def query(self) -> Array:
        return self.at.row_tile * self.tiling.config.rows + lax.broadcasted_iota(jnp.int32, self.shape, 0)

    @property
    def key(self) -> Array:
        return self.at.key_tile * self.tiling.config.keys + lax.broadcasted_iota(jnp.int32, self.shape, 1)

    def __getattr__(self, name: str) -> Array:
        return self.filled(getattr(self.state, name))

    def filled(self, value: Array) -> Array:
        return jnp.broadcast_to(value, self.shape)

    def input(self, number: int) -> Array:
        fetched, ref = self.inputs[number]
        value = ref[...].astype(jnp.float32 if fetched.expr.dtype.is_float else jnp.int32)
        if fetched.by_distance:  # each row is the one above it, a place further right
            rows = jnp.broadcast_to(value, (self.shape[0], value.shape[1]))
            value = pltpu.roll(rows, 0, 1, stride=1, stride_axis=0)[:, self.tiling.windows.margin :]
        return self.filled(value) != 0 if fetched.expr.dtype is DType.BOOL else self.filled(value)


def matmul(left: Array, right: Array, summed: tuple[int, int]) -> Array:
    """`summed` is the axis of each that the product sums over."""
    axes = ((summed[0],), (summed[1],)), ((), ())
    return lax.dot_general(left.astype(right.dtype), right, axes, precision_of(right), jnp.float32)


def as_operand(x: Array) -> Array:
    """The matrix unit has no float16."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def zero_padded(block: Array, tile: Array, length: int) -> Array:
    """A block that passes the end of its array holds anything there, NaN too."""
    if length % len(block) == 0:
        return block
    rows = tile * len(block) + lax.broadcasted_iota(jnp.int32, block.shape, 0)
    return jnp.where(rows < length, block.astype(jnp.float32), 0.0).astype(block.dtype)


def passes_end(tile: Array, side: int, length: int) -> Array | bool:
    return length % side != 0 and (length < side or tile == length // side)


def visit_tile(at: Step, is_ragged: Sequence[Array | bool], body: Callable[[bool], None]) -> None:
    """Runs `body(is_masked)` in an active step. A tile that passes the end of an axis counts as masked."""
    reasons = [reason for reason in (at.is_masked, *is_ragged) if reason is not False]
    if not reasons or any(reason is True for reason in reasons):
        pl.when(at.is_active)(lambda: body(bool(reasons)))
        return
    is_masked = functools.reduce(jnp.logical_or, reasons)
    pl.when(at.is_active & is_masked)(lambda: body(True))
    pl.when(at.is_active & ~is_masked)(lambda: body(False))


class Grid(NamedTuple):
    parallel: Sequence[int]  # axes whose points may run in any order, and on any core
    summed: Sequence[Array | int]  # the inner ones, along which a result's block stays in VMEM
    table: Array  # goes to scalar memory before the first step
    locate: Callable[..., Step]  # takes a point of the grid, and the table


def launch(name: str, kernel: Callable[..., None], grid: Grid, operands: Any, results: Any, scratch: Any = ()) -> Any:
    """Calls `kernel(step, is_first, is_last, operands, results, scratch)` with references for each tree's leaves.

    The first two trees have `Fetched` leaves, and the third shapes of float32. Pallas gives each block two buffers.
    """

    def each(function: Callable[[Fetched], Any], tree: Any) -> Any:
        return jax.tree.map(function, tree, is_leaf=lambda x: isinstance(x, Fetched))

    def block_spec(fetched: Fetched) -> pl.BlockSpec:
        return pl.BlockSpec(fetched.block, lambda *point: fetched.position(grid.locate(*point)))

    def body(table: Ref, *refs: Any) -> None:
        point = [pl.program_id(axis) for axis in range(len(grid.parallel) + len(grid.summed))]
        inner = list(enumerate(point))[len(grid.parallel) :]
        is_first = functools.reduce(jnp.logical_and, (at == 0 for _, at in inner), True)
        is_last = functools.reduce(jnp.logical_and, (at == pl.num_programs(axis) - 1 for axis, at in inner), True)
        kernel(grid.locate(*point, table), is_first, is_last, *refs)

    semantics = ("parallel",) * len(grid.parallel) + ("arbitrary",) * len(grid.summed)
    with jax.enable_x64(False):
        (found,) = pl.pallas_call(
            body,
            out_shape=[each(lambda x: x.array, results)],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(*grid.parallel, *grid.summed),
                in_specs=[each(block_spec, operands)],
                out_specs=[each(block_spec, results)],
                scratch_shapes=[scratch],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            name=f"fuseattn_tpu_{name}",
        )(grid.table, each(lambda x: x.array, operands))
    return found


def float32_scratch(*shape: int) -> Any:
    return pltpu.VMEM(shape, jnp.float32)
