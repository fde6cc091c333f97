"""Runs a module's `CHECKS` on gloo processes, in one spawn, and holds DTensor programs against one process."""

import datetime
import importlib
import json
import os
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.testing import assert_close

import fuseattn
from fuseattn import fusion
from fuseattn.integration import backend as entry


class Noting:
    """The real backend, with the sites that it found."""

    def __init__(self):
        self.graphs, self.sites = [], []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)

        def findings_of(*args):
            found = fusion.findings_of(*args)
            self.sites += [finding.site for finding in found]
            return found

        with mock.patch.object(entry, "findings_of", findings_of):
            return entry.backend(graph, inputs)


def assert_fused(backend, sites=1):
    assert (reasons := [site.reason for site in backend.sites]) == [None] * sites, reasons


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def spread(x, mesh, placement):
    """With one placement, or a list of one for each axis of the mesh."""
    if placement == Partial():
        return DTensor.from_local(x / mesh.size(), mesh, [placement])
    return distribute_tensor(x, mesh, placement if isinstance(placement, list) else [placement], src_data_rank=None)


def beside(x, like):
    """A tensor that every rank computes, in a form that may meet `like`."""
    return DTensor.from_local(x, like.device_mesh) if isinstance(like, DTensor) else x


def compare(mesh, program, tensors, placements, backend, declined=None, trains=True):
    """Against one process for the numbers, and against eager DTensors for the placements."""
    args = [
        spread(x, mesh, to).requires_grad_(trains and x.is_floating_point())
        for x, to in zip(tensors, placements, strict=True)
    ]
    plain = [x.clone().requires_grad_(trains and x.is_floating_point()) for x in tensors]
    got, want = torch.compile(program, backend=backend)(*args), program(*plain)
    eager, loss = program(*args), 0
    for have, truth, same in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, want, eager)), strict=True):
        assert (have.placements, have.stride()) == (same.placements, same.stride())
        assert_close(whole(have), truth, atol=1e-4, rtol=1e-4)
        upstream = torch.randn(truth.shape)
        loss = loss + (whole(have) * upstream).sum() + (truth * upstream).sum()
    if trains:
        loss.backward()
        assert_close([whole(x.grad) for x in args], [x.grad for x in plain], atol=1e-4, rtol=1e-4)
    if declined:
        assert declined in backend.sites[0].reason
    else:
        assert_fused(backend)


def _run_checks(rank, module, ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("error", fuseattn.FallbackWarning)
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    mesh, failures = init_device_mesh("cpu", (ranks,)), {}
    for name, function in importlib.import_module(module).CHECKS.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            function(mesh)
        except Exception:
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


def failures_of(module, ranks, folder):
    torch.multiprocessing.spawn(_run_checks, (module, ranks, folder), ranks)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def assert_passed(name, failures):
    for rank, failed in enumerate(failures):
        if name in failed:
            pytest.fail(f"on rank {rank}:\n{failed[name]}", pytrace=False)
