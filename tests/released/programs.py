"""Programs that each release fuses and saves, so that later ones can be held to loading them.

When a release changes a stored format, `python tests/released/programs.py tests/released/COMMIT` writes its folder.
"""

import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

import fuseattn
from fuseattn.runtime.dispatch import Dispatcher, using


class Program(NamedTuple):
    function: object
    shapes: tuple  # of its arguments
    options: dict | None = None
    trains: bool = False
    dynamic_keys: bool = False
    holds: tuple = ()  # words of the stored text, which show that it exercises what it is meant to

    def arguments(self):
        generator = torch.Generator().manual_seed(0)
        return tuple(torch.randn(shape, generator=generator).requires_grad_(self.trains) for shape in self.shapes)


def plain(q, k, v):
    return (q @ k.mT / 2).softmax(-1) @ v


def padded(q, k, v, marks):
    return (q @ k.mT).masked_fill(marks[:, None, None] > 1, -math.inf).softmax(-1) @ v


def partly_detached(q, k, v, bias):
    scores = q @ k.mT
    return (scores + (scores.detach() * bias).tanh()).softmax(-1) @ v


def dropped(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 1e-7) @ v


_QKV, _LONG = ((1, 2, 5, 4), (1, 2, 9, 4), (1, 2, 9, 4)), ((1, 1, 3, 2), (1, 1, 520, 2), (1, 1, 520, 2))
PROGRAMS = {
    "options": Program(plain, _QKV, {"variant": "decode", "batch_invariant": True}, holds=("batch_invariant",)),
    "fp8": Program(plain, _QKV, {"fp8_prefill": True}, holds=("fp8",)),
    "growing_cache": Program(plain, _QKV, dynamic_keys=True, holds=("grows", "dynamic_kv_len")),
    "scheduled": Program(padded, (*_LONG, (1, 520)), holds=("mask",)),
    "partly_detached": Program(partly_detached, (*_QKV, (2, 1, 9)), trains=True, holds=("frozen", "stop_gradient")),
    "dropout": Program(dropped, _QKV, trains=True, holds=("kept", "dropout_mask")),
}


def save(program, path):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return program.function(*args)

    args, keys = program.arguments(), {2: torch.export.Dim.AUTO}
    dynamic = ((None, keys, keys),) if program.dynamic_keys else None
    module = torch.export.export(Model(), args, dynamic_shapes=dynamic).module()
    with using(Dispatcher(runs_kernels=lambda _: True)):  # as for a GPU
        fused, _ = fuseattn.fuse(module, args, strict=True, **program.options or {})
    exported = torch.export.export(fused, args, dynamic_shapes=dynamic and dynamic[0])
    for node in exported.graph.nodes:
        for name in ("stack_trace", "from_node", "nn_module_stack"):
            node.meta.pop(name, None)
    exported.example_inputs = None
    torch.export.save(exported, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, program in PROGRAMS.items():
        save(program, folder / f"{name}.pt2")
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fuseattn::"))
    schemas = (getattr(torch.ops.fuseattn, name.split("::")[1]).default._schema for name in sorted(names))
    (folder / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas))
