"""The stress suite reaches every kernel. This needs no GPU, so a new kernel cannot be left out unseen."""

import re
from pathlib import Path

import torch

import fuseattn

from .cases import GROUPS
from .test_stress import results_of


def launch_on_the_cpu(case):
    program, args = case.build("cpu")
    compiled = torch.compile(program, backend=case.backend(), dynamic=False)
    with case.planned():
        results_of(compiled, case, args, torch.empty(args[0].shape[:3].numel() * case.sizes[1]))


def test_every_kernel_is_launched(launches):
    sources = (path.read_text() for path in Path(fuseattn.__file__).parent.rglob("*.py"))
    missing = {name for source in sources for name in re.findall(r"^def (fuseattn_\w+)\(", source, re.MULTILINE)}
    assert "fuseattn_hopper_prefill" in missing
    for cases in GROUPS.values():
        for case in (cases[0], cases[-1]):
            torch.compiler.reset()
            launch_on_the_cpu(case)
    assert missing - {launch.name for launch in launches} == set()
