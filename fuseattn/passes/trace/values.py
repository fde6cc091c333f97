"""The ATen trace that the matcher reads: SSA values, each with its place in the FX graph. It is never compiled."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import networkx as nx
import sympy
import torch
from torch import Tensor, fx

from ...ir.primitives import Traced
from ...torch_private import pytree
from ...torch_private.operators import OpOverload, named_arguments
from ...torch_private.sizes import ShapeEnv, symbolic_expression
from ...torch_private.tensors import has_hooks, is_replica_of

Size: TypeAlias = int | sympy.Expr
Source: TypeAlias = int | str  # the position of one of the graph's inputs, or the path of a parameter or buffer
BOUNDARY = "subgraph boundary"  # names a value that only passes its input into or out of a subgraph
_CACHE_KEY_DEPTH = 6
# These take only the shape, type or device of their first argument.
_SHAPE_READERS = frozenset(
    ["zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"]
    + ["fill", "zero", "copy", "rand_like", "randn_like", "randint_like"]
)


def size_of(number: int | torch.SymInt) -> Size:
    if isinstance(number, int):
        return number
    expr = symbolic_expression(number)
    return int(expr) if expr.is_Integer else expr


@dataclass(eq=False)
class Step:
    """The run of one FX node."""

    node: fx.Node
    number: int
    grad_enabled: bool
    needs_grad: bool = False
    transformed: bool = False  # inside vmap or another transform of torch.func
    has_tangents: bool = False  # inside a level of forward-mode differentiation, where any tensor may be dual
    pure: bool = True  # whether the node may be erased once nothing reads its result or what it writes
    obstacle: Exception | None = None  # why its operator was not decomposed, if that was tried
    holds: set[Memory] = field(default_factory=set)  # the storages of its results
    writes: set[Memory] = field(default_factory=set)


@dataclass(eq=False)
class Memory:
    """One storage, shared by all its views."""

    external: bool = False  # it outlives the call
    has_several_roots: bool = False  # it holds tensors that are not views of each other, so the next call may differ
    sources: list[Source] = field(default_factory=list)  # the graph's inputs, parameters and buffers that it holds
    values: list[Value] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    changes: list[Step] = field(default_factory=list)  # the writes, and changes of a view's shape in place


@dataclass(eq=False, repr=False)
class Value(Traced):
    """The contents of a tensor at one moment. A write in place gives the tensor a new value."""

    name: str  # of the operator that made it; "input", "constant" and "opaque" have none
    op: OpOverload | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    part: int | None  # which result, where the operator has several
    fake: Tensor
    memory: Memory
    step: Step
    position: int  # in `Trace.values`
    users: list[Value] = field(default_factory=list)
    homes: list[tuple[fx.Node, int]] = field(default_factory=list)  # each FX node that holds it, and from which step
    live: bool = False  # whether anything that escapes is computed from it
    escapes: bool = False  # read by the graph's caller, or by something that the trace cannot see into
    replaced: bool = False  # a fused operator now gives it, so its producers are not to be followed
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    bypasses_autograd: bool = False  # written through an alias that autograd does not link to it, such as `.data`
    stands_in: bool = False  # a plain tensor in the decomposition of an operator that was given DTensors
    ignored: tuple[Value, ...] = ()  # arguments that it does not depend on, but whose gradient is zero and not None
    draws: tuple[Value, ...] = ()  # of a dropout: the random numbers for its rows and columns, if it is fused

    def __post_init__(self) -> None:
        self._sizes = tuple(self.fake.shape)
        self._strides = self.fake.stride() if self.fake.layout == torch.strided else (0,) * self.fake.dim()
        self._offset = self.fake.storage_offset() if self.fake.layout == torch.strided else 0
        self.dtype = self.fake.dtype
        data = self.args[1:] if self.name in _SHAPE_READERS else self.args
        self.inputs = list(dict.fromkeys(x for x in pytree.tree_leaves((data, self.kwargs)) if isinstance(x, Value)))
        for source in self.inputs:
            source.users.append(self)

    # Not cached, since a later guard may specialise a symbol.
    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(size_of, self._sizes))

    @property
    def strides(self) -> tuple[Size, ...]:
        return tuple(map(size_of, self._strides))

    @property
    def offset(self) -> Size:
        return size_of(self._offset)

    def has_geometry_of(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided:
            return True
        own, other = (*self._sizes, *self._strides, self._offset), (*tensor.shape, *tensor.stride())
        return [*map(size_of, own)] == [*map(size_of, (*other, tensor.storage_offset()))]

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs) if self.op else {}

    @property
    def is_view(self) -> bool:
        return (
            bool(self.inputs)
            and self.op is not None
            and self.memory is self.inputs[0].memory
            and (self not in self.memory.writes)
        )

    @property
    def replicates_its_input(self) -> bool:
        """As `DTensor.from_local` does by default. A gradient would pass through that by other rules."""
        is_wrapper = self.name == "opaque" and len(self.inputs) == 1 and not self.fake.requires_grad
        return is_wrapper and is_replica_of(self.fake, self.inputs[0].fake)

    @property
    def is_repeatable(self) -> bool:
        """Whether running its operator again would give the same numbers."""
        if self.op is None:
            return self.name == "constant" and bool(self.args)
        return (
            "::" not in self.name and "empty" not in self.name and torch.Tag.nondeterministic_seeded not in self.op.tags
        )

    @property
    def stops_gradients(self) -> bool:
        return self.name == "detach" or not self.grad_enabled

    @property
    def hides_gradients(self) -> bool:
        """Whether its gradient is not its operator's derivative, as under an `autograd.Function` or a hook."""
        unrecorded = not self.grad_enabled and (self.step.grad_enabled or self in self.memory.writes)
        is_special = unrecorded or self._has_gradient_options
        return self.bypasses_autograd or (self.fake.requires_grad and (is_special or has_hooks(self.fake)))

    @property
    def _has_gradient_options(self) -> bool:
        """Arguments of a look-up that change nothing but its gradient."""
        if self.name == "embedding":
            return self.named["scale_grad_by_freq"] or self.named["sparse"]
        return self.name == "gather" and self.named["sparse_grad"]

    def cache_key(self, depth: int = _CACHE_KEY_DEPTH) -> Hashable:
        """Equal for values that are computed alike from the same inputs, as when each layer inverts one mask anew."""
        if not depth or self.op is None or not self.is_repeatable:
            return self
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        arguments = tuple(leaf.cache_key(depth - 1) if isinstance(leaf, Value) else repr(leaf) for leaf in leaves)
        return self.op, self.part, self.dtype, str(structure), arguments

    def cache_key_values(self, depth: int = _CACHE_KEY_DEPTH) -> set[Value]:
        """The computed values that its `cache_key` covers."""
        if not depth or self.op is None:
            return set()
        return {self}.union(*(source.cache_key_values(depth - 1) for source in self.inputs))

    def live_users(self) -> Iterator[Value]:
        return (user for user in self.users if user.live)

    def __repr__(self) -> str:
        return f"{self.name}{self.position}{list(self.shape)}"


@dataclass(frozen=True)
class Window:
    """The part of a tensor that a write went to."""

    cuts: tuple[Value, ...]  # the slices and selections that lead to it, from the whole tensor on


@dataclass(frozen=True)
class Subgraph:
    """The run of a graph that an operator wraps."""

    graph: fx.Graph
    call: Step
    first_argument: int  # the position, among the call's arguments, of the first that the graph takes
    positions: range  # of the values made inside


@dataclass
class Trace:
    values: list[Value]
    steps: dict[fx.Node, Step]
    shape_env: ShapeEnv | None
    # A node that gives each symbol, and which axis of its shape does.
    symbols: dict[fx.Graph, dict[sympy.Symbol, tuple[fx.Node, int | None]]] = field(default_factory=dict)
    attributes: dict[tuple[fx.Graph, Value], str] = field(default_factory=dict)  # the paths of parameters and buffers
    tangents: list[Value] | None = None  # those that the graph unpacks, if only its primal program was traced
    detaches_in_place: bool = False  # which leaves no mark on a tensor that needs no gradient, but drops its tangent
    written_inputs: list[int] = field(default_factory=list)
    # For each input's memory, the steps from eager's first read of it to the last site that reads it instead.
    late_reads: dict[Memory, range] = field(default_factory=dict)
    subgraphs: dict[fx.Graph, Subgraph] = field(default_factory=dict)  # each comes before those that contain it

    @functools.cached_property
    def dataflow(self) -> nx.DiGraph:
        """An edge from each value to each live value that is computed from it."""
        return nx.DiGraph({value: list(value.live_users()) for value in self.values})
