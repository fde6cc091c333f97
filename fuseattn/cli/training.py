"""Readies a target for `--train`, and runs its backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..report.copies import enclosed_by
from ..torch_private import pytree
from .failures import BadInput
from .targets import Target


def prepare(target: Target, train_mode: bool) -> None:
    """What the target has frozen stays so, unless that is everything."""
    if not target.exported:  # which keeps the mode that it was exported in
        for module in _modules(target):
            module.train(train_mode)
    if not leaves(target):
        for tensor in (_parameters(target) or _inputs(target)).values():
            tensor.requires_grad_()


def leaves(target: Target) -> dict[str, Tensor]:
    """The parameters and inputs that need gradients, by name."""
    return {name: tensor for name, tensor in (_parameters(target) | _inputs(target)).items() if tensor.requires_grad}


def _modules(target: Target) -> list[nn.Module]:
    owners = (getattr(target.model, "__self__", target.model), *enclosed_by(target.model))
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def _parameters(target: Target) -> dict[str, Tensor]:
    modules = _modules(target)
    named = (modules[0] if len(modules) == 1 else nn.ModuleList(modules)).named_parameters()
    return {name: weight for name, weight in named if weight.is_floating_point()}


def _inputs(target: Target) -> dict[str, Tensor]:
    arguments = {f"input[{n}]": argument for n, argument in enumerate(target.args)} | dict(target.kwargs)
    return {
        name + pytree.keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in pytree.tree_leaves_with_path(argument)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }


def gradients(target: Target, outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> dict[str, Tensor]:
    """By name, given those of the outputs. Nothing is added to any `.grad`."""
    pairs = [(output, gradient) for output, gradient in zip(outputs, upstream, strict=True) if output.requires_grad]
    if not pairs or not (wanted := leaves(target)):
        raise BadInput("--train cannot apply: no output has a gradient for a parameter or an input")
    results, given = zip(*pairs, strict=True)
    found = torch.autograd.grad(results, list(wanted.values()), given, allow_unused=True)
    return {f"{name}.grad": gradient for name, gradient in zip(wanted, found, strict=True) if gradient is not None}
