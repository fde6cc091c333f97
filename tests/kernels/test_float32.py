"""float32 in bfloat16 pieces: on a GPU, or in Triton's interpreter as test_interpreter.py runs it."""

import math

import pytest
import torch
import torch.nn.functional as F

from fuseattn.kernels.call import Call
from fuseattn.kernels.devices import INTERPRETING
from support import qkv

from .test_gradient_accuracy import DEVICE, errors, fused_errors, on_a_gpu

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
triton = pytest.importorskip("triton")
tl = triton.language
bf16x6 = pytest.importorskip("fuseattn.kernels.common.bf16x6")
matmul = pytest.importorskip("fuseattn.kernels.common.matmul")
wide_rows = pytest.importorskip("fuseattn.kernels.common.wide_rows")
LARGEST = torch.finfo(torch.float32).max


@triton.jit
def _rounded(x):
    bits = x.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _split_in_float32(x):
    high = _rounded(x)
    middle = _rounded(x - high)
    return bf16x6.Pieces(high, middle, _rounded(x - high - middle))


@pytest.fixture(autouse=True)
def in_pieces(monkeypatch, dispatcher):
    """The interpreter runs no PTX, and cannot multiply bfloat16."""
    if INTERPRETING:
        monkeypatch.setattr(Call, "precision", "bf16x6")
        monkeypatch.setattr(bf16x6, "split", _split_in_float32)


@triton.jit
def _store_pieces(x, pieces, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    high, middle, low = bf16x6.split(tl.load(x + at))
    tl.store(pieces + at, high)
    tl.store(pieces + SIZE + at, middle)
    tl.store(pieces + 2 * SIZE + at, low)


@triton.jit
def _both_ways(q, k, products, mirrored, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    q, k = tl.load(q + at), tl.load(k + at)
    tl.store(products + at, matmul.dot_products(q, k, None, "bf16x6"))
    tl.store(mirrored + at, matmul.dot_products(k, q, None, "bf16x6", MIRRORED=True))


def both_ways(q, k):
    products, mirrored = torch.empty_like(q), torch.empty_like(q)
    _both_ways[(1,)](q, k, products, mirrored, len(q))
    return products, mirrored.T


@on_a_gpu
def test_the_pieces_add_up_exactly():
    x = torch.randn(4096, device=DEVICE) * torch.logspace(-25, 37, 4096, device=DEVICE)
    x[:6] = torch.tensor([0.0, LARGEST, -LARGEST, math.inf, -math.inf, math.nan])
    pieces = torch.empty(3, len(x), device=DEVICE)
    _store_pieces[(1,)](x, pieces, len(x))
    torch.testing.assert_close(pieces.double().sum(0), x.double(), rtol=0, atol=0, equal_nan=True)
    assert pieces[:2, :5].isfinite().all()


@pytest.mark.parametrize("size", [16, 64])
def test_a_product_is_as_exact_as_torchs(size):
    """Each feature has a magnitude of its own, which no shared scale could serve."""
    q, k, magnitudes = *torch.randn(2, size, size, device=DEVICE), torch.logspace(-15, 15, size, device=DEVICE)
    q, k = q * magnitudes, k / magnitudes
    exact = q.double() @ k.double().T
    for products in both_ways(q, k):
        assert (products - exact).norm() <= 1.5 * (q @ k.T - exact).norm()


@on_a_gpu
def test_a_mirrored_product_has_the_same_bits_in_any_tile():
    q, k = torch.randn(2, 64, 64, device=DEVICE)
    q[:, 32:] = 0
    products, mirrored = both_ways(q, k)
    assert torch.equal(products, mirrored)
    assert torch.equal(products[:32, :32], both_ways(q[:32, :32].contiguous(), k[:32, :32].contiguous())[1])


@triton.jit
def _whole_and_by_chunks(q, k, of_tiles, of_rows, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    row, feature = tl.arange(0, 16)[:, None], tl.arange(0, WIDTH)[None, :]
    at = row * 16 + tl.arange(0, 16)[None, :]
    q, k = q + row * SIZE, k + row * SIZE
    tiles = tl.load(q + feature, feature < SIZE, 0.0), tl.load(k + feature, feature < SIZE, 0.0)
    tl.store(of_tiles + at, matmul.dot_products(tiles[0], tiles[1], None, "bf16x6"))
    rows = wide_rows.WideRows(q, row < 16, 1, SIZE), wide_rows.WideRows(k, row < 16, 1, SIZE)
    tl.store(of_rows + at, matmul.dot_products(rows[0], rows[1], None, "bf16x6"))


@pytest.mark.parametrize("size, width", [(136, 256), (256, 256), (320, 512)])
def test_a_whole_tile_gives_the_wide_kernels_bits(size, width):
    (q, k), (of_tiles, of_rows) = torch.randn(2, 16, size, device=DEVICE), torch.empty(2, 16, 16, device=DEVICE)
    _whole_and_by_chunks[(1,)](q, k, of_tiles, of_rows, size, width)
    assert torch.equal(of_tiles, of_rows)
    torch.testing.assert_close(of_rows, q @ k.T, rtol=1e-5, atol=1e-4)


@on_a_gpu
def test_infinities_spread_as_in_eager():
    q, k = torch.randn(2, 64, 64, device=DEVICE)
    q[3, 5], k[7, 9], k[8, 5], q[4, 9], k[20, 1] = math.inf, -math.inf, -math.inf, 0, math.nan
    for products in both_ways(q, k):
        torch.testing.assert_close(products, q @ k.T, rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("kernel, size", [("portable", 64), ("portable", 40), ("split", 128), ("wide", 160)])
def test_results_and_gradients_are_as_exact_as_sdpas(kernel, size):
    """Truncated sums would be a bias, which shows where the values have a mean and the keys are many."""
    keys, heads = (96, 1) if INTERPRETING else (4096, 4)
    q, k, v = qkv(4 if kernel == "split" else keys, keys, batch=1, heads=heads, size=size, device=DEVICE)
    args = q, k, v + 1
    sdpa = F.scaled_dot_product_attention
    ours, theirs = fused_errors(sdpa, args, kernel)[0], errors(sdpa, sdpa, args)
    assert (ours <= (2 if INTERPRETING else 1.1) * theirs).all(), (ours, theirs)
