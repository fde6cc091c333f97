"""The report's work does not grow with the sequence."""

from math import inf

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuseattn.integration.explain import survey
from fuseattn.report import tile_map
from fuseattn.report.details import tiling_of
from support import positions, scores

LENGTH = 2**24
MASKS = {
    "causal": (lambda i, j: j <= i, 0.5, 0.01),
    "narrow window": (lambda i, j: (j <= i) & (i - j <= 1024), 1024 / LENGTH, 0.25),
    "window and sinks": (lambda i, j: (j <= i) & ((i - j < 2**16) | (j < 4)), 2**16 / LENGTH, 0.1),
    "scanned row by row": (lambda i, j: (i // 768 ^ j // 768) % 4 == 0, 0.25, 0.1),
}


@pytest.mark.parametrize(("visible", "visited", "tolerance"), MASKS.values(), ids=MASKS)
def test_tiles_are_counted_in_bounded_memory(visible, visited, tolerance, monkeypatch):
    def program(x):
        return scores(x, x).masked_fill(~visible(*positions(x, x)), -inf).softmax(-1) @ x

    sizes = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    (finding,) = survey(program, [torch.zeros(64, dtype=torch.bfloat16).expand(1, 1, LENGTH, 64)], {})
    assert 1 - finding.site.tiles_skipped == pytest.approx(visited, rel=tolerance)
    monkeypatch.setattr(tile_map, "outside_modes", Noting)
    tile_map.tile_map.__wrapped__(tiling_of(finding.fusion))
    assert 0 < max(sizes) <= LENGTH // 4
