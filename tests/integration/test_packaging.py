"""Packages that carry their kernels. These are built for an H100, and run on CPU tensors against a mock driver."""

import contextlib
import ctypes
import math
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseattn
import mock_cuda
from dispatchers import after_each, as_for_a_gpu, changed, unlaunched
from fuseattn.cost.gpus import GPUS
from fuseattn.runtime import cuda_driver, dispatch
from fuseattn.runtime.compiler import Compiler, has_plain_launch
from fuseattn.runtime.packaged import cases
from support import assert_like_eager, on_hopper, positions, qkv, scores

from .test_recipes import RECIPES

cross = pytest.importorskip("cross", reason="needs Triton")
HELPERS, STREAM, MOST_KEYS = Path(mock_cuda.__file__).parent, 0x1234, 400
QUICKLY = {
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.vec_isa_ok": False,
}
IN_ORDER = {"reorder_for_locality": False, "reorder_for_peak_memory": False}


def exported(model, args, dynamic_shapes=None, trains=False):
    with torch.set_grad_enabled(trains):
        program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
        fused, report = fuseattn.fuse(program.module(), args)
        assert all(site.fused for site in report.sites)
        return torch.export.export(fused, args, dynamic_shapes=dynamic_shapes)


class Sites(nn.Module):
    """Two layers over a prompt whose keys TMA cannot read, and a step over a growing cache with a mask."""

    def forward(self, q, k, v, step, keys, values, keep):
        i, j = positions(q, k)
        first = scores(q, k[..., 1:65]).masked_fill(j > i, -math.inf).softmax(-1) @ v
        second = scores(first, k[..., 1:65]).masked_fill(j > i, -math.inf).softmax(-1) @ v
        return first, second, scores(step, keys).masked_fill(~keep, -math.inf).softmax(-1) @ values


def arguments(length, device="cpu"):
    placement = {"dtype": torch.float16, "device": device}
    q, _, v = qkv(1024, batch=1, heads=32, size=64, **placement)
    k = torch.randn(1, 32, 1024, 72, **placement)
    return (
        q,
        k,
        v,
        *qkv(1, length, batch=1, heads=2, size=64, **placement),
        torch.arange(length, device=device) % 3 != 1,
    )


def growing():
    keys = Dim("keys", min=1, max=MOST_KEYS)
    return None, None, None, None, {2: keys}, {2: keys}, {0: keys}


class OnTheMock(Compiler):
    def __init__(self):
        super().__init__()
        self.mock, self.buffers = mock_cuda.Mock(), []

    def load(self, compiled, step):
        compiled.function = self.mock.load(compiled)
        return has_plain_launch(compiled, step)

    def driver(self):
        def empty_strided(shape, strides, dtype):
            self.buffers.append(torch.empty_strided(shape, strides, dtype=dtype))  # so that no address is used twice
            return self.buffers[-1]

        with (
            mock.patch.object(ctypes, "CDLL", lambda _: self.mock.library),
            mock.patch.object(cuda_driver, "cuda_calls", lambda: (lambda: None, lambda _: STREAM, empty_strided)),
        ):
            return cuda_driver.Driver()


@contextlib.contextmanager
def on_a_mock_h100(folder):
    gpu = GPUS["H100"]
    with (
        mock.patch.dict(os.environ, mock_cuda.build(folder)),
        mock.patch.object(cross.triton.runtime.driver, "_active", cross.Driver(gpu)),
        changed(gpu_of=lambda _: gpu, runs_kernels=lambda _: True, compiler=OnTheMock()) as dispatcher,
    ):
        yield dispatcher.compiler.mock


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """What the driver saw of one package, in a process of its own, and of the same calls from Python."""
    folder, calls = tmp_path_factory.mktemp("package"), [arguments(n) for n in (37, 1, 48, 256, 257, MOST_KEYS)]
    torch.save([*calls, arguments(MOST_KEYS + 1)], folder / "calls.pt")
    with on_a_mock_h100(folder) as driver:
        names = {"model": Sites(), "args": calls[0], "dynamic_shapes": growing()}
        with pytest.MonkeyPatch.context() as patch, torch._inductor.config.patch(QUICKLY | IN_ORDER):
            patch.chdir(folder)
            exec("".join(RECIPES["AOTInductor"][:2]), names)
        program, path = names["exported"], folder / names["path"]
        modules, _ = driver.take()
        with after_each(object, [].append), torch.no_grad():
            from_python = [driver.take([*args, *program.module()(*args)])[1] for args in calls]
        environment = os.environ | {"LD_PRELOAD": str(driver.path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, HELPERS / "serve_package.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    seen = torch.load(folder / "seen.pt")
    return SimpleNamespace(path=path, seen=seen, errors=done.stderr, modules=modules, python=from_python, calls=calls)


def without_bytes(launches):
    """Those that a descriptor points to: most are of results, which the mock leaves unwritten."""
    return [
        launch | {"parameters": [x | {"bytes": None} if isinstance(x, dict) else x for x in launch["parameters"]]}
        for launch in launches
    ]


def descriptors(launches):
    return [x for launch in launches for x in launch["parameters"] if isinstance(x, dict)]


def bytes_at_the_ends(x):
    return [x[corner, corner, corner, :1].view(torch.uint8)[0].item() for corner in (0, -1)]


def test_the_package_launches_what_python_does(served):
    for (_, launches), expected in zip(served.seen["calls"], served.python, strict=True):
        assert without_bytes(launches) == without_bytes(expected)
    launches = [launch for launches in served.python for launch in launches]
    kernels = {"hopper_prefill", "zero_counter", "classify_tiles", "list_tiles", "decode", "merge"}
    assert {launch["name"] for launch in launches} == {f"fuseattn_{name}" for name in kernels}
    assert any(launch["starts_early"] for launch in launches) and descriptors(launches)
    assert max(launch["shared_bytes"] for launch in launches) > 48 * 1024


def test_it_needs_no_operator_and_no_triton(served):
    assert served.seen["imported"] == []
    with zipfile.ZipFile(served.path) as package:
        assert not any(b"fuseattn::" in package.read(name) for name in package.namelist() if name.endswith(".json"))


def test_it_loads_each_of_tritons_cubins_once_in_a_context(served):
    loaded = [module for modules, _ in served.seen["calls"] for module in modules]
    assert len(loaded) == len({*loaded}) and {*loaded} <= {*served.modules}
    assert served.seen["another context"][0] == served.seen["calls"][0][0]


def test_threads_without_a_context_share_the_modules(served):
    (modules, launches), (first_modules, first_launches) = served.seen["threads"], served.seen["calls"][0]
    assert sorted(modules) == sorted(first_modules) and len(launches) == 8 * len(first_launches)


def test_what_tma_cannot_read_is_copied(served):
    q, k, *_ = served.calls[0]
    for launches, tensor in (served.seen["calls"][0][1], k[..., 1:65]), (served.seen["misaligned"][1], q):
        assert bytes_at_the_ends(tensor) in [x["bytes"] for x in descriptors(launches) if x["place"][0] == "workspace"]


def test_it_refuses_another_gpu_and_a_size_beyond_its_bounds(served):
    assert served.seen["another GPU"] and "kernels are for sm_90, but this GPU is sm_80" in served.errors
    assert served.seen["too long"] and f"is {MOST_KEYS + 1}, but the package was made for 0 to" in served.errors


class Attention(nn.Module):
    def forward(self, q, k, v):
        return scores(q, k).softmax(-1) @ v


def refusal(program):
    with pytest.raises(ValueError) as caught:
        fuseattn.aoti_compile_and_package(program, inductor_configs=QUICKLY)
    return str(caught.value)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Attention()

    def forward(self, q, k, v):
        return self.layer(q, k, v)


def test_a_device_without_kernels_is_refused():
    with changed(runs_kernels=lambda _: False):
        assert "fuseattn::attention in layer: there is no kernel for cpu" in refusal(exported(Model(), qkv()))


@pytest.mark.parametrize(
    ("most", "cause"),
    [(None, "has no bound"), (2**20, "take 1,048,577 values"), (99, "more than 50 launch plans")],
)
def test_sizes_that_need_too_many_plans_are_refused(most, cause, monkeypatch):
    monkeypatch.setattr(cases, "_MOST_CASES", 50)
    with as_for_a_gpu():
        assert cause in refusal(exported(Model(), qkv(), [None, *[{2: Dim.DYNAMIC(min=2, max=most)}] * 2]))


def test_a_kernel_that_cannot_be_built_or_launched_is_refused():
    with unlaunched(build=mock.Mock(side_effect=RuntimeError("no ptxas"))):
        assert "failed to build (BuildError: RuntimeError: no ptxas" in refusal(exported(Model(), qkv()))
    with unlaunched():
        assert "only Triton can launch the portable kernel" in refusal(exported(Model(), qkv()))


def test_a_kernel_that_fails_to_build_gives_way_to_the_next(tmp_path):
    def build(compiler, kernel, step, args):
        if step.name == "fuseattn_decode":
            raise RuntimeError("no ptxas")
        return Compiler.compile(compiler, kernel, step, args)

    with on_a_mock_h100(tmp_path), mock.patch.object(OnTheMock, "compile", build):
        program = exported(Model(), qkv(1, 4096, batch=1, dtype=torch.float16))
        # The suite makes that warning an error, so no wrapper is compiled.
        with pytest.raises(
            Exception, match=r"FallbackWarning: .*decode kernel.* failed to build; packaging the portable"
        ):
            fuseattn.aoti_compile_and_package(program, inductor_configs=QUICKLY)


def test_a_sharded_program_is_refused():
    class Partial(nn.Module):
        def forward(self, x):
            return torch.ops.fuseattn.as_partial(x, 0)

    assert "sharded along the sequence" in refusal(torch.export.export(Partial(), (torch.ones(3),)))


def test_a_program_that_trains_or_is_not_fused_is_refused():
    assert "fused for training" in refusal(exported(Model(), tuple(x.requires_grad_() for x in qkv()), trains=True))
    assert "no fused attention" in refusal(torch.export.export(Model(), qkv()))
    with pytest.raises(TypeError, match="takes an ExportedProgram, not Model"):
        fuseattn.aoti_compile_and_package(Model())


@on_hopper
def test_on_a_gpu_it_matches_eager_without_the_dispatcher(tmp_path):
    program = exported(Sites(), arguments(37, "cuda"), growing())
    path = fuseattn.aoti_compile_and_package(program, package_path=tmp_path / "model.pt2")
    model = torch._inductor.aoti_load_package(path)
    with (
        mock.patch.object(dispatch.Dispatcher, "run", side_effect=AssertionError),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for length in (37, 1, 256, MOST_KEYS):
            args = arguments(length, "cuda")
            assert_like_eager(model(*args), Sites().forward, args)
