"""Runs a fused program under torchax: in Pallas's TPU interpreter, or only as far as its lowering for a TPU."""

import contextlib
import os
import re
from dataclasses import dataclass

import pytest
import torch
from torch.utils import _pytree as pytree

os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX would look for a TPU
os.environ["PJRT_NPROC"] = "8"  # each simulated core blocks threads of XLA's pool, so a small pool deadlocks
jax = pytest.importorskip("jax")
torchax = pytest.importorskip("torchax")

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402
from torchax.interop import call_torch  # noqa: E402
from torchax.ops.mappings import j2t_dtype, t2j_dtype  # noqa: E402

import fuseattn  # noqa: E402
from dispatchers import changed  # noqa: E402
from fuseattn.cost.gpus import TPUS  # noqa: E402
from fuseattn.kernels.pallas.config import PallasConfig  # noqa: E402
from support import assert_gradients_close, assert_like_eager, gradients, widened  # noqa: E402

jax.config.update("jax_disable_most_optimizations", True)  # compiling takes longer than running
torchax.default_env()  # if it were first made under `jax.jit`, its random key would be a tracer


def to_jax(tensor):
    values = tensor.detach().double() if tensor.is_floating_point() else tensor
    return jnp.asarray(values.numpy()).astype(jax.dtypes.canonicalize_dtype(t2j_dtype(tensor.dtype)))


def to_torch(array):
    values = array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array
    return torch.from_numpy(np.array(values)).to(j2t_dtype(array.dtype))


def in_small_tiles(splits=1):
    """Plans for a v5p with tiles of 128, so that short lengths have several."""

    def select(plans):
        ours = (plan for plan in plans if isinstance(plan.config, PallasConfig))
        return sorted(ours, key=lambda plan: (plan.config.rows, plan.config.keys, plan.config.splits != splits))

    return changed(gpu_of=lambda _: TPUS["v5p"], select=select)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@dataclass
class Fused:
    """A program as a JAX function of its tensors."""

    report: fuseattn.Report
    function: object
    arrays: list

    def lowered(self):
        """The names of the kernels in its module for a TPU."""
        module = jax.export.export(self.function, platforms=["tpu"])(*self.arrays).mlir_module()
        return set(re.findall(r'@tpu_custom_call\(.*kernel_name = "fuseattn_tpu_(\w+)"', module))

    def interpreted(self):
        """Its results as torch's tensors, and the points of the grids that the kernels ran."""
        with interpreting() as points:
            return pytree.tree_map(to_torch, self.function(*self.arrays)), [*points]


@contextlib.contextmanager
def interpreting():
    """On two cores, in a random order, with uninitialised memory full of NaNs. A race fails."""
    _points.clear()
    _detectors.clear()
    try:
        with pltpu.force_tpu_interpret_mode(_PARAMETERS):
            yield _points
        jax.effects_barrier()
        assert not any(detector.races_found for detector in _detectors.values())
    finally:
        pltpu.reset_tpu_interpret_mode_state()


def _note(token, point, core):
    _points.append(tuple(map(int, point)))
    _detectors[id(interpreter.races)] = interpreter.races  # each kernel has its own
    return token


_points, _detectors = [], {}
_PARAMETERS = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0, grid_point_recorder=_note)


def fused(program, args, trains=False, functional=False, **options):
    """If it `trains`, the function gives the results and the gradients, as `support.gradients` does."""
    args = [x.detach().requires_grad_(trains and x.is_floating_point()) if torch.is_tensor(x) else x for x in args]
    with torch.set_grad_enabled(trains):
        exported = torch.export.export(Program(program), tuple(args))
        exported = exported.run_decompositions({}) if functional else exported
        module, report = fuseattn.fuse(exported.module(), args, **options)
        eager = pytree.tree_leaves(program(*args))

    def forward(*arrays):
        given = iter(arrays)
        return call_torch(module, *(next(given) if torch.is_tensor(x) else x for x in args))

    seeded = torch.Generator().manual_seed(1)
    upstream = [to_jax(torch.randn(x.shape, generator=seeded).bfloat16().to(x)) for x in eager if x.requires_grad]

    def with_gradients(*arrays):
        def live(*arrays):
            results = jax.tree.leaves(forward(*arrays))
            return [x for x, like in zip(results, eager, strict=True) if like.requires_grad], results

        _, pull_back, results = jax.vjp(live, *arrays, has_aux=True)
        return results, [d for d in pull_back(upstream) if d.dtype != jax.dtypes.float0]

    return Fused(report, jax.jit(with_gradients if trains else forward), [*map(to_jax, filter(torch.is_tensor, args))])


def assert_runs(program, args, trains=False, **options):
    """Interprets it against eager. Returns the kernels that it lowers to, and the points that they ran."""
    ours = fused(program, args, trains, **options)
    assert ours.report.sites and all(site.fused for site in ours.report.sites)
    found, points = ours.interpreted()
    results, got = found if trains else (pytree.tree_leaves(found), None)
    eager = pytree.tree_leaves(program(*args))
    # JAX has no strides.
    results = [torch.empty_like(like, dtype=x.dtype).copy_(x) for x, like in zip(results, eager, strict=True)]
    assert_like_eager(results, program, args)
    if trains:
        wanted, exact = gradients(program, args)[1], gradients(program, [*map(widened, args)])[1]
        # Where autograd gives None, JAX gives zeros.
        got = [None if want is None and not x.any() else x for x, want in zip(got, wanted, strict=True)]
        assert_gradients_close(got, wanted, exact, results[0].dtype)
    return ours.lowered(), points
