"""`fuseattn report`."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..cost.gpus import Gpu
from ..integration.backend import split_options
from ..options import Options
from ..report.findings import Finding
from ..report.ranks import projected
from ..report.sites import TRAINING_FIELDS, Site
from . import terminal
from .common import default_gpu, examine, heading
from .failures import BadInput, blaming
from .layout import report_parts
from .ranks import ranks_parts
from .targets import Request

SCHEMA_VERSION = 1  # new keys may appear without a new version


def checked_options(options: Mapping[str, Any]) -> Options:
    try:
        return split_options(None, options)[0]
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(str(error).partition(" Inductor's are")[0]) from error  # without hundreds of names


def print_report(
    request: Request,
    options: Options,
    gpu: Gpu | None,
    show: Sequence[str],
    plot: Path | None,
    ranks: int | None,
    as_json: bool,
) -> list[Finding]:
    gpu = gpu or default_gpu()
    with torch.set_grad_enabled(request.train), terminal.working() as steps:
        target, findings = examine(request, gpu, steps, options=options)
        fusions = [finding.fusion for finding in findings if finding.fusion]
        if request.train and fusions and not any(fusion.attention.trains for fusion in fusions):
            warnings.warn("no fused attention needs gradients, so none has a backward pass", stacklevel=1)
        if plot and fusions:
            from .plot import draw

            steps.note("Drawing")
            with blaming(f"cannot plot to {plot}"):
                draw(findings, gpu, plot)
        elif plot:
            warnings.warn(f"nothing is fused, so {plot} was not drawn", stacklevel=1)
    if as_json:
        document = {
            "schema_version": SCHEMA_VERSION,
            "gpu": {"name": gpu.name, "ridge": gpu.ridge},
            "sites": [_fields(finding.site, request.train) | _on_ranks(finding, ranks) for finding in findings],
        }
        terminal.write(json.dumps(document, indent=2, allow_nan=False) + "\n")
    else:
        terminal.show(
            [
                *heading(request, target),
                *report_parts(findings, gpu, show),
                *(ranks_parts(findings, ranks) if ranks else ()),
            ]
        )
    return findings


def _fields(site: Site, train: bool) -> dict[str, Any]:
    fields = dataclasses.asdict(site).items()
    return {name: value for name, value in fields if train or value is not None or name not in TRAINING_FIELDS}


def _on_ranks(finding: Finding, ranks: int | None) -> dict[str, Any]:
    found = projected(finding.fusion, ranks) if ranks and finding.fusion else None
    return {"on_ranks": found and dataclasses.asdict(found)} if ranks else {}
