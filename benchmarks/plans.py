"""Takes a workload apart, so that its attention can run by plans that the cost model did not choose."""

from dataclasses import dataclass, replace

import timing
import torch

import fuseattn
from fuseattn.cost.gpus import Gpu
from fuseattn.cost.problem import Problem
from fuseattn.kernels.call import Call
from fuseattn.kernels.devices import gpu_of
from fuseattn.kernels.problems import problem_of
from fuseattn.report.sites import Site
from fuseattn.runtime import dispatch
from fuseattn.runtime.compiler import Compiler
from fuseattn.runtime.executor import executable
from fuseattn.runtime.families import ranked


@dataclass
class Attention:
    site: Site
    calls: list[Call]  # one for each set of inputs
    problem: Problem
    gpu: Gpu

    def plans(self, variant=None):
        return ranked(self.problem, self.gpu, variant)

    def graph(self, plan):
        launch = executable(plan.launch_plan(self.calls[0], self.gpu), self.calls[0], Compiler())
        launch(self.calls[0])
        return timing.captured(launch, [(call,) for call in self.calls])


def configured(plan, **changes):
    return replace(plan, config=replace(plan.config, **changes))


@torch.no_grad()
def fused(work, inputs):
    """The workload as a function with nothing but the fused operators left, and its site."""
    found, calls = [], []

    class Noting(dispatch.Dispatcher):
        def run(self, call):
            calls.append(call)
            super().run(call)

    def backend(graph, example_inputs):
        module, report = fuseattn.fuse(graph, example_inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        found.extend(report.sites)
        return module

    torch.compiler.reset()
    function = torch.compile(work.plain, backend=backend, dynamic=False, fullgraph=True)
    with dispatch.using(Noting()):
        function(*inputs)
    return function, found[0], calls[-1]


def attention_of(work):
    sets = work.input_sets()
    _, site, call = fused(work, sets[0])
    calls = [call, *(replace(call, q=call.q.clone(), k=call.k.clone(), v=call.v.clone()) for _ in sets[1:])]
    return Attention(site, calls, problem_of(call), gpu_of(call.q.device))
