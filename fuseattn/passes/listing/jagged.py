"""Attention over nested tensors that `trace/jagged.py` left. The probe skips it, so it is found by name."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import fx

from ...torch_private.operators import TORCH_ATTENTION_NAMES
from ..trace import locate
from ..trace.refusal import Refusal

_MATMUL = re.compile(r"\b(matmul|bmm|mm|einsum|linear)\b")


def refusal() -> Refusal:
    hint = (
        "torch's operators for nested tensors run instead; SDPA on a GPU would fuse, given max_seqlen and no dropout, "
        "as would their values() under a document mask"
    )
    return Refusal("its tensors are nested (jagged)", hint)


def attentions(graph: fx.Graph) -> Iterator[fx.Node]:
    feeding: set[fx.Node] = set()  # a matmul
    for node in filter(locate.touches_nested, reversed(graph.nodes)):
        name = locate.target_name(node)
        feeds = not feeding.isdisjoint(node.users)
        if feeds or _MATMUL.search(name):
            feeding.add(node)
        if any(known in name for known in TORCH_ATTENTION_NAMES) or (feeds and "softmax" in name.lower()):
            yield node
