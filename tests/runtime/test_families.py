"""The registry of families, the switch that forces one, and their plans as data."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

from dispatchers import changed, forcing, of
from forms import FORMS, attend
from fuseattn.cost.gpus import GPUS
from fuseattn.cost.problem import Problem, RowWork
from fuseattn.integration.explain import survey
from fuseattn.kernels.launch_plan import Constants, KernelStep
from fuseattn.report.planned import planned
from fuseattn.runtime.bindings import value_of
from fuseattn.runtime.families import of_families, ranked
from support import Recording, gradients, qkv


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def main_kernels(launches):
    return [launch.name for launch in launches if launch.name.endswith(("prefill", "decode", "keys", "backward"))]


@pytest.mark.parametrize(
    "names, kernels",
    [
        (["hopper"], ["hopper_prefill", "hopper_backward"]),
        (["portable"], ["prefill", "backward_keys"]),
        (["decode"], ["decode", "hopper_backward"]),
        (["latent"], ["hopper_prefill", "hopper_backward"]),
    ],
)
def test_a_forced_family_runs_whatever_it_takes_in_both_directions(names, kernels, launches):
    with changed(select=of_families(names)):
        gradients(torch.compile(attend, backend=Recording()), qkv(1024, heads=16, size=64, dtype=torch.float16))
    assert main_kernels(launches) == [f"fuseattn_{name}" for name in kernels]


def test_the_environment_forces_a_family_and_a_report_needs_no_triton():
    code = """if True:
        import sys
        sys.modules["triton"] = None
        import torch
        from fuseattn.integration.explain import survey
        from fuseattn.report.listings import kernel_source
        x = torch.empty(4, 16, 2048, 64, dtype=torch.float16, device="meta")
        (finding,) = survey(lambda x: (x @ x.mT).softmax(-1) @ x, [x], {})
        print(kernel_source(finding.fusion))
    """
    assert run_python(code, FUSEATTN_FAMILY="portable, decode").stdout.startswith("# Generated for the portable kernel")


def test_an_unknown_family():
    with pytest.raises(
        ValueError, match="unknown kernel family 'hoper'; the families are hopper, fp8, blackwell, portable"
    ):
        of_families(["hoper"])


@pytest.mark.parametrize(
    "form, sizes",
    [
        ("causal", {"queries": 2048, "size": 64}),
        ("log_buckets", {"queries": 2048, "size": 36}),
        ("bias", {"queries": 1024, "size": 128}),
        ("documents", {"queries": 1024, "size": 64}),
        ("padded_with_lowest", {"queries": 1, "keys": 9000, "size": 80}),
    ],
)
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.mT.contiguous().mT], ids=["rows", "columns"])
def test_the_report_reads_the_plan_that_runs(form, sizes, layout, launches):
    q, k, v = qkv(**sizes, heads=8, kv_heads=2, dtype=torch.float16)
    program, extras = FORMS[form](q, k)
    args = q, layout(k), v, *extras
    (finding,) = survey(program, args, {}, GPUS["H100"])
    reported = planned(finding.fusion).launch_plan
    torch.compile(program, backend=Recording(), dynamic=False)(*args)
    kernels = [step for step in reported.steps if isinstance(step, KernelStep)]
    launched = [(launch.name, launch.grid) for launch in launches[-len(kernels) :]]
    assert launched == [(step.name, step.grid) for step in kernels]
    for launch, step in zip(launches[-len(kernels) :], kernels, strict=True):
        assert not isinstance(step.args[-1], Constants) or launch.args[-1] == value_of(step.args[-1], {})
    assert pickle.loads(pickle.dumps(reported)) == reported


def test_a_forced_plan_shows_in_the_report():
    args = qkv(1, 9000, dtype=torch.float16)
    peaks = []
    for splits in (2, 10):
        with forcing(of("decode"), splits=splits):
            (finding,) = survey(attend, args, {})
        peaks.append(finding.site.peak_bytes_after)
    assert peaks[1] - peaks[0] == 8 * 6 * (16 + 2) * 4  # a partial state for each further split of each row


def test_a_wide_head_whose_operands_were_absorbed_for_few_queries_keeps_a_kernel_for_many():
    problem = Problem(8, 4, 4096, 4096, 512, 512, 2, on_queries=RowWork(operations=1))
    assert ranked(problem, GPUS["H100"])[0].family.name == "decode"
