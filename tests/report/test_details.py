"""The figures and formulas of a site."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuseattn
from fuseattn.integration.explain import survey
from fuseattn.ir.build import apply
from fuseattn.ir.expr import SCORE
from fuseattn.report import copies
from fuseattn.report.details import tiling_of
from fuseattn.report.formulas import formula
from fuseattn.report.tile_map import Tile, tile_map
from fuseattn.report.words import in_percent
from support import positions, qkv, scores

MASKS = {
    "causal": lambda i, j, h: j <= i,
    "window": lambda i, j, h: (j <= i) & (i - j < 300),
    "band": lambda i, j, h: (i - j).abs() < 200,
    "window and sinks": lambda i, j, h: (j <= i) & ((i - j < 100) | (j < 4)),
    "stripes": lambda i, j, h: i // 384 % 2 == j // 384 % 2,
    "by head": lambda i, j, h: (j <= i) & (i - j < (h + 1) * 256),
}


def masked(visible, hidden=-inf):
    def program(q, k, v, *extras):
        heads = torch.arange(q.shape[1])[:, None, None]
        return scores(q, k).masked_fill(~visible(*positions(q, k), heads, *extras), hidden).softmax(-1) @ v

    return program


def site_of(program, *args):
    (site,) = fuseattn.explain(program, *args).sites
    return site


@pytest.mark.parametrize("hidden", [-inf, -1e9])
@pytest.mark.parametrize("visible", MASKS.values(), ids=MASKS)
def test_the_skipped_tiles_are_the_empty_ones(visible, hidden):
    q, k, v = qkv(1500, 1700, batch=1, size=64, dtype=torch.bfloat16)
    (finding,) = survey(masked(visible, hidden), (q, k, v), {})
    tiling = tiling_of(finding.fusion)
    dense = visible(*positions(q, k), torch.arange(3)[:, None, None]).expand(3, -1, -1).float()
    empty = F.max_pool2d(dense, tiling.tile, ceil_mode=True) == 0
    assert torch.equal((tile_map(tiling) == Tile.SKIPPED).expand_as(empty), empty)
    assert finding.site.tiles_skipped == pytest.approx(empty.float().mean().item()) and empty.any()
    assert finding.site.flops_before == 4 * dense.numel() * 64
    assert not finding.site.masked_by_data


@pytest.mark.parametrize(("hidden", "least"), [(-inf, 0.4), (-1e9, 0)])
def test_a_mask_of_data_gives_bounds(hidden, least):
    """Behind a finite mask a row of padding averages every value, so nothing is sure to be skipped."""
    program = masked(lambda i, j, h, is_token: (j <= i) & is_token, hidden)
    site = site_of(program, *qkv(2048, size=64, dtype=torch.bfloat16), torch.ones(2048, dtype=torch.bool))
    assert site.masked_by_data and least <= site.tiles_skipped <= 1.25 * least


def test_formulas():
    def softcap(q, k, v, slopes):
        i, j = positions(q, k)
        return (30 * torch.tanh(scores(q, k) / 30) - slopes[:, None, None] * (i - j).abs()).softmax(-1) @ v

    lines = [site_of(masked(visible), *qkv(1024)).mask for visible in MASKS.values()]
    assert_expected_inline(
        "\n".join([*lines, site_of(softcap, *qkv(), torch.ones(3)).score]),
        """\
key <= query
key <= query and query - 299 <= key
abs(query - key) <= 199
key <= query and (query - 99 <= key or key <= 3)
query // 384 % 2 == key // 384 % 2
key <= query and query - 255 - head * 256 <= key
tanh(dot * 0.008333) * 30 - tensor0[head] * abs(query - key)""",
    )


def test_a_formula_grows_with_its_expression_and_no_faster():
    expr = SCORE
    for _ in range(60):
        expr = apply("mul", apply("tanh", expr), expr)
    assert len(formula(expr)) < 60 * 30


def test_what_is_absorbed_and_what_is_held():
    def program(q, k, v):
        weights = F.dropout(((q * 0.25) @ k.repeat_interleave(2, 1).mT).softmax(-1), training=False)
        return (weights @ v.repeat_interleave(2, 1)).transpose(1, 2).contiguous()

    q, k, v = qkv(2048, heads=8, kv_heads=4)
    site, matrix = site_of(program, q, k, v), 2 * 8 * 2048**2 * 4
    assert site.absorbed == ("mul", "clone", "clone", "clone")
    assert site.absorbed_bytes == 2 * q.nbytes + 3 * k.nbytes + 3 * v.nbytes + 2 * q.nbytes
    assert site.hbm_bytes_before == site.absorbed_bytes + 4 * q.nbytes + 4 * matrix
    assert (site.peak_bytes_before, site.peak_bytes_after) == (2 * matrix, q.nbytes)
    assert "absorbed: mul, clone x3" in str(fuseattn.Report([site]))


def test_an_operand_that_the_kernel_computes_is_read_once():
    def program(x, k, v, scale):
        return ((x[..., :64] * scale) @ k.mT).softmax(-1) @ v

    q, k, v = qkv(2048, size=64, dtype=torch.bfloat16)
    site = site_of(program, q.repeat(1, 1, 1, 3), k, v, q[0, 0].clone())
    assert site.hbm_bytes_after == 4 * q.nbytes + q[0, 0].nbytes * ("mul" in site.absorbed)


def test_operands_of_mixed_types_move_their_own_bytes():
    q, k, v = qkv(2048, size=64, dtype=torch.float16)
    site = site_of(lambda q, k, v: (q.float() @ k.float().mT).softmax(-1) @ v.float(), q, k, v)
    widened = 2 * v.nbytes  # the values are converted ahead of the kernel, which writes a result as wide
    assert site.hbm_bytes_after == q.nbytes + k.nbytes + (v.nbytes + 2 * widened) + widened


def test_a_share_is_rounded_down():
    assert [in_percent(share) for share in (0, 0.29, 0.487, 0.998, 1)] == ["0%", "29%", "48%", "99%", "100%"]


def test_eager_runs_sdpa_as_one_kernel():
    q, k, v = qkv(2048)
    site = site_of(lambda *args: F.scaled_dot_product_attention(*args), q, k, v)
    assert (site.hbm_bytes_before, site.peak_bytes_before, site.absorbed) == (4 * q.nbytes, q.nbytes, ())


def test_a_memo_holds_no_id_that_a_new_object_could_take():
    parts, memo = [[torch.ones(1)], torch.nn.Linear(1, 1)], {}
    copies._copies(parts, memo)
    alive = {id(memo), *map(id, [*parts[1].parameters(), *memo.get(id(memo), ())])}
    assert memo.keys() - {"torch"} <= alive  # torch files storages under its name


def test_a_fault_in_the_details_leaves_the_site_fused(monkeypatch):
    monkeypatch.setattr("fuseattn.report.details.formula", None)
    with pytest.warns(fuseattn.FallbackWarning, match="without its details"):
        site = site_of(masked(MASKS["causal"]), *qkv())
    assert site.fused and site.mask is None
