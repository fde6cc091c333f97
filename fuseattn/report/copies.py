"""Copies of a model and its inputs that a run may change at will."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _CopyingTensors(TorchFunctionMode):
    """`deepcopy` refuses tensors that have a history."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_().clone()
        return function(*args, **(kwargs or {}))


def private_copies(parts: list[Any]) -> list[Any]:
    """Parameters are new objects over the same memory. What cannot be copied, such as a lock, is shared."""
    return _copies(parts, {})


def converted_copies(
    parts: list[Any], device: str | None, floats: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype
) -> list[Any]:
    """Private copies with every tensor in them, however deep, on the device and of the type that `floats` gives."""
    memo: dict[int, Any] = {}
    enclosed = [member for part in parts for member in enclosed_by(part)]
    copies = _copies([*parts, *enclosed], memo)[: len(parts)]
    for original, tensor in memo.items():
        if isinstance(tensor, Tensor) and id(tensor) != original:
            dtype = floats(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
            tensor.data = tensor.data.to(device or tensor.device, dtype)
    return [_reclosed(part, memo) if _closure(part) else part for part in copies]


def enclosed_by(part: Any) -> list[Any]:
    """The tensors and modules that a function closes over."""
    return [cell.cell_contents for cell in _closure(part) if _holds_tensors(cell)]


def _closure(part: Any) -> tuple[CellType, ...]:
    return (part.__closure__ or ()) if isinstance(part, FunctionType) else ()


def _holds_tensors(cell: CellType) -> bool:
    try:
        return isinstance(cell.cell_contents, (Tensor, nn.Module))
    except ValueError:  # it is empty
        return False


def _reclosed(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """`deepcopy` shares a function, and with it the model in `lambda x: model(x).logits`."""
    cells = (CellType(memo[id(cell.cell_contents)]) if _holds_tensors(cell) else cell for cell in _closure(function))
    copied = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _copies(parts: list[Any], memo: dict[int, Any]) -> list[Any]:
    for part in parts:
        if isinstance(owner := getattr(part, "__self__", part), nn.Module):
            plain = (weight for weight in owner.parameters() if type(weight) is nn.Parameter)
            memo |= {id(weight): _alias(weight) for weight in plain}
    return [_copied(part, memo, set()) for part in parts]


def _alias(weight: nn.Parameter) -> nn.Parameter:
    alias = nn.Parameter(weight.data, weight.requires_grad)
    vars(alias).update(vars(weight))
    return alias


def _copied(part: Any, memo: dict[int, Any], opened: set[int]) -> Any:
    for _ in range(2):
        trial = dict(memo)  # a copy that fails leaves hollow objects in its memo
        try:
            with _CopyingTensors():
                result = copy.deepcopy(part, trial)
        except Exception:
            if id(part) in opened:
                break
            opened.add(id(part))
            for member in _members(part):  # each of these ends up in the memo, copied or shared
                if id(member) not in opened:
                    _copied(member, memo, opened)
        else:
            # `deepcopy` keeps the originals alive under its memo's id, which the next new dict may be given.
            memo.setdefault(id(memo), []).extend(trial.pop(id(trial), ()))
            memo.update(trial)
            return result
    memo[id(part)] = part
    return part


def _members(part: Any) -> list[Any]:
    if isinstance(part, dict):
        return list(part.values())
    if isinstance(part, (list, tuple, set)):
        return list(part)
    return [part.__self__] if hasattr(part, "__self__") else list(getattr(part, "__dict__", {}).values())
