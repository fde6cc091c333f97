"""Runs an FX graph on fake tensors, to learn what each node does in terms of ATen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...torch_private import pytree
from ...torch_private.autograd import DualLevel, is_under_transform
from ...torch_private.dynamo import is_compiler_signal
from ...torch_private.fakes import example_of, fake_twin, fakify, faking, set_storage, stands_for_number
from ...torch_private.operators import HigherOrderOperator, assert_metadata
from ...torch_private.tensors import is_subclass
from . import dropout, flex, locate, subgraphs
from .decompositions import FLEX
from .duals import Primals, is_first_order
from .recorder import Recorder, tensors_in
from .values import BOUNDARY, Step, Subgraph, Trace, Value, size_of

_DESCRIPTIONS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, torch.dtype, torch.device)


def probe(module: fx.GraphModule, inputs: Sequence[Any]) -> Trace:
    mode, fakes = fakify(inputs)
    recorder = Recorder()
    trace = Trace(recorder.values, {}, mode.shape_env)
    with faking(mode), _keeping_inputs(tensors_in(fakes)), DualLevel() as duals, recorder:
        for n, fake in enumerate(fakes):
            if isinstance(fake, Tensor):
                recorder.memory_of(fake).sources.append(n)
        results = _Probe(module, recorder, trace, duals).run(*fakes, enable_io_processing=False)
        recorder.mark_escaping(tensors_in(results))
        for n, fake in enumerate(fakes):
            if isinstance(fake, Tensor) and recorder.current(fake).memory.writes:
                trace.written_inputs.append(n)
    for memory in {value.memory for value in trace.values if value.memory.external}:
        for write in memory.writes:
            write.escapes = True
    for value in reversed(trace.values):
        value.live = value.escapes or any(user.live for user in value.users)
    return trace


def written_inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> list[int]:
    """The positions of the inputs that the graph may write to."""
    try:
        return probe(module, inputs).written_inputs
    except Exception:
        return [n for n, value in enumerate(inputs) if isinstance(value, Tensor)]


@contextlib.contextmanager
def _keeping_inputs(tensors: list[Tensor]) -> Iterator[None]:
    """A graph may change an input's shape or storage in place, and Inductor will trace the same fakes next."""

    def geometry(tensor: Tensor) -> tuple[Any, ...]:
        return list(tensor.shape), list(tensor.stride()), tensor.storage_offset()

    saved = [(tensor, geometry(tensor)) for tensor in tensors if tensor.layout == torch.strided]
    stored = [(tensor, tensor.untyped_storage()) for tensor, _ in saved if not is_subclass(tensor)]
    storages = [(tensor, storage, storage.nbytes(), geometry(tensor)) for tensor, storage in stored]
    try:
        yield
    finally:
        for tensor, storage, nbytes, (shape, strides, offset) in storages:
            if size_of(storage.nbytes()) != size_of(nbytes):
                storage.resize_(nbytes)
            if tensor.untyped_storage() is not storage:
                set_storage(tensor, storage, offset, shape, strides)
        for tensor, before in saved:
            if pytree.tree_map(size_of, before) != pytree.tree_map(size_of, geometry(tensor)):
                with torch.no_grad():
                    tensor.as_strided_(*before)


def _only_computes(step: Step, result: Any) -> bool:
    """Whether a call has no effect but its result and its writes, unlike a switch of mode or an assertion."""
    if step.transformed:
        return False
    describes = isinstance(result, _DESCRIPTIONS) and bool(step.node.all_input_nodes)
    return bool(tensors_in(result) or step.writes) or describes or step.node.target is assert_metadata


class _Probe(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: Recorder, trace: Trace, duals: DualLevel) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._recorder, self._trace, self._duals = recorder, trace, duals
        is_root = not trace.symbols
        self._primals = Primals(recorder) if is_root and is_first_order(module.graph) and not duals.is_open else None
        if self._primals:
            trace.tangents = self._primals.tangents
        self._symbols = trace.symbols.setdefault(module.graph, {})

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        return self._fake_state(target, found) if isinstance(found, Tensor) else found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(dropout.out_of_place if target is F.dropout else target, args, kwargs)
        if target is torch.tensor and result.is_meta:  # made there, a mask's fill value would be unknown
            return target(*args, **kwargs | {"device": "cpu"}).to("meta")
        return result

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        state = (*module.named_parameters(), *module.named_buffers())
        fakes = {name: self._fake_state(f"{target}.{name}", tensor) for name, tensor in state}
        with self._recorder.watching(list(fakes.values())):
            return torch.func.functional_call(module, fakes, tuple(args), dict(kwargs))

    def _fake_state(self, path: str, tensor: Tensor) -> Tensor:
        """An operator that is given only real tensors would really run, and might write to them."""
        fake = fake_twin(tensor)
        if not (value := self._recorder.current(fake)).memory.changes:
            self._trace.attributes[self.graph, value] = path
        is_root = next(iter(self._trace.symbols)) is self.graph
        if is_root and path not in value.memory.sources:
            value.memory.sources.append(path)
        return fake

    def run_node(self, node: fx.Node) -> Any:
        recorder = self._recorder
        step = Step(node, len(self._trace.steps), torch.is_grad_enabled(), pure=node.op.startswith("call"))
        step.transformed = is_under_transform()
        step.has_tangents = self._duals.is_open
        recorder.step = self._trace.steps[node] = step
        self._trace.detaches_in_place |= node.op.startswith("call") and "detach_" in str(node.target)
        for source in node.all_input_nodes:
            self._note_home(source, self.env[source], step.number - 1)
        with recorder.watching(tensors_in([self.env[source] for source in node.all_input_nodes])):
            result = self._result_of(node)
        self._duals.note(node.target)
        step.needs_grad = any(tensor.requires_grad for tensor in tensors_in(result))
        step.pure &= _only_computes(step, result)
        step.holds = {recorder.memory_of(tensor) for tensor in tensors_in(result)}
        self._note_home(node, result, step.number)
        if node.op == "placeholder" or locate.touches_nested(node):  # no input shows how many values one holds
            self._note_symbols(node, result)
        return result

    def _note_home(self, node: fx.Node, result: Any, since: int) -> None:
        if isinstance(result, Tensor):
            value = self._recorder.current(result)
            if all(home is not node for home, _ in value.homes):
                value.homes.append((node, since))

    def _note_symbols(self, node: fx.Node, result: Any) -> None:
        sizes = enumerate(result.shape) if isinstance(result, Tensor) else [(None, result)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and isinstance(symbol := size_of(size), sympy.Symbol):
                self._symbols.setdefault(symbol, (node, axis))

    def _result_of(self, node: fx.Node) -> Any:
        if (at := subgraphs.position_of_subgraph(node)) is not None:
            return self._descend(node, at)
        if self._primals and self._primals.stands_in_for(node):
            return self._primals.result_of(node, self.fetch_args_kwargs_from_env(node)[0])
        higher_order = isinstance(node.target, HigherOrderOperator)
        example = example_of(node)
        if higher_order and locate.target_name(node) == FLEX and (results := self._flex_attention(node, example)):
            return results
        if (
            higher_order
            or locate.touches_nested(node)
            or (node.meta.get("unbacked_bindings") and node.op != "placeholder")
        ):
            return self._skip(node, example, may_write=higher_order)
        return super().run_node(node)

    def _flex_attention(self, node: fx.Node, examples: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        recorder, tensors = self._recorder, tensors_in(args)
        if any(is_subclass(tensor) or tensor.is_nested for tensor in tensors) or recorder.step.transformed:
            return None
        results = self._unknown_results(node, examples, [*map(recorder.current, tensors)])
        try:
            decomposed = flex.decomposed(recorder.once, *args, **kwargs)
        except Exception as error:
            if is_compiler_signal(error):
                raise
            recorder.step.obstacle = error
            return None
        for result, same in zip(results, decomposed, strict=False):
            recorder.equate(result, same)
        return results

    def _descend(self, node: fx.Node, at: int) -> Any:
        """Traces a subgraph, marking what crosses its boundary: a site lies in one graph, but its mask need not."""
        args = self.fetch_args_kwargs_from_env(node)[0]
        step, graph, values = self._recorder.step, args[at].graph, self._recorder.values

        def body(*inputs: Any) -> Any:
            start = len(values)
            inputs = pytree.tree_map_only(Tensor, self._across_boundary, inputs)
            results = _Probe(args[at], self._recorder, self._trace, self._duals).run(*inputs)
            self._recorder.step = step
            self._trace.subgraphs[graph] = Subgraph(graph, step, at + 1, range(start, len(values)))
            return pytree.tree_map_only(Tensor, self._across_boundary, results)

        step.pure = False
        return node.target(*args[:at], body, *args[at + 1 :]) if at else body(*args[1:])  # type: ignore[operator]

    def _across_boundary(self, tensor: Tensor) -> Tensor:
        if stands_for_number(tensor) or tensor.is_nested:
            return tensor
        inner: Value = self._recorder.current(tensor)
        alias = torch.ops.aten.alias.default(tensor)
        self._recorder.opaque(alias, [inner], BOUNDARY)
        return alias

    def _skip(self, node: fx.Node, example: Any, may_write: bool) -> Any:
        """For a node that cannot be run: opaque tensors shaped as the results that Dynamo or export recorded."""
        tensors = tensors_in(self.fetch_args_kwargs_from_env(node))
        inputs = [self._recorder.current(tensor) for tensor in tensors]
        self._recorder.mark_escaping(tensors)
        if may_write:
            for tensor in tensors:
                self._recorder.overwrite(tensor, self._recorder.opaque(tensor, inputs))
        return self._unknown_results(node, example, inputs)

    def _unknown_results(self, node: fx.Node, example: Any, inputs: Sequence[Value]) -> Any:
        def empty_like(seen: Tensor) -> Tensor:
            if seen.is_nested:  # every node that reads it is skipped too
                seen = torch.empty(0, dtype=seen.dtype, device=seen.device)
            tensor = torch.empty_strided(seen.shape, seen.stride(), dtype=seen.dtype, device=seen.device)
            tensor = tensor.requires_grad_().clone() if seen.requires_grad else tensor
            self._recorder.opaque(tensor, inputs, str(getattr(node.target, "__name__", node.target)))
            return tensor

        return pytree.tree_map_only(Tensor, empty_like, example)
