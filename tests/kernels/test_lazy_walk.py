"""Lazy walks and the cubic: on a GPU, or in Triton's interpreter when test_interpreter.py starts this file."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from dispatchers import forcing, of
from forms import FORMS, NO_SOFTMAX, attention
from fuseattn.kernels.devices import INTERPRETING
from support import assert_fuses, qkv

triton = pytest.importorskip("triton")
tl = triton.language
from fuseattn.kernels.blackwell import kernel as blackwell  # noqa: E402
from fuseattn.kernels.blackwell.polynomial import cubic_exp2  # noqa: E402
from fuseattn.kernels.portable.prefill import kernel as portable  # noqa: E402
from fuseattn.runtime.dispatch import _launching_on  # noqa: E402

DEVICE = torch.device("cpu" if INTERPRETING else "cuda:0")
LAZY = [("blackwell", {"lazy": True, "polynomial": True}), ("portable", {"lazy": True})]
pytestmark = [] if INTERPRETING else [pytest.mark.gpu]


def operands(queries=100, keys=301, **sizes):
    return qkv(queries, keys, batch=1, heads=2, kv_heads=1, dtype=torch.float16, device=DEVICE, **sizes)


def steps_taken(family, program, *args, **config):
    """By each tile of queries. Only the interpreter can count them."""
    module, load = {"blackwell": (blackwell, "_fetch"), "portable": (portable, "_load_tile")}[family]
    counter = mock.Mock(wraps=getattr(module, load))
    with (
        mock.patch.object(module, load, counter) if INTERPRETING else contextlib.nullcontext(),
        forcing(of(family), keys=64, **config, **({"rows": 128} if family == "portable" else {})) as launched,
    ):
        assert_fuses(program, *args)
    if not launched:
        pytest.skip("needs TMA")
    return counter.call_count // 4 if INTERPRETING else mock.ANY  # K and V, of two heads


@triton.jit
def powers(x, out, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), cubic_exp2(tl.load(x + tl.arange(0, SIZE))))


def test_the_cubic():
    exact = torch.tensor([-math.inf, -3e38, -200, -126, -1, 0, 1, 127, 128, 3e38, math.inf, math.nan])
    x = torch.cat([exact, torch.linspace(-120, 120, 4096 - len(exact))]).to(DEVICE)
    with _launching_on(DEVICE):
        powers[(1,)](x, out := torch.empty_like(x), len(x))
    torch.testing.assert_close(out[: len(exact)].cpu(), exact.exp2(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(out[len(exact) :], x[len(exact) :].exp2(), rtol=1.1e-4, atol=0)


@pytest.mark.parametrize("family, config", [*LAZY, ("blackwell", {"polynomial": True}), ("blackwell", {"lazy": True})])
def test_ordinary_scores_take_one_walk(family, config):
    """The last tile of keys, which comes first, is hidden from the first rows."""
    q, k, v = operands(size=40, value_size=24)
    assert steps_taken(family, FORMS["causal"](q, k)[0], q, k, v, **config) == 5


@pytest.mark.parametrize(
    "modify",
    [
        lambda s, i, j: s - 0.5 * j,
        lambda s, i, j: (s - 40).masked_fill(j > i, -math.inf),
        lambda s, i, j: s.masked_fill((j > i) | (i == 210), -math.inf),
        lambda s, i, j: s.masked_fill((j > i) | (i == 210), torch.finfo(s.dtype).min),
        lambda s, i, j: s + torch.where((j == 3) & (i == 210), math.nan, 0.0).to(s.dtype),
    ],
    ids=["overflow", "underflow", "empty row", "row behind a finite mask", "nan"],
)
@pytest.mark.parametrize("family, config", LAZY)
def test_a_lazy_walk_that_loses_precision_is_made_again(modify, family, config):
    assert steps_taken(family, attention(modify), *operands(), **config) == 10


def test_blackwell_takes_weights_with_no_softmax():
    q, k, v = operands()
    program, extras = NO_SOFTMAX["padded_silu"](q, k)
    assert steps_taken("blackwell", program, q, k, v, *extras) == 5
