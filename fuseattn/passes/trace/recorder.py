"""Records the ATen operators that run on fake tensors, turning each write in place into a new value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_private import pytree
from ...torch_private.fakes import FakeTensor, set_storage
from ...torch_private.operators import (
    OpOverload,
    TorchDispatchMode,
    is_composite,
    named_arguments,
    op_name,
    out_of_place,
    outside_modes,
    written_arguments,
)
from ...torch_private.tensors import is_subclass, is_unknown_subclass, local_tensor, storage_key
from . import varlen
from .decompositions import DECOMPOSITIONS, VARLEN
from .dropout import DRAW, DROPOUT
from .values import Memory, Size, Step, Value, Window, size_of

aten = torch.ops.aten
_QUERIES = ("prim::", "sym_", "is_contiguous", "is_strides_like", "is_non_overlapping", "is_same_size", "dim", "size",
            "stride", "numel", "storage_offset", "_assert_tensor_metadata")  # fmt: skip
# These point a tensor at other elements, which their out-of-place variants do not.
_REBINDS = ("set_", "shallow_copy_data_", "resize_", "resize_as_")
_DECOMPOSED = (*DECOMPOSITIONS, VARLEN)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.step: Step
        self._memories: dict[int, Memory] = {}
        self._held: dict[int, tuple[Value, int]] = {}  # by a tensor's id: its value, and how many writes it has seen
        self._first: dict[int, Value] = {}  # by a tensor's id: its first value in its present storage
        self._required_grad: set[int] = set()  # the ids of the tensors that required a gradient when last seen
        self._wrappers: dict[int, Tensor] = {}  # by the id of its local tensor, which for a plain one is itself
        self._results: dict[Hashable, Any] = {}  # of `once`

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op_name(op)
        if name.startswith(_QUERIES):
            return op(*args, **kwargs)
        if is_composite(op):  # in inference mode, composite operators arrive undecomposed
            with self:
                return op.decompose(*args, **kwargs)
        if name in ("lift_fresh", "lift_fresh_copy") and id(args[0]) not in self._held:
            return self._constant(op, args[0])
        if name == "_to_copy" and not isinstance(args[0], Tensor):  # vmap casts a number so
            with self:
                return torch.scalar_tensor(args[0], dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        if name == VARLEN and self.step.grad_enabled and not torch.is_grad_enabled():
            with torch.enable_grad():  # its `autograd.Function` turned that off, but has the decomposition's gradients
                return self.__torch_dispatch__(op, types, args, kwargs)
        inputs = pytree.tree_map_only(Tensor, self.current, (args, kwargs))
        result = op(*args, **kwargs)
        if name == "shallow_copy_data_":  # `x.data = y`, which leaves a fake tensor its old storage
            target, source = args
            set_storage(target, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())
        if ("::" in name or torch.Tag.nondeterministic_seeded in op.tags) and name not in (*_DECOMPOSED, DROPOUT):
            self.step.pure = False
        if written := written_arguments(op):
            named = named_arguments(op, args, kwargs)
            self._record_writes(op, inputs, tensors_in([named[argument] for argument in written]))
        elif not tensors_in(result):
            self.mark_escaping(tensors_in((args, kwargs)))
        else:
            for part, tensor in enumerate(result) if isinstance(result, (tuple, list)) else [(None, result)]:
                if isinstance(tensor, Tensor):
                    self.add(name, op, inputs[0], inputs[1], part, tensor)
            if name == DROPOUT:
                self._add_draws(result[0])
            elif name in _DECOMPOSED:
                self._decompose(op, args, kwargs, result)
        return result

    def add(self, name: str, op: OpOverload | None, args: Any, kwargs: Any, part: int | None, tensor: Tensor) -> Value:
        memory = self.memory_of(tensor)
        value = Value(name, op, tuple(args), dict(kwargs), part, tensor, memory, self.step, len(self.values))
        self.values.append(value)
        memory.values.append(value)
        before, _ = self._held.get(id(tensor), (value, 0))
        self._held[id(tensor)] = value, len(memory.writes)
        self._first.setdefault(id(tensor), value)
        if before.memory is not memory:  # as by `set_`: the nodes that held the old contents no longer do
            self._first[id(tensor)] = value
            self._note_change(tensor, before.memory)
            memory.external |= before.memory.external
            value.escapes = memory.external
            memory.has_several_roots = True
        self._wrappers.setdefault(id(local_tensor(tensor)), tensor)
        return value

    def memory_of(self, tensor: Tensor) -> Memory:
        return self._memories.setdefault(storage_key(tensor), Memory())

    def opaque(self, tensor: Tensor, inputs: Iterable[Value], name: str = "opaque") -> Value:
        return self.add(name, None, inputs, {}, None, tensor)

    def overwrite(self, tensor: Tensor, value: Value) -> None:
        """Notes that `value`, which `tensor` now holds, came about by a write to its memory."""
        value.memory.writes.append(value)
        self._held[id(tensor)] = value, len(value.memory.writes)
        self._note_change(tensor, value.memory)

    def _note_change(self, tensor: Tensor, memory: Memory) -> None:
        memory.changes.append(self.step)
        self.step.writes.add(memory)
        if memory.external or is_unknown_subclass(tensor):
            self.step.pure = False

    def mark_escaping(self, tensors: Iterable[Tensor]) -> None:
        self.step.pure = False
        for tensor in tensors:
            self.current(tensor).escapes = True

    @contextlib.contextmanager
    def watching(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Notes the changes to these tensors that reach no dispatch mode, such as `x.data = y` or `swap_tensors`."""
        step, required = self.step, [tensor.requires_grad for tensor in tensors]
        yield
        self.step = step
        for tensor, required_grad in zip(tensors, required, strict=True):
            if id(tensor) not in self._held:
                continue
            held, _ = self._held[id(tensor)]
            if held.memory is not self.memory_of(tensor) or not held.has_geometry_of(tensor):
                self._note_change(tensor, held.memory)
                sources = [held, *self.memory_of(tensor).values]
                self.opaque(tensor, sources).memory.external |= len(sources) == 1
            elif tensor.requires_grad != required_grad and held.memory not in step.writes:
                self._note_change(tensor, held.memory)
                self.opaque(tensor, [self.current(tensor)])

    def current(self, tensor: Tensor) -> Value:
        """What a tensor holds now, after any writes through its aliases."""
        value = self._contents(tensor)
        if tensor.requires_grad:
            self._required_grad.add(id(tensor))
        elif id(tensor) in self._required_grad:  # `detach_` reaches no dispatch mode
            self._required_grad.remove(id(tensor))
            self._note_change(tensor, value.memory)
            return self.add("detach", aten.detach.default, (value,), {}, None, tensor)
        return value

    def _contents(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._held:
            same = self._wrappers.get(id(local_tensor(tensor)))  # no operator links a DTensor to its shard
            aliases = list(self.memory_of(tensor).values) if same is None else [self.current(same)]
            value = self.opaque(tensor, aliases, "opaque" if aliases else "input")
            value.memory.external |= not aliases
            value.memory.has_several_roots |= bool(aliases) and same is None and value.memory.external
            return value
        value, seen = self._held[id(tensor)]
        writes = value.memory.writes[seen:]
        if not writes:
            return value
        written = self._after_writes(tensor, value, writes)
        written.grad_enabled = value.grad_enabled
        written.bypasses_autograd = any(write.fake.requires_grad != tensor.requires_grad for write in writes)
        return written

    def _after_writes(self, tensor: Tensor, value: Value, writes: list[Value]) -> Value:
        if value.memory.has_several_roots:
            return self.add("partial write", None, [value, *writes], {"window": None}, None, tensor)
        if _same_elements(value, writes[-1]):
            return self.add("reshape", aten.reshape.default, (writes[-1], list(tensor.shape)), {}, None, tensor)
        view = self._first[id(tensor)]
        if view.is_view and _geometry(view) == _geometry(value) and view.inputs[0].fake is not tensor:
            base = self.current(view.inputs[0].fake)
            if base.op is not None and _geometry(base) == _geometry(view.inputs[0]):
                return self.add(view.name, view.op, (base, *view.args[1:]), view.kwargs, view.part, tensor)
        window = self._window(value, writes[0]) if len(writes) == 1 else None
        return self.add("partial write", None, [value, *writes], {"window": window}, None, tensor)

    def _window(self, whole: Value, part: Value) -> Window | None:
        cuts: list[Value] = []
        while part.fake is not whole.fake:
            view = self._first[id(part.fake)]
            if not view.is_view or view.name not in ("slice", "select", "alias") or _geometry(view) != _geometry(part):
                return None
            cuts.insert(0, view)
            part = view.inputs[0]
        return Window(tuple(cuts)) if _geometry(part) == _geometry(whole) else None

    def _constant(self, op: OpOverload, data: Tensor) -> Tensor:
        result = op(data)
        real = getattr(data, "constant", None) if isinstance(data, FakeTensor) else data
        with outside_modes():
            numbers = [real.item()] if real is not None and real.numel() == 1 and not real.is_meta else []
        self.add("constant", None, numbers, {}, None, result)
        return result

    def _record_writes(self, op: OpOverload, inputs: Any, written: list[Tensor]) -> None:
        name, functional = op_name(op), out_of_place(op) if len(written) == 1 else None
        for tensor in written:
            if functional is not None and torch.Tag.nondeterministic_seeded not in op.tags and name not in _REBINDS:
                value = self.add(op_name(functional), functional, inputs[0], inputs[1], None, tensor)
            else:
                value = self.opaque(tensor, pytree.tree_leaves(inputs), name)
            if torch.Tag.inplace_view in op.tags or name in _REBINDS:
                self._note_change(tensor, value.memory)
            else:
                self.overwrite(tensor, value)

    def _add_draws(self, dropped: Tensor) -> None:
        shapes = (*dropped.shape[:-1], 1), (*dropped.shape[-1:],)
        tables = (torch.empty(shape, dtype=torch.int32, device=dropped.device) for shape in shapes)
        self.current(dropped).draws = tuple(self.opaque(table, [], DRAW) for table in tables)

    def _decompose(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        name, start = op_name(op), len(self.values)
        wrapped = [tensor for tensor in tensors_in((args, kwargs)) if is_subclass(tensor)]
        if any(map(is_unknown_subclass, wrapped)):
            return
        if wrapped and "scaled_dot_product" in name:  # DTensor would refuse to decompose it, or communicate
            args, kwargs = pytree.tree_map_only(Tensor, self._stand_in, (args, kwargs))
        elif wrapped and name != "baddbmm":
            return
        named = named_arguments(op, args, kwargs)
        with self:
            decomposed = varlen.decomposed(self.once, named) if name == VARLEN else DECOMPOSITIONS[name](named)
        for value in self.values[start:]:
            value.stands_in = bool(wrapped) and _is_stand_in(value)
        for tensor, same in zip(result if isinstance(result, tuple) else (result,), decomposed or (), strict=False):
            if tensor is not None and same is not None:
                value = self.equate(tensor, same)
                value.ignored = (self.current(named["self"]),) if named.get("beta") == 0 else ()

    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, traced only for the first of the layers that share these arguments."""
        leaves = (self.current(x) if isinstance(x, Tensor) else size_of(x) for x in pytree.tree_leaves(args))
        if (key := (function, self.step.node.graph, *leaves)) not in self._results:
            self._results[key] = function(*args)
        return self._results[key]

    def equate(self, result: Tensor, decomposed: Tensor) -> Value:
        """From now on, an operator's result holds that of its decomposition."""
        return self.add("clone", aten.clone.default, (self.current(decomposed),), {}, None, result)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not is_subclass(tensor):
            return tensor
        plain = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        plain = plain.requires_grad_(tensor.requires_grad)
        self.add("alias", aten.alias.default, (self.current(tensor),), {}, None, plain)
        return plain


def _is_stand_in(value: Value) -> bool:
    is_plain = not is_subclass(value.fake)
    return is_plain and any(source.stands_in or is_subclass(source.fake) for source in value.inputs)


def _geometry(value: Value) -> tuple[object, ...]:
    return value.shape, value.strides, value.offset


def _same_elements(left: Value, right: Value) -> bool:
    """Whether two views of one storage list the same elements in the same order."""
    return _span(left) is not None and _span(left) == _span(right) and left.dtype == right.dtype


def _span(value: Value) -> tuple[Size, Size] | None:
    """The offset and length of a contiguous value."""
    count: Size = 1
    for size, stride in zip(reversed(value.shape), reversed(value.strides), strict=True):
        if size != 1 and stride != count:
            return None
        count *= size
    return value.offset, count
