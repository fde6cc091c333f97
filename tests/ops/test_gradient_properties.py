"""Random score expressions over learned tensors, in random layouts, give eager's gradients."""

from math import inf

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support import assert_trains

from ..passes.test_properties import CONDITIONS, MATMULS, REPEATS, SOFTMAXES, names

# Each reads one learned tensor, shaped (heads, 2 * queries + 1, queries + keys).
READS = {
    "number": lambda x, i, j: x[0, 0, 0],
    "heads": lambda x, i, j: x[:, :1, :1],
    "queries": lambda x, i, j: x[:, : len(i), -1:],
    "keys": lambda x, i, j: x[0, 1, -len(j) :],
    "matrix": lambda x, i, j: x[:, 1::2, : len(j)],
    "flipped": lambda x, i, j: x[-1, : len(i), : len(j)].flip(1),
    "distance": lambda x, i, j: x[:, 0, (j - i).clamp(-1, 1) + 1],
    "overlapping": lambda x, i, j: x[0, 0, i + j],
    "detached": lambda x, i, j: x[:, : len(i), : len(j)].detach(),
}
STEPS = {
    "bias": lambda s, term, hide: s + term,
    "gain": lambda s, term, hide: s * term.sigmoid(),
    "cap": lambda s, term, hide: (s / (term.abs() + 1)).tanh() * 2,
    "floor": lambda s, term, hide: torch.maximum(s, term),
    "fill": lambda s, term, hide: torch.where(hide, term, s),
    "root": lambda s, term, hide: s - F.relu(s - term).sqrt(),
    "straight through": lambda s, term, hide: s + (s.sin() * term - s).detach(),
}
MASKS = {
    "none": lambda s, hide: s,
    "infinite": lambda s, hide: s.masked_fill(hide & ~hide.all(-1, keepdim=True), -inf),
    "lowest": lambda s, hide: s.masked_fill(hide, torch.finfo(torch.float32).min),
}


@st.composite
def programs(draw):
    batch, heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    queries, keys, size = draw(st.integers(1, 6)), draw(st.integers(2, 6)), draw(st.integers(2, 4))
    shapes = [(batch, heads * group, queries, size), *[(batch, heads, keys, n) for n in (size, size + 1)]]
    shapes.append((heads * group, 2 * queries + 1, queries + keys))
    layouts = [draw(st.permutations(range(len(shape)))) for shape in shapes]
    steps = draw(st.lists(st.tuples(names(STEPS), names(READS), names(CONDITIONS)), min_size=1, max_size=3))
    matmul, repeat, softmax, mask = (table[draw(names(table))] for table in (MATMULS, REPEATS, SOFTMAXES, MASKS))
    gives_statistic = draw(st.booleans())

    def program(q, k, v, learned, ids):
        s, i, j = matmul(q, repeat(k, group).mT), torch.arange(queries)[:, None], torch.arange(keys)
        for step, read, condition in steps:
            hide = CONDITIONS[condition](i, j, ids)
            s = STEPS[step](s, READS[read](learned, i, j), hide)
        s = mask(s, hide)
        out = matmul(softmax(s, 3), repeat(v, group))
        return (out, s.logsumexp(3)) if gives_statistic else out

    torch.manual_seed(0)
    tensors = [torch.empty_permuted(shape, layout).normal_() for shape, layout in zip(shapes, layouts, strict=True)]
    return program, *tensors, torch.randint(3, (batch, keys))


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(programs())
def test_gradients_are_eagers(case):
    torch.compiler.reset()
    assert_trains(*case)
