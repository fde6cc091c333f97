"""A function of the user's that returns a model and its example inputs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...report.copies import converted_copies
from ...torch_private.dynamo import uncompiled
from ..failures import BadInput, blaming
from . import Request, Target


def load(request: Request, device: str | None) -> Target:
    where, _, name = request.name.rpartition(":")
    sys.argv[1:] = []  # a script that parses its own arguments must not meet the command's
    is_file = where.lower().endswith(".py") or len(Path(where).parts) > 1
    module = _run_file(Path(where).expanduser()) if is_file else _import(where)
    try:
        factory = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise BadInput(f"{where} has no factory named '{name}'") from None
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        raise BadInput(f"{request.name} must be a function that returns (model, inputs), not {type(factory).__name__}")

    flags = request.flags | ({"dtype": getattr(torch, request.dtype)} if request.dtype else {})
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    cast = None if takes_any or "dtype" in parameters else flags.pop("dtype", None)
    for flag in () if takes_any else flags:
        if flag not in parameters:
            raise BadInput(f"--{flag} cannot apply: {request.name} has no parameter named {flag}")
    with blaming(f"{request.name} failed"):
        parts = _unpacked(factory(**flags), request.name)
    if device is not None or cast is not None:
        with blaming(f"cannot move {request.name} to {device or cast}"):
            parts = converted_copies(parts, device, lambda dtype: cast or dtype)
    return Target(*parts)


def _run_file(path: Path) -> ModuleType:
    """As `python file.py` would, so that it finds its neighbours, but not as `__main__`."""
    if not path.is_file():
        raise BadInput(f"no such file: {path}")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))
    # Dynamo imports a function's module by name. A file such as code.py must not displace a module in use.
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with blaming(f"cannot import {path.name}"):
        spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    with blaming(f"cannot import '{name}'"):
        return importlib.import_module(name)


def _unpacked(result: Any, name: str) -> list[Any]:
    """The model, its positional inputs and its keyword inputs."""
    match result:
        case (model, Mapping() as kwargs) if callable(model):
            return [uncompiled(model), (), dict(kwargs)]
        case (model, [*args]) if callable(model):
            return [uncompiled(model), args, {}]
        case (model, only) if callable(model):
            return [uncompiled(model), [only], {}]
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return [uncompiled(model), args, dict(kwargs)]
    kinds = f"({', '.join(type(x).__name__ for x in result)})" if isinstance(result, tuple) else type(result).__name__
    raise BadInput(f"{name} must return (model, inputs), not {kinds}")
