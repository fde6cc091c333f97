"""Makes a copy from `fuse` check what Dynamo would guard: that each call is like the example."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ... import call_checks
from ..match.result import Match
from ..trace import locate
from ..trace.dropout import DRAW
from ..trace.values import Source, Value
from .aliasing import Hazards
from .emit import Emitter

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


def guard_inputs(module: fx.GraphModule, inputs: Sequence[Any], devices: set[torch.device], hazards: Hazards) -> None:
    """`devices` are those of the fused sites."""
    graph = module.graph
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    with graph.inserting_before(placeholders[-1].next if placeholders else next(iter(graph.nodes))):
        _guard_each(graph, placeholders, inputs, devices)
        if hazards.pairs:
            tensors = [placeholders[x] if isinstance(x, int) else graph.get_attr(x) for x in hazards.sources]
            names = [_name_of(source, placeholders) for source in hazards.sources]
            _call(graph, call_checks.check_apart, tensors, names, hazards.pairs)
    module.recompile()


def _call(graph: fx.Graph, check: Callable[..., None], *args: Any) -> None:
    _wrap(graph.call_function(check, args))


def _wrap(node: fx.Node) -> None:
    node.meta["is_wrapped"] = True  # or loading a pickle would trace into the function


def _static(shape: Iterable[object]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _name_of(source: Source, placeholders: Sequence[fx.Node]) -> str:
    return f"the input {placeholders[source].target!r}" if isinstance(source, int) else f"the attribute {source!r}"


def _guard_each(
    graph: fx.Graph, placeholders: Sequence[fx.Node], inputs: Sequence[Any], devices: set[torch.device]
) -> None:
    unchecked = {device.type for device in devices}
    for n, (node, example) in enumerate(zip(placeholders, inputs, strict=True)):
        if isinstance(example, Tensor) and not example.is_nested:
            name = _name_of(n, placeholders)
            _call(graph, call_checks.check_tensor, node, name, example.dtype, _static(example.shape))
            if example.device.type in unchecked:
                unchecked.remove(example.device.type)
                _call(graph, call_checks.check_autocast, node, call_checks.autocast_dtype(example.device))
        elif isinstance(example, _CONSTANTS):
            _call(graph, call_checks.check_constant, node, _name_of(n, placeholders), example)


def guard_site(emit: Emitter, match: Match) -> None:
    """Checks what the site reads, which costs less than checking every parameter that leads there."""
    nodes = emit.added
    pins_device = any(isinstance(x, torch.device) for node in nodes for x in (*node.args, *node.kwargs.values()))
    where = locate.module_path(emit.end.node)
    name = f"a tensor that the attention {f'in {where} ' * bool(where)}reads"
    inputs = [x for attention in match.attentions for x in attention.inputs if x in emit.known and x.name != DRAW]
    for value in dict.fromkeys(inputs):
        device = value.fake.device if pins_device else None
        # The site gives no gradient to an input that needed none in the example.
        constant = match.trains and value.dtype.is_floating_point and not value.fake.requires_grad
        arguments = name, value.dtype, _static(value.shape), device, constant and _has_true_requires_grad(value)
        _wrap(emit.call(call_checks.check_tensor, emit.known[value], *arguments))
    for node in _passed_over(emit, match):
        if node.op == "call_module" and node.graph.owning_module is not None:
            path = str(node.target)
            for inner, module in node.graph.owning_module.get_submodule(path).named_modules(prefix=path):
                if _drops_out(module):
                    result = emit.known[match.result.value]
                    _wrap(emit.call(call_checks.check_mode, result, emit.attribute(inner), inner, module.training))


def _passed_over(emit: Emitter, match: Match) -> Iterable[fx.Node]:
    """The nodes that the site may stand in for. One that returns its input, as dropout may, is only a later home."""
    computed = {*match.region, *match.bypassed, *emit.replayed}
    nodes = []
    for value in sorted({*computed, *emit.known}, key=lambda value: value.position):
        nodes += [value.step.node] * (value in computed) + [node for node, _ in value.homes[1:]]
    return dict.fromkeys(nodes)


def _has_true_requires_grad(value: Value) -> bool:
    """A value that no FX node holds was recorded below autograd, where `requires_grad` is always false."""
    return bool(value.homes)


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return module.dropout > 0
    return type(module).__module__ == nn.Dropout.__module__ and bool(module.p)
