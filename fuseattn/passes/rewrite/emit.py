"""Adds nodes to the FX graph that give values of the trace, at one point of the program."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from ...torch_private import pytree
from ...torch_private.sizes import emit_size, guard_scalar
from ...torch_private.tensors import is_subclass
from ..index.maps import Variable
from ..index.strided import View
from ..trace import subgraphs
from ..trace.dropout import DRAW, DRAW_LIMIT
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes, product
from ..trace.values import Size, Step, Subgraph, Trace, Value, size_of

aten = torch.ops.aten
_INHERITED = ("stack_trace", "nn_module_stack", "custom")  # the last holds a region's annotations, such as its budget
Groups = Sequence[Sequence[Variable]]


class Emitter:
    """Inserts after the step `end`. Nothing reads the new nodes yet, so `undo` can remove them."""

    def __init__(
        self,
        trace: Trace,
        sizes: Sizes,
        end: Step,
        stale: Collection[Value],
        moved: Mapping[fx.Node, fx.Node],
        trains: bool,
    ) -> None:
        """`stale` values must be recomputed. `moved` maps each node that an earlier site replaced to its successor."""
        self.graph, self.end, self.trains = end.node.graph, end, trains
        self._trace, self._sizes, self._stale, self._moved = trace, sizes, stale, moved
        self._last = end.node
        self.known: dict[Value, fx.Node] = {}
        self._emitted_sizes: dict[Size, Any] = {}
        self.added: list[fx.Node] = []
        self.replayed: list[Value] = []
        self._undo: subgraphs.Undo = []
        self._subgraph = trace.subgraphs.get(self.graph)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_after(self._last):
            self._last = self.graph.call_function(target, args, kwargs)
        return self._adopt(self._last)

    def _adopt(self, node: fx.Node) -> fx.Node:
        node.meta.update({key: copy.copy(self.end.node.meta[key]) for key in _INHERITED if key in self.end.node.meta})
        self.added.append(node)
        self._undo.append(lambda: self.graph.erase_node(node))
        return node

    def undo(self) -> None:
        for revert in reversed(self._undo):
            revert()

    def _before(self, step: Step) -> Emitter:
        """An emitter for another graph, whose nodes count as this one's."""
        end = replace(step, node=step.node.prev, number=step.number - 1)
        other = Emitter(self._trace, self._sizes, end, (), self._moved, self.trains)
        other.added, other.replayed, other._undo = self.added, self.replayed, self._undo
        return other

    @functools.cached_property
    def _caller(self) -> Emitter:
        assert self._subgraph is not None
        if self.trains and not self._subgraph.call.grad_enabled:
            raise Refusal("its subgraph is called with gradients off", "turn them on outside it")
        return self._before(self._subgraph.call)

    def _is_from_outside(self, value: Value) -> bool:
        return self._subgraph is not None and value.position not in self._subgraph.positions

    def _callee_of(self, value: Value) -> Subgraph | None:
        """The subgraph that this graph calls and within which the value was made."""
        called = (one for one in self._trace.subgraphs.values() if one.call.node.graph is self.graph)
        return next((one for one in called if value.position in one.positions), None)

    def _at_end_of(self, callee: Subgraph) -> Emitter:
        return self._before(self._trace.steps[callee.graph.output_node()])

    def outermost(self, values: Collection[Value]) -> Emitter:
        """The emitter for the outermost graph that has all these values when it calls this one."""
        hoists = self._subgraph is not None and all(map(self._is_from_outside, values))
        return self._caller.outermost(values) if hoists else self

    def beside(self, value: Value) -> Emitter:
        """The emitter for the graph that made the value."""
        if self._is_from_outside(value):
            return self._caller.beside(value)
        callee = self._callee_of(value)
        return self._at_end_of(callee).beside(value) if callee else self

    def passed_in(self, node: fx.Node) -> fx.Node:
        """A node of this graph, or of one around it."""
        if node.graph is self.graph:
            return node
        assert self._subgraph is not None
        return subgraphs.pass_in(self._subgraph, self._caller.passed_in(node), self._undo)

    def _from_another_graph(self, value: Value) -> fx.Node | None:
        if self._is_from_outside(value):
            return self.passed_in(self._caller._lasting(value))
        if callee := self._callee_of(value):
            node = self._at_end_of(callee)._lasting(value)
            return self.item(callee.call.node, subgraphs.pass_out(callee, node, self._undo))
        return None

    def _lasting(self, value: Value) -> fx.Node:
        """A copy if it is written to later, since a checkpoint reads its arguments again in the backward pass."""
        if not any(step.number > self.end.number for step in value.memory.changes):
            return self.value(value)
        if value.fake.requires_grad and self.trains and not self.end.grad_enabled:
            raise Refusal(
                "a tensor that needs its gradient is written to outside its subgraph", "use a new tensor", value
            )
        return self.call(self._copier(value, lasting=True), self.value(value))

    def size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._emitted_sizes:
            symbols = {symbol: self._symbol(symbol) for symbol in sorted(size.free_symbols, key=str)}
            following = self._last.next
            with self.graph.inserting_before(following):
                self._emitted_sizes[size] = emit_size(self.graph, size, symbols)
            while self._last.next is not following:
                self._last = self._adopt(self._last.next)
        return self._emitted_sizes[size]

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        known = self._trace.symbols[self.graph]
        # torch may have renamed an input's symbol since the trace met it.
        for name in [symbol] if symbol in known else (x for x in known if self._sizes.equal(x, symbol)):
            node, axis = known[name]
            return node if axis is None else self.call(aten.sym_size.int, node, axis)
        if self._subgraph is None:
            raise Refusal("a symbolic size cannot be derived from the graph's inputs", "mark that size static")
        return self.passed_in(self._caller._symbol(symbol))

    def shape(self, sizes: Sequence[Size]) -> list[Any]:
        return [self.size(size) for size in sizes]

    def value(self, value: Value) -> fx.Node:
        """A node that holds the value at this point: one that exists, or a copy of it, or else a recomputation."""
        if value not in self.known:
            node = None if value in self._stale else self._existing(value) or self._from_another_graph(value)
            if node is not None and value.fake.requires_grad and self.end.grad_enabled and not self.trains:
                node = self.call(aten.detach.default, node)  # the site read it through a detach, or under no_grad
            self.known[value] = node or self._replayed(value)
        return self.known[value]

    def saved(self, value: Value, unwrap: Callable[..., Any] | None = None) -> fx.Node:
        """An argument of the operator. In training it is copied if it would change before the backward pass."""
        overwritten = self.trains and any(step.number > self.end.number for step in value.memory.changes)
        node = self.call(self._copier(value), self.value(value)) if overwritten else self.value(value)
        return self.call(unwrap, node) if unwrap else node

    def on_device(self, node: fx.Node, value: Value, device: torch.device) -> fx.Node:
        return node if value.fake.device == device else self.call(aten._to_copy.default, node, device=device)

    def _copier(self, value: Value, lasting: bool = False) -> Any:
        if not lasting and not (self.trains and value.memory.external):
            return aten.clone.default
        if is_subclass(value.fake):
            raise Refusal("a DTensor that it reads is written to later", "use a new tensor", value)
        return torch.ops.fuseattn.copy.default

    def _existing(self, value: Value) -> fx.Node | None:
        homes = [(node, since) for node, since in value.homes if node.graph is self.graph and since <= self.end.number]
        if not homes:
            return self._attribute(value) or self._before_reshape(value)
        node, since = homes[0]
        while node in self._moved:
            node = self._moved[node]
        writers = [step for step in value.memory.changes if since < step.number <= self.end.number]
        if not writers:
            return node
        writer = writers[0].node
        while writer.graph is not self.graph:
            writer = self._trace.subgraphs[writer.graph].call.node
        with self.graph.inserting_before(writer):  # the site read it before this write
            return self._adopt(self.graph.call_function(self._copier(value), (node,)))

    def _attribute(self, value: Value) -> fx.Node | None:
        path = self._trace.attributes.get((self.graph, value))
        if path is None or value.memory.changes:
            return None
        return self.attribute(path)

    def attribute(self, path: str) -> fx.Node:
        with self.graph.inserting_after(self._last):
            self._last = self.graph.get_attr(path)
        return self._adopt(self._last)

    def _before_reshape(self, value: Value) -> fx.Node | None:
        """The node of a `linear` or `matmul` holds only a view of its product, which must not be computed twice.

        Nor must a write such as `pool.view(-1, size)[slots] = new`, which out of place would copy the whole pool.
        The node of a factory such as `randn` holds only a detached alias of its result.
        """
        for user in value.users:
            is_alias = user.name == "detach" and user.step is value.step and not value.inputs
            is_view = user.name in ("view", "_unsafe_view", "reshape") and user.dtype == value.dtype
            named = (is_view or (is_alias and not user.fake.requires_grad)) and user.homes
            if named and user not in self._stale and (node := self._existing(user)):
                return self.call(aten.reshape.default, node, self.shape(value.shape))
        return None

    def _replayed(self, value: Value) -> fx.Node:
        """Recomputes a value that no FX node holds, such as a projection inside `nn.MultiheadAttention`."""
        if value.name == "constant" and value.args:
            return self.call(
                aten.full.default, list(value.shape), value.args[0], dtype=value.dtype, device=value.fake.device
            )
        if value.name == DRAW:
            return self._drawn(value)
        if value.op is None or (torch.Tag.nondeterministic_seeded in value.op.tags):
            reason = f"it needs a result of {value.name} that no node of the graph holds"
            raise Refusal(reason, "compute that tensor in a statement of its own", value)
        if not value.is_view and value.name not in ("clone", "_to_copy") and self._autocast_changes_since(value.step):
            raise Refusal("autocast is switched on or off within it", "put the whole attention on one side", value)
        self.replayed.append(value)
        args, kwargs = pytree.tree_map(self._argument, (value.args, value.kwargs))
        # Strides may have changed on the way here.
        op = aten.reshape.default if value.op in (aten.view.default, aten._unsafe_view.default) else value.op
        node = self.call(op, *args, **kwargs)
        if value.part is not None:
            node = self.item(node, value.part)
        if self.trains and not value.grad_enabled:
            node = self.call(aten.detach.default, node)
        if value in value.memory.writes:
            node = self.call(aten.to.dtype, node, value.dtype)
        return self.with_strides_of(node, value) if value.name == "clone" else node

    def _drawn(self, table: Value) -> fx.Node:
        """Odd random numbers for a dropout's rows or columns."""
        shape, device = self.shape(table.shape), table.fake.device
        drawn = self.call(aten.randint.low, -DRAW_LIMIT, DRAW_LIMIT, shape, dtype=torch.int64, device=device)
        return self.call(aten.to.dtype, self.call(aten.bitwise_or.Scalar, drawn, 1), torch.int32)

    def item(self, node: fx.Node, part: int) -> fx.Node:
        return self.call(operator.getitem, node, part)

    def _autocast_changes_since(self, start: Step) -> bool:
        return any(start.number < step.number <= self.end.number for step in self._autocast_switches)

    @functools.cached_property
    def _autocast_switches(self) -> list[Step]:
        names = ("_enter_autocast", "_exit_autocast")
        return [step for node, step in self._trace.steps.items() if getattr(node.target, "__name__", None) in names]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.value(argument)
        if isinstance(argument, torch.SymInt):
            return self.size(size_of(argument))
        return guard_scalar(argument) if isinstance(argument, (torch.SymFloat, torch.SymBool)) else argument

    def arranged(
        self, node: fx.Node, view: View, groups: Groups, dtype: torch.dtype, expand: Collection[int]
    ) -> fx.Node:
        """The view with one axis for each group. An axis that it ignores has size one, unless it is in `expand`."""
        for dim, (axis, size) in enumerate(zip(view.axes, view.value.shape, strict=True)):
            count = product(variable.size for variable in axis.variables)
            if not self._sizes.equal(count, size):
                stop = axis.start + axis.step * (count - 1) + 1
                node = self.call(aten.slice.Tensor, node, dim, *self.shape([axis.start, stop, axis.step]))
        if view.value.dtype != dtype:
            node = self.call(aten.to.dtype, node, dtype)
        return self.regrouped(node, view, groups, expand)

    def regrouped(self, node: fx.Node, view: View, groups: Groups, expand: Collection[int] = ()) -> fx.Node:
        """The same for a tensor that holds only the view's elements."""
        own = view.variables
        groups = [group if n in expand or any(v in own for v in group) else [] for n, group in enumerate(groups)]
        wanted = [variable for group in groups for variable in group]
        node = self._reordered(node, own, [variable for variable in wanted if variable in own])
        if len(wanted) > len(own):
            node = self.call(aten.reshape.default, node, self.shape([v.size if v in own else 1 for v in wanted]))
            node = self.call(aten.expand.default, node, self.shape([v.size for v in wanted]))
        return self.call(aten.reshape.default, node, self.shape([product(v.size for v in group) for group in groups]))

    def shaped_like(self, node: fx.Node, groups: Groups, view: View) -> fx.Node:
        """The inverse of `arranged`, for a view that covers its value."""
        given = [variable for group in groups for variable in group]
        if unread := [n for n, variable in enumerate(given) if variable not in view.variables]:
            node = self.call(aten.reshape.default, node, self.shape([variable.size for variable in given]))
            for axis in reversed(unread):
                node = self.call(aten.select.int, node, axis, 0)
        node = self._reordered(node, [variable for variable in given if variable in view.variables], view.variables)
        shape = [product(variable.size for variable in axis.variables) for axis in view.axes]
        return self.call(aten.reshape.default, node, self.shape(shape))

    def _reordered(self, node: fx.Node, given: Sequence[Variable], wanted: Sequence[Variable]) -> fx.Node:
        if list(given) == list(wanted):
            return node
        node = self.call(aten.reshape.default, node, self.shape([variable.size for variable in given]))
        return self.call(aten.permute.default, node, [given.index(variable) for variable in wanted])

    def with_strides_of(self, node: fx.Node, value: Value) -> fx.Node:
        """Copies only if the strides are not already those of the value, which is dense."""
        strides = [self._sizes.example(stride) for stride in value.strides]
        real = [axis for axis, size in enumerate(value.shape) if size != 1]
        by_stride = iter(sorted(real, key=lambda axis: -strides[axis]))
        order = [next(by_stride) if axis in real else axis for axis in range(len(strides))]
        is_dynamic = not all(isinstance(size, int) for size in value.shape)
        if order == sorted(order) and is_dynamic and node.target is aten.reshape.default:
            # torch 2.11 gives merged axes a stride like Min(16*L, 48*L), whose guards refuse a named `export.Dim`.
            flat = self.call(aten.reshape.default, self.call(aten.contiguous.default, node.args[0]), [-1])
            return self.call(aten.reshape.default, flat, node.args[1])
        if order == sorted(order):
            return self.call(aten.contiguous.default, node)
        node = self.call(aten.contiguous.default, self.call(aten.permute.default, node, order))
        return self.call(aten.permute.default, node, [order.index(axis) for axis in range(len(order))])
