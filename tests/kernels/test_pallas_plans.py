"""What the TPU back end does without JAX."""

import re
import subprocess
import sys

import pytest

from fuseattn.cost.describe import describe
from fuseattn.cost.gpus import TPUS
from fuseattn.ir.policy import Policy
from fuseattn.ir.table import OPS
from fuseattn.ir.text import parse_spec
from fuseattn.kernels.pallas.op_text import OP_TEXT
from fuseattn.runtime.families import ranked

DENSE = parse_spec(
    "version = 2; v0 = mul.f32 score 0.125; v1 = div.f32 1.0 row_sum; v2 = mul.f32 weighted v1; "
    "score = v0; output = v2; dtype = bf16; layout = 0 1 2 3 4"
)


def problem_of(queries, keys, size=128, heads=8):
    return describe(DENSE, Policy(), (1, heads, 4, queries, size), (1, heads, 1, keys, size), 2, [])


def test_every_op_has_text_that_uses_all_its_arguments():
    assert OP_TEXT.keys() == OPS.keys()
    for name, op in OPS.items():
        assert {int(n) for n in re.findall(r"\{(\d)\}", OP_TEXT[name])} == set(range(len(op.takes))), name


@pytest.mark.parametrize("tpu", TPUS.values(), ids=TPUS)
@pytest.mark.parametrize("variant", ["prefill", "decode", "backward"])
@pytest.mark.parametrize("size", [64, 128, 512])
def test_tiles_fill_the_matrix_unit_and_fit_vmem(tpu, variant, size):
    problem = problem_of(8192, 8192, size)
    plans = ranked(problem, tpu, variant)
    assert plans and all(plan.family.name.startswith("pallas") for plan in plans)
    for config in (plan.config for plan in plans):
        assert config.rows % tpu.matrix_unit == config.keys % tpu.matrix_unit == 0
        assert config.vmem_bytes(problem) <= tpu.shared_bytes


@pytest.mark.parametrize("name, splits", [("v5p", 2), ("v6e", 1)])
def test_one_head_decodes_on_every_core(name, splits):
    config = ranked(problem_of(1, 65536, heads=1), TPUS[name])[0].config
    assert (config.variant, config.packed, config.splits) == ("decode", True, splits)


def test_importing_the_package_imports_no_jax():
    check = "import sys, fuseattn; sys.exit(bool({'jax', 'torchax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
