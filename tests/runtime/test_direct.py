"""Direct launches, against a driver that only notes what it is given. The stress suite runs them on the real one."""

import ctypes
import gc
import logging
import pkgutil
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.multiprocessing.reductions import StorageWeakRef

from dispatchers import changed, forcing, of
from forms import FORMS, attend
from fuseattn.cost.gpus import GPUS
from fuseattn.kernels.launch_plan import Descriptor, KernelStep
from fuseattn.kernels.plan_builder import PlanBuilder
from fuseattn.runtime import call_sites, dispatch, executor
from fuseattn.runtime.bindings import value_of
from fuseattn.runtime.compiler import Compiler, has_plain_launch
from fuseattn.runtime.cuda_driver import LaunchConfig
from fuseattn.runtime.direct import DirectLaunch
from support import Recording, fused_for_any_length, gradients, qkv

cross = pytest.importorskip("cross", reason="needs Triton")
STREAM = 0x7F00_0000_1234


class NotingDriver:
    def __init__(self):
        self.kernels, self.launches, self.storages, self.most_alive, self.device = [], [], [], 0, None

    def current_device(self):
        return self.device

    def current_stream(self, device):
        return STREAM

    def empty_strided(self, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        self.storages.append(StorageWeakRef(tensor.untyped_storage()))
        self.most_alive = max(self.most_alive, sum(not storage.expired() for storage in self.storages))
        return tensor

    def tensor_map_encoder(self, layout):
        return lambda address: struct.pack("Q120x", address)

    def launch_kernel(self, config, function, parameters, extra):
        """Reads each parameter as the kernel's PTX declares it."""
        kernel, config = self.kernels[function], LaunchConfig.from_address(config)
        entry = kernel.asm["ptx"].split(".entry")[1].split(")")[0]
        codes = ["i" if "32 " in line else "q" for line in entry.splitlines() if ".param" in line]
        pointers = (ctypes.c_void_p * len(codes)).from_address(parameters)
        values = [
            struct.unpack(code, ctypes.string_at(at, struct.calcsize(code)))[0]
            for code, at in zip(codes, pointers, strict=True)
        ]
        starts_early = bool(config.attribute_count) and (config.attributes[0].id, config.attributes[0].value[0]) == (
            6,
            1,
        )
        assert (config.stream, tuple(config.block)) == (STREAM, (32 * kernel.metadata.num_warps, 1, 1))
        assert (config.shared_bytes, starts_early) == (kernel.metadata.shared, kernel.metadata.launch_pdl)
        self.launches.append(SimpleNamespace(name=kernel.name, grid=tuple(config.grid), values=values))
        return 0


class Unloaded(Compiler):
    def __init__(self, driver):
        super().__init__()
        self.driver = lambda: driver

    def load(self, compiled, step):
        compiled.function = len(self.driver().kernels)
        self.driver().kernels.append(compiled)
        return has_plain_launch(compiled, step)


@pytest.fixture
def driver():
    driver, gpu = NotingDriver(), GPUS["H100"]
    with (
        mock.patch.object(cross.triton.runtime.driver, "_active", cross.Driver(gpu)),
        changed(gpu_of=lambda _: gpu, runs_kernels=lambda _: True, compiler=Unloaded(driver)),
    ):
        yield driver


def as_triton_passes(value):
    """An integer of one is a constant, unless it describes a tensor map."""
    if isinstance(value, tuple):
        return [number for part in value for number in as_triton_passes(part)]
    if hasattr(value, "block_shape"):
        return [value.base.data_ptr(), *value.shape, *value.strides]
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    if isinstance(value, float):
        return struct.unpack("i", struct.pack("f", value))
    return [value] if isinstance(value, int) and value != 1 else []


@pytest.mark.parametrize("family", ["hopper", "blackwell"])
def test_the_driver_gets_what_triton_would_give_it(family, driver, monkeypatch):
    def noting(plan, example, compiler):
        buffers = {buffer: torch.empty(buffer.shape, dtype=buffer.dtype) for buffer in plan.lifetimes}
        named = example.bindings() | {buffer.name: tensor for buffer, tensor in buffers.items()}
        for step in (step for step in plan.steps if isinstance(step, KernelStep)):
            declared = pkgutil.resolve_name(step.kernel).params
            args = [
                value_of(arg, named) for arg, param in zip(step.args, declared, strict=True) if not param.is_constexpr
            ]
            expected.append(SimpleNamespace(name=step.name, grid=step.grid, values=[*as_triton_passes((*args,)), 0, 0]))
        described.extend(plan.bindings(Descriptor))
        driver.empty_strided = mock.Mock(side_effect=buffers.values())
        return executor.executable(plan, example, compiler)

    expected, described = [], []
    monkeypatch.setattr(dispatch, "executable", noting)
    q, k, v = qkv(1024, heads=16, size=64, dtype=torch.float16)
    program, extras = FORMS["bias"](q, k)
    compiled = torch.compile(lambda *args: program(*args, *extras), backend=Recording())
    with forcing(of(family)):
        gradients(compiled, (q, k, v)) if family == "hopper" else compiled(q, k, v)
    assert driver.launches == expected and f"fuseattn_{family}_prefill" in [launch.name for launch in expected]
    assert len(described) >= (10 if family == "hopper" else 2)


def test_a_shortcut_follows_new_tensors_and_a_growing_cache(driver):
    fused, arguments = fused_for_any_length(FORMS["bias"], dtype=torch.float16)
    with mock.patch.object(dispatch.Dispatcher, "run", autospec=True, side_effect=dispatch.Dispatcher.run) as run:
        for keys in (17, 17, 19, 19, 17):
            args = arguments(1, keys)
            driver.launches.clear()
            out = fused(*args)
            passed = [value for launch in driver.launches for value in launch.values]
            assert {keys, out.data_ptr(), *(tensor.data_ptr() for tensor in args)} <= set(passed)
            assert 36 - keys not in passed
    assert run.call_count == 2 and len(dispatch.current().prepared) == 1


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x)


def under_deterministic_algorithms(call):
    torch.use_deterministic_algorithms(True)
    try:
        call()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("change", ["nothing", "alignment", "strides", "thread", "device", "determinism"])
def test_only_the_same_call_takes_a_shortcut(change, driver):
    args, backend = qkv(1, 40, dtype=torch.float16), Recording()
    torch.compile(attend, backend=backend)(*args)
    q, k, v = args
    (graph,) = backend.graphs

    def call(k=k):
        graph(*({"q": q, "k": k, "v": v}[node.name.strip("l_")] for node in graph.graph.find_nodes(op="placeholder")))

    again = {
        "nothing": call,
        "alignment": lambda: call(misaligned(k)),
        "strides": lambda: call(k.transpose(1, 2).contiguous().transpose(1, 2)),
        "thread": lambda: ThreadPoolExecutor(1).submit(call).result(),
        "device": lambda: (setattr(driver, "device", 1), call()),
        "determinism": lambda: under_deterministic_algorithms(call),
    }
    with mock.patch.object(dispatch.Dispatcher, "run") as run:
        again[change]()
    assert run.called == (change != "nothing")


@pytest.mark.parametrize("directly", [True, False])
def test_a_buffer_lives_from_its_first_step_to_its_last(directly, driver):
    out = torch.empty(100)
    call = SimpleNamespace(device=out.device, bindings=lambda: {"out": out})
    plan = PlanBuilder(call.bindings())
    total = plan.zeros("total", (100,), torch.float32)
    for number in (1, 2, 3):
        part = plan.buffer("part", (100,), torch.float16)
        plan.run(torch.Tensor.fill_, part, number)
        plan.run(torch.Tensor.add_, total, part)
    plan.run(torch.Tensor.copy_, plan.given("out"), total)
    if directly:
        DirectLaunch(plan.finish(), [], driver, out.device)(call)
    else:
        with mock.patch.object(torch, "empty", lambda shape, dtype, device: driver.empty_strided(shape, (1,), dtype)):
            executor._step_by_step(plan.finish(), [], call)
    assert out.tolist() == [6] * 100
    assert driver.most_alive == 2 and plan.finish().workspace_bytes == 600


def test_inductor_calls_past_the_dispatcher_unless_a_profiler_is_on():
    compiled, args = torch.compile(attend, backend="fuseattn"), qkv()
    _, sources = run_and_get_code(gradients, compiled, args)
    calls = re.findall(r"= torch\.ops\.fuseattn\.(\w+)\.default([.\w]*)\(", "".join(sources))
    assert calls == [("attention_forward", ".at_call_site"), ("attention_backward", ".at_call_site")]
    with torch.profiler.profile() as profile:
        gradients(compiled, args)
    assert {"fuseattn::attention_forward", "fuseattn::attention_backward"} <= {event.name for event in profile.events()}


def launched_by(driver, call, *args):
    """The call's result, and all that it passed to the driver."""
    driver.launches.clear()
    return call(*args), {value for launch in driver.launches for value in launch.values}


@pytest.fixture
def served():
    """The calls from generated code that went by their tensors' layouts."""
    with mock.patch.object(call_sites, "serve", wraps=call_sites.serve) as serve:
        yield serve


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_site_follows_the_buffers_of_its_views(dynamic, driver, served):
    def program(packed, start):
        q, k, v = packed[start:].unflatten(1, (3, 2, 16)).permute(1, 2, 0, 3)
        return attend(q, k, v)

    compiled = torch.compile(program, backend="fuseattn", dynamic=dynamic)
    for length, start in [(40, 8)] * 4 + [(56, 8), (40, 16)] * 3:
        packed = torch.empty(length + start, 96, dtype=torch.float16)
        out, passed = launched_by(driver, compiled, packed, start)
        assert {length, out.data_ptr(), *(packed[start, first:].data_ptr() for first in (0, 32, 64))} <= passed
    assert served.call_count == 6  # twice for each length and start


def test_arguments_that_were_one_tensor_may_become_two(driver, served):
    backend, (q, k, v) = Recording(), (x[:, :, None] for x in qkv(dtype=torch.float16))
    torch.compile(attend, backend=backend)(q, k, v)
    call, spec = torch.ops.fuseattn.attention.default.at_call_site, backend.calls("attention")[0].args[5]
    for operands in [(q, q, q)] * 3 + [(q, k, v)]:
        _, passed = launched_by(driver, call, "site", operands, lambda x=operands: (*x, [], [], spec))
        assert {x.data_ptr() for x in operands} <= passed
    assert served.call_count == 2


def test_a_call_site_notices_another_alignment_or_device(driver, served):
    backend, (q, k, v) = Recording(), (x[:, :, None] for x in qkv(dtype=torch.float16))
    torch.compile(attend, backend=backend)(q, k, v)
    spec = backend.calls("attention")[0].args[5]

    def is_served(*operands):
        served.reset_mock()
        torch.ops.fuseattn.attention.default.at_call_site("site", operands, lambda: (*operands, [], [], spec))
        return served.called

    assert [is_served(q, k, v) for _ in range(3)] == [True, True, False]
    assert is_served(q, misaligned(k), v) and is_served(q, k, v) and not is_served(q, k, v)
    driver.device = 1
    assert is_served(q, k, v)


def test_a_call_site_whose_plan_gives_a_view_to_torch_makes_it_each_time(driver, served):
    compiled = torch.compile(lambda q, k, v: attend(q, k[..., 1:65], v), backend="fuseattn")
    q, _, v = qkv(1024, heads=16, size=64, dtype=torch.float16)
    with forcing(of("hopper")):
        for _ in range(5):
            served.reset_mock()
            compiled(q, q.new_empty(2, 16, 1024, 72), v)
    assert served.called


def test_layers_share_a_call_site_in_both_passes(driver, served):
    def layers(q, k, v):
        for _ in range(6):
            q = attend(q, k, v)
        return q

    compiled, args = torch.compile(layers, backend="fuseattn"), qkv(dtype=torch.float16)
    gradients(compiled, args)  # torch watches a graph's first call
    served.reset_mock()
    gradients(compiled, args)
    assert served.call_count < 12
    gradients(compiled, args)
    served.reset_mock()
    (_, found), passed = launched_by(driver, gradients, compiled, args)
    assert not served.called and found[0].data_ptr() in passed


@pytest.mark.filterwarnings("ignore::fuseattn.FallbackWarning")
@pytest.mark.parametrize("builds", [True, False])
def test_no_way_to_a_launch_leaves_a_tensor_to_the_garbage_collector(builds, driver, monkeypatch, request):
    """Under `reduce-overhead`, torch fails on one that outlives the graph which it is recording."""
    monkeypatch.setattr(logging.getLogger("fuseattn"), "propagate", False)  # pytest would keep the tracebacks
    compiled = torch.compile(FORMS["causal"](None, None)[0], backend="fuseattn")
    gradients(compiled, qkv(dtype=torch.float16))
    compiler = dispatch.current().compiler if builds else SimpleNamespace(built=lambda *_: 1 / 0)
    gc.disable()
    request.addfinalizer(gc.enable)
    with changed(compiler=compiler):
        for _ in range(4):
            args = qkv(dtype=torch.float16)
            storages = [StorageWeakRef(x.untyped_storage()) for x in args]
            gradients(compiled, args)
            del args
            assert all(storage.expired() for storage in storages)
