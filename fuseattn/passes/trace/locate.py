"""What an FX node calls, and where in the user's program it came from."""

from __future__ import annotations

import ast
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, fx

from ...torch_private import pytree
from ...torch_private.fakes import example_of
from ...torch_private.operators import TORCH_ATTENTION_NAMES

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# Dynamo names a module by the Python expression that reaches it.
_DYNAMO_ROOT = re.compile(r"(getattr\()*[LG]\['[^']*'\](\.__self__|\.__closure__\[\d+\]\.cell_contents)*")
_DYNAMO_STEP = re.compile(rf"(?:\._modules)?\[({_QUOTED}|0|-?[1-9][0-9]*)\]|, ({_QUOTED})\)")
_TORCH = Path(torch.__file__).parent
_OURS = Path(__file__).parents[2]


def source_line(node: fx.Node) -> str | None:
    """`file:line` of the innermost frame outside torch, or failing that of the innermost."""
    return _innermost([(Path(file), line) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")])


def running_line() -> str | None:
    """The same for the code that is running now."""
    return _innermost([(Path(frame.filename), str(frame.lineno)) for frame in traceback.extract_stack()])


def _innermost(frames: list[tuple[Path, str]]) -> str | None:
    frames = [(file, line) for file, line in frames if not file.is_relative_to(_OURS)]
    frames = [(file, line) for file, line in frames if not file.is_relative_to(_TORCH)] or frames
    return "{}:{}".format(*frames[-1]) if frames else None


def module_path(node: fx.Node) -> str:
    """As `named_modules` has it, relative to the compiled model. Empty outside any module."""
    modules = (node.meta.get("nn_module_stack") or {}).values()
    stack = [path for path, kind in modules if not getattr(kind, "__name__", str(kind)).endswith("Softmax")]
    if not stack:
        return ""
    if not (root := _DYNAMO_ROOT.match(stack[-1])):
        return stack[-1]
    steps = stack[-1][root.end() :]
    return _DYNAMO_STEP.sub(lambda step: f".{ast.literal_eval(step[1] or step[2])}", steps).lstrip(".")


def is_torch_attention(node: fx.Node) -> bool:
    """Whether the node is `scaled_dot_product_attention` or a part of `nn.MultiheadAttention`."""
    kinds = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values() if "torch.nn." in str(kind)]
    return any(name in text for name in TORCH_ATTENTION_NAMES for text in (target_name(node), *kinds))


def target_name(node: fx.Node) -> str:
    """A text that holds the name of the function or method called, or of the module's class."""
    if node.op == "call_module" and node.graph.owning_module is not None:
        return str(type(node.graph.owning_module.get_submodule(str(node.target))))
    return str(node.target)


def nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    while node.op != "output":
        yield (node := node.next)


def touches_nested(node: fx.Node) -> bool:
    """Whether a call takes or gives a nested tensor."""
    examples = pytree.tree_leaves([example_of(x) for x in (node, *node.all_input_nodes)])
    return node.op.startswith("call") and any(isinstance(x, Tensor) and x.is_nested for x in examples)
