"""The Triton back end has text for every operation of the IR."""

import re
from dataclasses import astuple

from fuseattn.ir.table import OPS
from fuseattn.kernels.codegen.op_text import OP_TEXT


def test_every_op_has_text_that_uses_all_its_arguments():
    assert OP_TEXT.keys() == OPS.keys()
    for name, op in OPS.items():
        for text in filter(None, astuple(OP_TEXT[name])):
            assert {int(n) for n in re.findall(r"\{(\d)\}", text)} == set(range(len(op.takes))), name
