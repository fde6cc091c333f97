"""`fuseattn report`."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from ..cost.gpus import Gpu
from ..report.sites import Site
from . import terminal
from .common import default_gpu, examine, heading
from .failures import blaming
from .layout import report_parts
from .targets import Request

SCHEMA_VERSION = 1  # new keys may appear without a new version


def print_report(
    request: Request, gpu: Gpu | None, show: Sequence[str], plot: Path | None, as_json: bool
) -> list[Site]:
    gpu = gpu or default_gpu()
    with torch.no_grad(), terminal.working() as steps:
        target, findings = examine(request, gpu, steps)
        if plot and any(finding.fusion for finding in findings):
            from .plot import draw

            steps.note("Drawing")
            with blaming(f"cannot plot to {plot}"):
                draw(findings, gpu, plot)
        elif plot:
            warnings.warn(f"nothing is fused, so {plot} was not drawn", stacklevel=1)
    sites = [finding.site for finding in findings]
    if as_json:
        document = {
            "schema_version": SCHEMA_VERSION,
            "gpu": {"name": gpu.name, "ridge": gpu.ridge},
            "sites": list(map(dataclasses.asdict, sites)),
        }
        terminal.write(json.dumps(document, indent=2, allow_nan=False) + "\n")
    else:
        terminal.show([*heading(request, target), *report_parts(findings, gpu, show)])
    return sites
