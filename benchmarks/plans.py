"""Takes a workload apart, so that its attention can run by plans that the cost model did not choose."""

from dataclasses import dataclass, replace
from unittest import mock

import timing
import torch

import fuseattn
from fuseattn.cost.gpus import Gpu
from fuseattn.cost.problem import Problem
from fuseattn.kernels import dispatch
from fuseattn.kernels.call import Call
from fuseattn.kernels.devices import gpu_of
from fuseattn.ops import attention as ops
from fuseattn.report.sites import Site


@dataclass
class Attention:
    site: Site
    calls: list[Call]  # one for each set of inputs
    problem: Problem
    gpu: Gpu

    def graph(self, plan):
        launch = dispatch.prepare(self.calls[0], plan, self.gpu)
        launch(self.calls[0])
        return timing.captured(launch, [(call,) for call in self.calls])


@torch.no_grad()
def fused(work, inputs):
    """The workload as a function with nothing but the fused operators left, and its site."""
    found = []

    def backend(graph, example_inputs):
        module, report = fuseattn.fuse(graph, example_inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        found.extend(report.sites)
        return module

    torch.compiler.reset()
    function = torch.compile(work.plain, backend=backend, dynamic=False, fullgraph=True)
    with mock.patch.object(ops, "run_attention") as attention:
        function(*inputs)
    return function, found[0], attention.call_args.args[0]


def attention_of(work):
    sets = work.input_sets()
    _, site, call = fused(work, sets[0])
    calls = [call, *(replace(call, q=call.q.clone(), k=call.k.clone(), v=call.v.clone()) for _ in sets[1:])]
    return Attention(site, calls, dispatch.problem_of(call), gpu_of(call.q.device))
