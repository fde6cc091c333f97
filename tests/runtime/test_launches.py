"""What one call leaves behind for the next: prepared launches, failed builds and generated functions."""

import contextlib
import gc
import linecache
import re
from types import SimpleNamespace

import pytest
import torch

from dispatchers import unlaunched
from forms import FORMS
from fuseattn import FallbackWarning, fuse
from fuseattn.runtime import dispatch
from support import fused_for_any_length, qkv

pytest.importorskip("triton")


def integers(args):
    return [n for arg in args for n in (integers(arg) if isinstance(arg, tuple) else [arg] * isinstance(arg, int))]


@pytest.mark.parametrize("form", ["log_buckets", "bias", "padded_with_lowest", "mask_tensor"])
def test_a_shared_launch_is_specialised_on_nothing_that_changes(form, launches):
    fused, arguments = fused_for_any_length(FORMS[form], dtype=torch.float16)
    for keys in (1, 2, 3, 16, 17, 256, 257, 272, 300):
        fused(*arguments(1, keys))
    assert len(dispatch.current().prepared) < len(launches)
    for launch in launches:
        for assumed, given in zip(integers(launch.built_for), integers(launch.args), strict=True):
            assert (assumed != 1 or given == 1) and (assumed % 16 or given % 16 == 0), launch.name


def _attend(queries, keys):
    args = qkv(queries, keys, size=64, dtype=torch.float16)
    return fuse(torch.fx.symbolic_trace(lambda q, k, v: (q @ k.mT).softmax(-1) @ v), args)[0](*args)


def test_a_failed_build_costs_only_the_shapes_that_need_it():
    def build(kernel, step, args):
        builds.append(step.name)
        if step.name == "fuseattn_hopper_prefill" and step.args[-1].fields.needs_bounds_check:
            raise RuntimeError("out of registers")
        return SimpleNamespace(asm={"ptx": ""})

    builds = []
    with unlaunched(build=build) as launches:
        for keys in (1001, 1003):
            with pytest.warns(FallbackWarning, match="hopper .* 64 in torch.float16 .* portable .*out of registers"):
                _attend(2048, keys)
        assert builds.count("fuseattn_hopper_prefill") == 1
        _attend(2048, 1024)
    assert [launch.name for launch in launches] == ["fuseattn_prefill"] * 2 + ["fuseattn_hopper_prefill"]


def test_every_other_family_is_tried_and_then_small_tiles():
    def build(kernel, step, args):
        raise RuntimeError("no room")

    with unlaunched(build=build) as launches, pytest.warns(FallbackWarning) as warned:
        out = _attend(128, 1024)
    instead = [re.search("using (.*?)( for heads| \\()", str(warning.message))[1] for warning in warned]
    assert len(instead) == len(set(instead)) == 5 and not launches and out.isfinite().all()
    assert ["small tiles" in name for name in instead] == [False, False, True, True, False]
    assert instead[-1] == "unfused operators"


@pytest.mark.parametrize(
    "version, other, refused", [("8.7", 1 << 63, True), ("8.7", 1 << 62, False), ("8.8", 1 << 63, False)]
)
def test_a_kernel_that_ptxas_would_miscompile_is_not_launched(version, other, refused):
    ptx = f""".version {version}
        or.b64 %rd2, %rd1, {(1 << 62) + 2**25};
        or.b64 %rd3, %rd1, {other - 2 * (other & 1 << 63)};
        wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {{%r1}}, %rd9, %rd2, 0, 1, 1, 0, 0;
        wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {{%r2}}, {{%r3}}, %rd3, 1, 1, 1, 1;"""
    warns = pytest.warns(FallbackWarning, match="ptxas 12.8") if refused else contextlib.nullcontext()
    with unlaunched(build=lambda *_: SimpleNamespace(asm={"ptx": ptx})) as launches, warns:
        _attend(64, 64)
    assert bool(launches) != refused


def test_generated_functions_go_with_their_last_user():
    from fuseattn.kernels.codegen import generated
    from fuseattn.kernels.codegen.contract import OperandFacts, Source

    def sources():
        gc.collect()
        return [name for name in linecache.cache if name.startswith("<fuseattn_generated")]

    before = sources()
    source = "def entry(x):\n    return x * 0.7311\n"
    kept = generated.from_source(Source(source, OperandFacts(1, False)))
    assert (
        generated.from_source(Source(source, OperandFacts(1, False))) is kept
        and generated.from_source(Source(source, OperandFacts(2, False))) is not kept
    )
    assert len(sources()) == len(before) + 1
    del kept
    assert sources() == before
    caches = [value for value in vars(generated).values() if hasattr(value, "cache_info")]
    assert caches and all(cache.cache_info().maxsize for cache in caches)
