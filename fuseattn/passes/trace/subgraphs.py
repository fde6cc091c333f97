"""The arguments and results of subgraphs that an operator only wraps, such as a checkpointed layer."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import cast

from torch import fx
from torch.fx.node import Argument

from ...torch_private.operators import HigherOrderOperator
from .refusal import Refusal
from .values import Subgraph

# With the position of the subgraph among the operator's arguments. Its own arguments follow it.
_WRAPPERS = {"tag_activation_checkpoint": 0, "wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
Undo = list[Callable[[], object]]


def position_of_subgraph(node: fx.Node) -> int | None:
    return _WRAPPERS.get(node.target.__name__) if isinstance(node.target, HigherOrderOperator) else None


def unshare(module: fx.GraphModule, seen: set[fx.Graph]) -> None:
    """Gives each call a subgraph of its own, since each may be fused in another way."""
    for call in list(module.graph.nodes):
        if (at := position_of_subgraph(call)) is None:
            continue
        name = call.args[at].target
        body = module.get_submodule(name)
        assert isinstance(body, fx.GraphModule)
        if body.graph in seen:
            meta, body = body.meta, fx.GraphModule(body, copy.deepcopy(body.graph))
            body.meta.update(meta)
            while hasattr(module, name := f"{name.replace('.', '_')}_"):
                pass
            module.add_submodule(name, body)
            with module.graph.inserting_before(call):
                call.update_arg(at, module.graph.get_attr(name))
            module.recompile()
        seen.add(body.graph)
        unshare(body, seen)


def _arguments(subgraph: Subgraph) -> dict[fx.Node, Argument]:
    """What the call gives for each placeholder."""
    placeholders = [node for node in subgraph.graph.nodes if node.op == "placeholder"]
    return dict(zip(placeholders, subgraph.call.node.args[subgraph.first_argument :], strict=True))


def pass_in(subgraph: Subgraph, node: fx.Node, undo: Undo) -> fx.Node:
    """The placeholder for a node that precedes the call."""
    arguments, call, graph = _arguments(subgraph), subgraph.call.node, subgraph.graph
    if found := [placeholder for placeholder, given in arguments.items() if given is node]:
        return found[0]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        placeholder = graph.placeholder(node.name)
    placeholder.target = placeholder.name  # which the graph has made unique
    placeholder.meta.update({key: node.meta[key] for key in ("example_value", "val") if key in node.meta})
    undo.append(lambda: graph.erase_node(placeholder))
    _set_arguments(call, (*call.args, node), undo)
    return placeholder


def pass_out(subgraph: Subgraph, node: fx.Node, undo: Undo) -> int:
    """The position of one of the subgraph's nodes among the results of the call."""
    if (results := _results(subgraph)) is None:
        raise Refusal("it needs a tensor that a subgraph does not return", "compute that tensor outside the subgraph")
    if node not in results:
        results.append(node)
        _set_arguments(subgraph.graph.output_node(), (tuple(results),), undo)
    return results.index(node)


def _set_arguments(node: fx.Node, args: tuple, undo: Undo) -> None:
    before, node.args = node.args, args
    undo.append(lambda: setattr(node, "args", before))


def _results(subgraph: Subgraph) -> list | None:
    """None unless they are a sequence that the caller only picks from."""
    results = subgraph.graph.output_node().args[0]
    picked = all(user.target is operator.getitem and type(user.args[1]) is int for user in subgraph.call.node.users)
    return list(results) if picked and isinstance(results, (tuple, list)) else None


def drop_unread(subgraph: Subgraph) -> bool:
    """Drops the arguments and results that nothing reads. Returns whether there were any."""
    call, graph, results = subgraph.call.node, subgraph.graph, _results(subgraph) or []
    picks = {user: cast(int, user.args[1]) % len(results) for user in call.users} if results else {}
    kept = sorted(set(picks.values()))
    if narrows := 0 < len(kept) < len(results):
        graph.output_node().args = (tuple(results[n] for n in kept),)
        for user, n in picks.items():
            user.update_arg(1, kept.index(n))
    arguments = _arguments(subgraph)
    call.args = (*call.args[: subgraph.first_argument], *(given for node, given in arguments.items() if node.users))
    unread = [node for node in arguments if not node.users]
    for node in unread:
        graph.erase_node(node)
    return narrows or bool(unread)
