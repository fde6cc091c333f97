"""A fused site's subgraph before and after, and its generated Triton or Pallas."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from ..ir.dtypes import FROM_TORCH
from ..kernels.codegen.contract import ForwardFacts, Source
from ..kernels.pallas.plan import Program
from ..passes.findings import Fusion
from ..passes.trace.values import Value
from .formulas import formula
from .planned import planned
from .words import WIDTH

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


class Operation(NamedTuple):
    call: str
    result: str
    hbm_bytes: int


def type_text(value: Value) -> str:
    dtype = FROM_TORCH[value.dtype].value if value.dtype in FROM_TORCH else str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)}"


class Subgraphs:
    """Both listings call an input by the same name."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        attention = fusion.attention
        self._operators = fusion.traffic.operators(fusion.match.region | fusion.match.bypassed)
        self._names: dict[Value | fx.Node, str] = {}
        for name, operand in zip("qkv", attention.operands, strict=True):
            self._give(operand.view.value, name)
        for slot, value in enumerate(attention.slots.tensors):
            self._give(value, f"tensor{slot}")
        self._inputs = list(dict.fromkeys(x for op in self._operators for x in op.inputs if x not in self._operators))
        for n, value in enumerate(value for value in self._inputs if value not in self._names):
            self._give(value, f"in{n}")
        for n, value in enumerate(self._operators):
            self._names.setdefault(value, f"t{n}")

    def _give(self, value: Value, name: str) -> None:
        self._names.setdefault(value, name)
        for node, _ in value.homes:
            self._names.setdefault(node, name)

    def before(self) -> list[Operation]:
        """The ATen operators that eager runs."""
        inputs = [Operation(f"{self._names[value]} = input", type_text(value), 0) for value in self._inputs]
        return inputs + [
            Operation(
                self._call(value, value.name, value.args, value.kwargs),
                type_text(value),
                self._fusion.traffic.eager_bytes([value]),
            )
            for value in self._operators
        ]

    def after(self) -> list[str]:
        """The lines of the nodes that took their place, with one for each statement of a spec."""
        present = set(self._fusion.match.result.value.step.node.graph.nodes)
        nodes = [node for node in self._fusion.emitted if node in present]
        self._names |= {node: f"t{n}" for n, node in enumerate(nodes)}
        calls = (self._call(node, _target_name(node), node.args, node.kwargs) for node in nodes)
        return [line for call in calls for line in re.sub(r"(;|,(?= ')) ", "\\1\n    ", call).splitlines()]

    def _call(self, result: Value | fx.Node, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        keywords = [f"{key}={self._argument(value)}" for key, value in kwargs.items() if key not in _PLACEMENT]
        return f"{self._names[result]} = {name}({', '.join([*map(self._argument, args), *keywords])})"

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, (Value, fx.Node)):
            return self._names.get(argument, argument.name)
        if isinstance(argument, (list, tuple)):
            return f"[{', '.join(map(self._argument, argument))}]"
        if isinstance(argument, str):
            return repr(argument)
        return f"{argument:.4g}" if isinstance(argument, float) else str(argument).removeprefix("torch.")


def _target_name(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", node.op).split(".")[0]
    return f"fuseattn::{name}" if getattr(node.target, "namespace", None) == "fuseattn" else name


def kernel_source(fusion: Fusion) -> str:
    """The functions that specialise the kernel to the site, with long lines continued."""
    runs = planned(fusion)
    heading = f"# Generated for the {runs.plan.family.name} kernel{' of the forward pass' * fusion.attention.trains}."
    if program := runs.tpu_program:
        return "\n".join([heading, *_pallas_lines(program)])
    source = next(source for source in runs.launch_plan.bindings(Source) if isinstance(source.facts, ForwardFacts))
    scales = {"masked": source.facts.masked_scale, "unmasked": source.facts.unmasked_scale}
    notes = [f"# It multiplies {name}() by {scale:.6g}." for name, scale in scales.items() if scale not in (None, 1)]
    lines = [heading, *notes, ""] + source.text.replace("def ", "@triton.jit\ndef ").splitlines()
    return "\n".join(map(_continued, lines))


def _pallas_lines(program: Program) -> list[str]:
    notes = [f"tile.input({n}) is a block of {formula(x.expr)}" for n, x in enumerate(program.source.inputs)]
    if program.declined:
        notes.insert(0, f"XLA evaluates the site in blocks instead, since {program.declined}.")
    comments = [line for x in notes for line in textwrap.wrap(x, WIDTH, initial_indent="# ", subsequent_indent="#   ")]
    return [*comments, "", *map(_continued, program.source.text.splitlines())]


def _continued(line: str) -> str:
    parts = textwrap.wrap(line, WIDTH - 2, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False)
    return line if len(line) <= WIDTH else " \\\n".join(parts)
