"""A program saved by `torch.export.save`."""

from __future__ import annotations

import zipfile
from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass

from ... import ops  # noqa: F401  (a saved program may hold the operators)
from ...report.copies import converted_copies
from ..failures import BadInput, blaming
from . import Request, Target


def load(request: Request, device: str | None) -> Target:
    path = Path(request.name).expanduser()
    if not path.is_file():
        raise BadInput(f"no such file: {path}")
    for flag in request.flags:
        raise BadInput(f"--{flag} cannot apply: a .pt2 archive has the shapes and types that it was exported with")
    with blaming(f"cannot read {path}"), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise BadInput(f"{path} is truncated, or is no archive from torch.export.save")
        file.seek(0)
        try:
            program = torch.export.load(file)
        except Exception as error:  # torch logs the cause, and raises a pointer to that log
            unfit = f"is no archive that torch {torch.__version__} can load on this machine"
            raise BadInput(f"{path} is damaged, or {unfit} (--debug shows why)") from error
    if program.example_inputs is None:
        raise BadInput(f"{path} was saved without its example inputs")
    args, kwargs = program.example_inputs
    if device is not None:
        with blaming(f"cannot move {path} to {device}"):
            # The program asserts its tensors' devices, and "cuda" does not equal "cuda:0".
            program = move_to_device_pass(program, torch.empty(0, device=device).device)
            args, kwargs = converted_copies([args, kwargs], device)
    return Target(program.module(), args, kwargs, exported=True)
