"""Respells SDPA on jagged tensors as `varlen_attn` on their values, which the probe can see into."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.nn.attention.varlen import varlen_attn

from ...torch_private.fakes import example_of
from ...torch_private.nested import packed_sequences, with_sequences_of

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"


class _Respelled(NamedTuple):
    node: fx.Node  # which now makes the result jagged again
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    packed: fx.Node


@contextlib.contextmanager
def as_varlen(module: fx.GraphModule) -> Iterator[None]:
    """A call that is not fused by the end is put back as it was."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    respellers = {part: _Respeller(part.graph) for part in parts}
    try:
        for respeller in respellers.values():
            respeller.respell()
        yield
    finally:
        for part, respeller in respellers.items():
            if respeller.restore():
                part.recompile()


class _Respeller:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._calls: list[_Respelled] = []
        self._added: list[fx.Node] = []
        self._bounds: dict[Hashable, fx.Node] = {}  # which layers share, and so their schedule

    def respell(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            named: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
            if _is_like_varlen(named) and not node.meta.get("unbacked_bindings"):
                with self._graph.inserting_before(node):
                    packed = self._packed(node, named)
                self._calls.append(_Respelled(node, node.args, dict(node.kwargs), packed))
                node.target, node.args, node.kwargs = with_sequences_of, (named["query"], packed), {}

    def restore(self) -> bool:
        """Whether the graph was ever changed."""
        for call in self._calls:
            if call.packed.users:
                call.node.target, call.node.args, call.node.kwargs = (
                    F.scaled_dot_product_attention,
                    call.args,
                    call.kwargs,
                )
        remaining = set(self._graph.nodes) if self._added else set()
        for node in reversed(self._added):
            if node in remaining and not node.users:
                self._graph.erase_node(node)
        return bool(self._added)

    def _packed(self, call: fx.Node, named: dict[str, Any]) -> fx.Node:
        def add(target: str | Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
            node = self._graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
            node.meta = {key: x for key, x in call.meta.items() if key not in ("example_value", "val")}
            self._added.append(node)
            if isinstance(target, str):
                first, *rest = fx.map_arg(args, example_of)
                with torch.set_grad_enabled(example_of(call).requires_grad):
                    node.meta["example_value"] = getattr(first, target)(*rest)
            return node

        def bounds(heads: fx.Node) -> fx.Node:
            if (key := packed_sequences(example_of(heads))) not in self._bounds:
                self._bounds[key] = add("to", add("offsets", heads), torch.int32)
            return self._bounds[key]

        dtype = example_of(call).dtype  # autocast's
        operands = [add("to", add("values", add("transpose", named[name], 1, 2)), dtype) for name in _PARAMETERS[:3]]
        options = {"scale": named.get("scale"), "window_size": (-1, 0 if named.get("is_causal") else -1)}
        # The longest sequences matter only to torch's kernel.
        return add(varlen_attn, *operands, bounds(named["query"]), bounds(named["key"]), 1, 1, **options)


def _is_like_varlen(named: dict[str, Any]) -> bool:
    q, k, v = (example_of(named[name]) for name in _PARAMETERS[:3])
    queries, keys, values = map(packed_sequences, (q, k, v))
    if queries is None or keys is None or keys != values or q.shape[3] != v.shape[3]:
        return False
    # Between unequal lengths, torch's kernels disagree on where the diagonal lies.
    return not named.get("dropout_p") and (queries == keys or not named.get("is_causal"))
