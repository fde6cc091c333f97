"""What earlier releases saved still loads, and gives eager's results and gradients."""

import re
from pathlib import Path

import pytest
import torch

from support import assert_gradients_like_eager, assert_like_eager

from .programs import PROGRAMS

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.pt2")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_program(path):
    program, saved = PROGRAMS[path.stem], torch.export.load(path)
    texts = [arg for node in saved.graph.nodes for arg in node.args if isinstance(arg, str)]
    assert set(program.holds) & set(re.findall(r"\w+", " ".join(texts)))
    args = program.arguments()
    if program.trains:
        assert_gradients_like_eager(saved.module(), program.function, args)
    else:
        args = (args[0], *(x[:, :, :7] for x in args[1:])) if program.dynamic_keys else args
        assert_like_eager(saved.module()(*args), program.function, args)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/schemas.txt")), ids=lambda path: path.parent.name)
def test_the_operators_take_what_they_took(path):
    for old in map(torch._C.parse_schema, path.read_text().splitlines()):
        ours = getattr(torch.ops.fuseattn, old.name.split("::")[1]).default._schema
        assert ours.is_backward_compatible_with(old), old.name
