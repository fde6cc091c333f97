"""Makes a selective checkpoint policy that saves SDPA's result save a fused site's too.

A policy names operators, and few know of ours. Without this, the backward pass would run the attention again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import ops  # noqa: F401  (registers the operators)
from ..torch_private.autograd import wrap_checkpoint_policy
from ..torch_private.operators import SDPA_KERNELS

_SITES = [getattr(torch.ops.fuseattn, name).default for name in ("attention", "attention_forward", "sharded_forward")]
_RECOMPUTES = False, CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE


def save_sites_like_sdpa(module: fx.GraphModule) -> None:
    for body in module.modules():
        if isinstance(body, fx.GraphModule):
            wrap_checkpoint_policy(body, _decision)


def _decision(policy: Callable[..., Any], context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = policy(context, op, *args, **kwargs)
    if op not in _SITES or own not in _RECOMPUTES:
        return own
    # A policy may look at its operands' sizes, so it gets them in SDPA's four axes. Nothing reads these tensors.
    operands = [x.new_empty((x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])) for x in args[:3]]
    decisions = (policy(context, kernel, *operands) for kernel in SDPA_KERNELS)
    return next((decision for decision in decisions if decision not in _RECOMPUTES), own)
