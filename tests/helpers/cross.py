"""Compiles the kernels for a GPU that is not there."""

import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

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
