"""Calls of `flex_attention` are taken over, with their own semantics."""

import math

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention, noop_mask

import fuseattn
from support import Recording, assert_declined, assert_fuses, assert_gradients_like_eager, qkv, scores

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
QUERIES, KEYS = 150, 200


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """On a CPU, torch refuses to give gradients."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


def causal(b, h, i, j):
    return j <= i


def blocks_of(mask_mod, batch=None, heads=None, queries=QUERIES, keys=KEYS, **options):
    return create_block_mask(mask_mod, batch, heads, queries, keys, device="cpu", **options)


SCORE_MODS = {
    "none": lambda x: None,
    "softcap": lambda x: lambda s, b, h, i, j: torch.tanh(s / 2) * 2,
    "a slope for each head": lambda x: lambda s, b, h, i, j: s + x[0, h, 0] * (j - i) / 64,
    "one index after another": lambda x: lambda s, b, h, i, j: s + x[b][h][j],
    "a table of distances": lambda x: lambda s, b, h, i, j: s + x[1, :, 3:][h, (i - j).abs().clamp(max=9)],
    "a mask in the score": lambda x: lambda s, b, h, i, j: torch.where(i % 7 < j % 5, s, -math.inf),
}


@pytest.mark.parametrize("score_mod", SCORE_MODS.values(), ids=SCORE_MODS)
@pytest.mark.parametrize("masked", [False, True])
def test_score_mods(score_mod, masked):
    blocks = blocks_of(causal) if masked else None
    args = *qkv(QUERIES, KEYS), torch.randn(2, 3, KEYS)
    assert_fuses(lambda q, k, v, x: flex_attention(q, k, v, score_mod(x), blocks), *args)


@pytest.mark.parametrize("block", [128, 16, (64, 32)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_for_each_sequence_and_head_with_empty_rows(block, dynamic):
    document = torch.randint(3, (2, KEYS)).sort().values
    blocks = blocks_of(lambda b, h, i, j: (document[b, i] == document[b, j]) & (j + h < i), 2, 3, BLOCK_SIZE=block)
    assert_fuses(lambda *args: flex_attention(*args, block_mask=blocks), *qkv(QUERIES, KEYS), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_heads_a_scale_and_the_log_sum_exp(dtype):
    blocks = blocks_of(lambda b, h, i, j: j < i)

    def program(q, k, v):
        q = q.transpose(1, 2)
        out, aux = flex_attention(q, k, v, None, blocks, 0.4, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    q, k, v = qkv(QUERIES, KEYS, heads=4, kv_heads=2, value_size=8, dtype=dtype)
    args, backend = (q.transpose(1, 2).contiguous(), k, v), Recording()
    with torch.no_grad():
        got, want = torch.compile(program, backend=backend)(*args), program(*args)
    torch.testing.assert_close(got, want, **{"atol": 2e-2, "rtol": 2e-2} if dtype == torch.bfloat16 else {})
    assert got[0].stride() == want[0].stride() and [site.fused for site in backend.sites] == [True]


@pytest.mark.parametrize("mask_mod", [noop_mask, causal])
def test_blocks_that_hide_more_than_the_mask_mod(mask_mod):
    """Eager reads only the `mask_mod`. Each call must follow its own lists, whatever lies past their ends."""
    q, k, v = qkv(128, 256)
    backend = Recording()
    compiled = torch.compile(lambda blocks: flex_attention(q, k, v, block_mask=blocks), backend=backend)
    for _ in range(2):
        counts, indices = torch.randint(5, (2, 3, 4)).int(), torch.rand(2, 3, 4, 8).argsort().int()
        full = torch.ones_like(counts) * (mask_mod is noop_mask), indices.flip(-1)
        blocks = BlockMask.from_kv_blocks(counts, indices, *full, BLOCK_SIZE=32, mask_mod=mask_mod)
        listed = blocks.to_dense().bool().repeat_interleave(32, 2).repeat_interleave(32, 3)
        visible = listed & mask_mod(counts, counts, torch.arange(128)[:, None], torch.arange(256))
        want = scores(q, k).masked_fill(~visible, -math.inf).softmax(-1).nan_to_num() @ v
        torch.testing.assert_close(compiled(blocks), want)
    assert [site.fused for site in backend.sites] == [True]


def test_gradients_of_the_operands_of_a_captured_tensor_and_through_the_log_sum_exp(as_on_a_gpu):
    blocks, i, j = blocks_of(causal), torch.arange(QUERIES)[:, None], torch.arange(KEYS)

    def program(q, k, v, bias):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, j], blocks, return_lse=True)

    def textbook(q, k, v, bias):
        s = (scores(q, k) + bias[:, None]).masked_fill(j > i, -math.inf)
        return s.softmax(-1) @ v, s.logsumexp(-1)

    args = *qkv(QUERIES, KEYS), torch.randn(3, KEYS)
    assert_gradients_like_eager(torch.compile(program, backend=Recording(strict=True)), textbook, args)
    (site,) = fuseattn.explain(program, *(x.requires_grad_() for x in args)).sites
    assert site.fused and site.backward_hbm_bytes_before > site.hbm_bytes_before > 0


@pytest.mark.gpu
def test_against_torchs_kernel_with_the_largest_scores():
    blocks = create_block_mask(lambda b, h, i, j: (j < i) & (i - j < 300), None, None, 1000, 1000)

    def program(q, k, v):
        return flex_attention(q, k, v, block_mask=blocks, return_aux=AuxRequest(lse=True, max_scores=True))

    args = qkv(1000, size=64, device="cuda", dtype=torch.float16)
    got = torch.compile(program, backend="fuseattn", options={"strict": True})(*args)
    torch.testing.assert_close(got, torch.compile(program)(*args), atol=3e-3, rtol=3e-3)


def test_layers_share_one_table_and_one_schedule(planned_for_a_gpu):
    blocks = blocks_of(causal, queries=640, keys=640)

    def layers(x):
        for _ in range(3):
            x = flex_attention(x, x, x, block_mask=blocks)
        return x

    backend = assert_fuses(layers, qkv(640)[0], sites=3)
    targets = [str(node.target) for node in backend.graphs[0].graph.nodes]
    assert len(backend.calls("tile_schedule")) == sum("scatter" in target for target in targets) == 1
    assert "flex_attention" not in targets


def test_autocast():
    with torch.autocast("cpu"):
        assert_fuses(lambda *args: flex_attention(*args), *qkv(QUERIES, KEYS))


def test_an_exported_program():
    class Model(nn.Module):
        def forward(self, q, k, v, slope):
            return flex_attention(q, k, v, lambda s, b, h, i, j: s + slope[h] * (j - i) / 64)

    args = *qkv(QUERIES, KEYS), torch.rand(3)
    fused, report = fuseattn.fuse(torch.export.export(Model(), args).module(), args)
    torch.testing.assert_close(fused(*args), Model()(*args))
    assert [site.fused for site in report.sites] == [True]


def test_the_option_leaves_it_alone():
    assert_declined(lambda *args: flex_attention(*args), *qkv(), because="take_over_sdpa", take_over_sdpa=False)


def test_a_pool_of_keys_stays_with_torch():
    q, k, v = qkv(QUERIES, KEYS)
    blocks = blocks_of(lambda b, h, i, j: j // 100 == b, 2)
    site = assert_declined(lambda *args: flex_attention(*args, block_mask=blocks), q, k[:1], v[:1], because="pool")
    assert "torch's own attention runs" in site.hint
