"""Compiles the kernels for a GPU that is not there."""

import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend

from dispatchers import unlaunched
from fuseattn.runtime.compiler import Compiler
from support import Recording


class Driver:
    def __init__(self, gpu):
        self.architecture = gpu.capability[0] * 10 + gpu.capability[1]

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def kernels_of(program, args, gpu, **options):
    """The kernels that the program would launch on this GPU, compiled but not run. Backward ones too, if it trains."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", Driver(gpu)),
        unlaunched(gpu, build=Compiler().compile) as launches,
    ):
        result = torch.compile(program, backend=Recording(**options), dynamic=False)(*args)
        if getattr(result, "requires_grad", False):
            result.backward(torch.empty_like(result))
    return [launch.kernel for launch in launches]


def _dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", _dump(kernel, "-res-usage"))[1])


def instructions(kernel):
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ;", _dump(kernel, "-sass"))


def scratch_users(kernel):
    """The first partition's operations to which Triton gives shared memory of their own."""
    ir.load_dialects(context := ir.context())
    make_backend(kernel.metadata.target).load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(kernel.asm["ttgir"])
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(passes := ir.pass_manager(context), 90, 87)
    passes.run(module, "allocate")
    first = re.search(r"default \{(.*?)ttg\.warp_yield", str(module), re.DOTALL)[1]
    assert "warp_group_dot" in first and "allocation.offset" in str(module)
    return [line for line in first.splitlines() if "allocation.offset" in line]
