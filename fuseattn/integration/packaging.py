"""AOTInductor packages that carry their kernels, and so need neither Python nor Triton to run."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import fx

from ..ops.registry import DIRECT_OPERATORS
from ..passes.trace.locate import module_path
from ..runtime.packaged.cases import Unpackageable, cases_of
from ..runtime.packaged.printer import Printer
from ..torch_private.cpp_wrapper import CppFunction, WrapperCall, compile_and_package
from ..torch_private.inductor import inductor_error
from ..torch_private.operators import OpOverload

_OURS = torch.ops.fuseattn
_LAUNCHING = _OURS.attention.default, _OURS.tile_schedule.default, _OURS.weights.default
_PACKAGED = *_LAUNCHING, _OURS.copy.default
_DECOMPOSED = (_OURS.weight_sums.default,)  # into those, before Inductor sees it
_SHARDED = _OURS.sharded_attention.default, _OURS.reshard.default, _OURS.as_partial.default


def aoti_compile_and_package(
    exported_program: torch.export.ExportedProgram,
    *,
    package_path: str | os.PathLike[str] | IO[bytes] | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """As torch's function of this name, for the export of a module from `fuse`. Returns the package's path.

    The package holds the attention kernels, built for the GPU that the program is on, and launches them from C++.
    A site that cannot be launched so raises a `ValueError` that says why.
    """
    if not isinstance(exported_program, torch.export.ExportedProgram):
        raise TypeError(
            f"aoti_compile_and_package takes an ExportedProgram, not {type(exported_program).__name__}; "
            "get one from torch.export.export(fused, args)"
        )
    _check_operators(exported_program.graph_module)
    # As in the backend: on a GPU, padding can scramble a rotary embedding.
    configs = {"comprehensive_padding": False, **(inductor_configs or {})}
    path = os.fspath(package_path) if isinstance(package_path, os.PathLike) else package_path  # torch fails on a Path
    define = functools.partial(_function_for, printer=Printer(), names={})
    try:
        with torch.no_grad():
            return compile_and_package(exported_program, path, configs, _PACKAGED, define)
    except inductor_error() as error:
        if isinstance(cause := getattr(error, "inner_exception", None), Unpackageable):
            raise ValueError(str(cause)) from cause.__cause__
        raise


def _function_for(call: WrapperCall, printer: Printer, names: dict[WrapperCall, str]) -> CppFunction:
    if call.operator not in _LAUNCHING:
        return printer.named("clone")
    if call in names:
        return CppFunction(names[call], definitions="")
    try:
        function = printer.function(call, cases_of(call, DIRECT_OPERATORS[call.operator]))
    except Unpackageable as error:
        raise Unpackageable(_refusal(call.operator, call.origin, str(error))) from error.__cause__
    names[call] = function.name
    return function


def _check_operators(module: fx.GraphModule) -> None:
    calls = dict(_our_calls(module))
    if not calls:
        raise ValueError("the program has no fused attention: export the module that fuseattn.fuse returns")
    for node, operator in calls.items():
        if operator in _SHARDED:
            raise ValueError(_refusal(operator, node, "it is sharded along the sequence, and only Python can run that"))
        if operator not in (*_PACKAGED, *_DECOMPOSED):
            raise ValueError(_refusal(operator, node, "it was fused for training; call fuse under torch.no_grad()"))


def _our_calls(module: fx.GraphModule) -> Iterator[tuple[fx.Node, OpOverload]]:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if isinstance(node.target, OpOverload) and node.target.namespace == "fuseattn":
                yield node, node.target


def _refusal(operator: OpOverload, node: fx.Node | None, cause: str) -> str:
    path = node and module_path(node)
    return f"cannot package {operator.name()}{f' in {path}' if path else ''}: {cause}"
