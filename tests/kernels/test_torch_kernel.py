"""On a device with no kernels of ours, the operator calls torch's fused kernel wherever that gives eager's result."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend

import fuseattn
from dispatchers import changed
from forms import FORMS, attention
from fuseattn.kernels.reference import backward, forward, fused
from fuseattn.runtime import call_sites
from fuseattn.torch_private import attention as gpu_kernels
from support import Recording, assert_fuses, assert_like_eager, assert_trains, fused_for_any_length, qkv

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def by_blocks(monkeypatch):
    """The number of queries in each block that torch's kernel left."""
    sizes = []

    def noting(*args, blocks=forward.blocks):
        for block in blocks(*args):
            sizes.append(block.q.shape[0] * block.q.shape[3])
            yield block

    monkeypatch.setattr(forward, "blocks", noting)
    monkeypatch.setattr(backward, "blocks", noting)
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["dense", "causal", "window", "documents", "window_for_each_head"])
@pytest.mark.parametrize("is_small", [False, True])
def test_it_takes_the_whole_call_in_both_directions(is_small, form, dtype, by_blocks, monkeypatch):
    monkeypatch.setattr(fused, "_BIAS_QUERIES", 32)
    monkeypatch.setattr(fused, "_SMALL_CALL", math.inf if is_small else 0)
    q, k, v = qkv(70, 90, heads=4, kv_heads=2, dtype=dtype)
    program, extras = FORMS[form](q, k)
    backend = assert_trains(lambda *operands: program(*operands, *extras), q, k, v)
    assert by_blocks == [] and backend.sites[0].runs_as == "torch_kernel"


@pytest.mark.parametrize("bias_shape", [None, (2, 1), (1, 6), (2, 6)], ids=str)
def test_the_heads_of_a_group_share_a_pass_over_the_keys(bias_shape, by_blocks, monkeypatch):
    monkeypatch.setattr(fused, "_SMALL_CALL", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    biases = [torch.randn(*bias_shape, 1, 90)] if bias_shape else []
    program = attention(lambda s, i, j, *bias: s + bias[0] if bias else s)
    with mock.patch.object(fused, "cpu_attention", wraps=fused.cpu_attention) as kernel:
        assert_fuses(program, *qkv(1, 90, heads=6, kv_heads=2), *biases)
    assert {call.args[0].shape[:3] for call in kernel.call_args_list} == {(2, 2, 3)} and by_blocks == []


@pytest.mark.parametrize("form", ["softcap", "weights_dropped"])
def test_other_forms_run_in_blocks(form, by_blocks):
    q, k, v = qkv(70)
    program, extras = FORMS[form](q, k)
    assert assert_fuses(program, q, k, v, *extras).sites[0].runs_as == "blocks" and by_blocks


@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e4])
@pytest.mark.parametrize("is_small", [False, True])
def test_only_rows_with_no_visible_key_are_left(is_small, fill, by_blocks, monkeypatch):
    monkeypatch.setattr(fused, "_SMALL_CALL", math.inf if is_small else 0)
    program = attention(lambda s, i, j, start: s.masked_fill((j > i) | (j < start), fill))
    assert_fuses(program, *qkv(70), torch.tensor([0, 9]).view(2, 1, 1, 1))
    assert by_blocks == [9]


MASKS = {
    "replaced": lambda s, hidden, fill: s.masked_fill(hidden, fill),
    "added": lambda s, hidden, fill: s + torch.where(hidden, fill, 0.0),
    "scaled afterwards": lambda s, hidden, fill: (s.masked_fill(hidden, fill) - 3) / 4,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e9, -1e4, -30.0])
def test_special_values_behind_a_mask_and_before_it(mask, fill):
    program = attention(lambda s, i, j, hidden: MASKS[mask](s, hidden, fill))
    example = (*qkv(6, 9, size=8), torch.zeros(2, 1, 6, 9, dtype=torch.bool))
    module = torch.export.export(type("Program", (torch.nn.Module,), {"forward": lambda _, *x: program(*x)})(), example)
    fused_module, report = fuseattn.fuse(module.module(), example)
    assert report.sites[0].fused

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 999), st.sampled_from([0.3, 0.9]), st.sampled_from([0.0, 3e4, -3e4, math.inf, math.nan]))
    def check(seed, hidden_share, garbage):
        torch.manual_seed(seed)
        (q, k, v), hidden = qkv(6, 9, size=8), torch.rand(2, 1, 6, 9) < hidden_share
        hidden[0, :, :, 4], k[:, :, 4, 0] = True, garbage
        got, want = fused_module(q, k, v, hidden), program(q, k, v, hidden)
        compared = want.isfinite()
        torch.testing.assert_close(got[compared], want[compared], atol=5e-3, rtol=1e-3)
        assert not math.isfinite(garbage) or torch.equal(got.isnan(), want.isnan())

    check()


def test_garbage_at_a_masked_key_stays_out_of_the_gradient_of_the_values():
    q, k, v = qkv(20)
    k[:, :, -1] = math.inf
    assert_trains(attention(lambda s, i, j: s.masked_fill(j >= 19, -math.inf)), q, k, v)


LAYOUTS = [
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:1, :, :1].expand_as(x),
    lambda x: x[..., :1].expand_as(x),
    lambda x: x.as_strided(x.shape, (x.stride(0), 1, 19, 1)),  # heads that overlap, as `unfold` gives
    lambda x: x.as_strided(x.shape, (1, x.stride(1), 16, 1)),
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: torch.cat([x + 1, x], 2)[:, :, x.shape[2] :],
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", range(3))
def test_any_strides(layout, which):
    args = [layout(x) if n == which else x for n, x in enumerate(qkv(33))]
    assert_trains(FORMS["causal"](*args[:2])[0], *args)


@pytest.fixture
def the_long_way():
    with mock.patch.object(fused, "forward", wraps=fused.forward) as noted:
        yield noted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["dense", "causal", "window", "cache_position", "bias"])
def test_a_shortcut_follows_new_tensors_and_a_growing_cache(form, dtype, the_long_way):
    module, arguments = fused_for_any_length(FORMS[form], dtype=dtype)
    calls = [arguments(*lengths) for lengths in [(1, 170), (1, 171), (3, 171)] * 3]
    for args, got in zip(calls, [module(*args) for args in calls], strict=True):
        assert_like_eager(got, FORMS[form](*args[:2])[0], args)
    assert the_long_way.call_count == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_repeated_call_with_any_strides(layout):
    program, backend = FORMS["causal"](None, None)[0], Recording()
    compiled = torch.compile(program, backend=backend)
    for _ in range(2):
        args = [layout(x) for x in qkv(33)]
        assert_like_eager(compiled(*args), program, args)
    assert [site.runs_as for site in backend.sites] == ["torch_kernel"]


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_a_shortcut_gives_way_for_good_to_a_row_with_no_visible_key(fill):
    program = attention(lambda s, i, j, start: s.masked_fill(j < start, fill))
    compiled = torch.compile(program, backend=Recording())
    for start, launches in [(0, 1), (5, 1), (9, 2), (9, 1), (9, 1), (8, 1)]:
        args = *qkv(1, 9), torch.tensor([0, start]).view(2, 1, 1, 1)
        with mock.patch.object(fused, "cpu_attention", wraps=fused.cpu_attention) as kernel:
            assert_like_eager(compiled(*args), program, args)
        assert kernel.call_count == launches


@pytest.mark.parametrize("tokens_first", [False, True])
def test_generated_code_takes_the_shortcut_from_the_buffers_of_its_views(tokens_first):
    def program(packed, bias):
        q, k, v = packed[8:].unflatten(1, (3, 2, 16)).permute(1, 2, 0, 3)
        out = (q @ k.mT + bias[3:]).softmax(-1) @ v
        return out.transpose(0, 1).flatten(1) if tokens_first else out

    compiled = torch.compile(program, backend="fuseattn", options={"strict": True})
    calls = [(torch.randn(50, 96)[start : start + 48], torch.randn(43, 40)) for start in (0, 0, 0, 1, 2)]
    with mock.patch.object(call_sites, "serve", wraps=call_sites.serve) as serve:
        results = [compiled(*args) for args in calls]
    for got, args in zip(results, calls, strict=True):
        assert_like_eager(got, program, args)
    assert 0 < serve.call_count <= 2


def test_a_buffer_of_another_dtype_is_read_through_its_view():
    args, backend, program = qkv(1, 9), Recording(), FORMS["dense"](None, None)[0]
    torch.compile(program, backend=backend)(*args)
    call, settings = torch.ops.fuseattn.attention.default.at_call_site, backend.calls("attention")[0].args[3:]
    operands = [x[:, :, None] for x in args]
    for _ in range(4):
        out, _ = call("site", [x.view(torch.uint8) for x in operands], lambda: (*operands, *settings))
        assert_like_eager(out[:, :, 0], program, args)


def test_a_mask_that_hides_nothing_from_a_step_is_left_out():
    program = attention(lambda s, i, j: s.masked_fill(j < s.shape[-1] - 90, LOWEST))
    compiled = torch.compile(program, backend=Recording(), dynamic=True)
    for keys in (89, 90, 90, 91, 91):
        with mock.patch.object(fused, "cpu_attention", wraps=fused.cpu_attention) as kernel:
            assert_like_eager(compiled(*(args := qkv(1, keys))), program, args)
        assert [call.kwargs["attn_mask"] is not None for call in kernel.call_args_list] == [keys > 90]


def test_autocast_does_not_reach_into_a_shortcut(the_long_way):
    args, backend = qkv(1, 9), Recording()
    torch.compile(FORMS["dense"](*args[:2])[0], backend=backend)(*args)
    (node,) = backend.calls("attention")
    site = *(x[:, :, None] for x in args), *node.args[3:]
    want = torch.ops.fuseattn.attention(*site)[0]
    the_long_way.reset_mock()
    with torch.autocast("cpu"):
        assert torch.equal(torch.ops.fuseattn.attention(*site)[0], want)
    assert not the_long_way.called


@pytest.mark.parametrize("backend", gpu_kernels.WITH_STATISTICS)
def test_the_gpu_kernels_are_called_as_their_schemas_say(backend):
    q, k, v = qkv(40, 56, heads=4, kv_heads=2, dtype=torch.float16, device="meta")
    out, lse = gpu_kernels.forward(call := gpu_kernels.Sdpa(q, k, v, False, 0.5), backend)
    gradients = gpu_kernels.backward(call, backend, out, lse, out)
    assert [x.shape for x in (out, lse, *gradients)] == [q.shape, q.shape[:3], q.shape, k.shape, v.shape]


def test_cudnn_is_given_the_result_and_its_gradient_in_the_layout_of_q(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "aten", aten := mock.Mock())
    q, out, d_out = torch.randn(2, 40, 3, 4, 16)[:, :, 0].transpose(1, 2), *torch.randn(2, 2, 4, 40, 16)
    gpu_kernels.backward(gpu_kernels.Sdpa(q, q, q, False, 1.0), SDPBackend.CUDNN_ATTENTION, out, out[..., 0], d_out)
    given = aten._scaled_dot_product_cudnn_attention_backward.call_args.args
    assert given[0].stride() == given[4].stride() == torch.empty_like(q).stride()
    assert torch.equal(given[0], d_out) and torch.equal(given[4], out)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("form, is_taken", [("dense", True), ("causal", True), ("documents", False)])
def test_on_a_gpu_with_no_kernels_of_ours(form, is_taken, dtype, by_blocks):
    q, k, v = qkv(200, heads=4, kv_heads=2, size=64, dtype=dtype, device="cuda")
    program, extras = FORMS[form](q, k)
    with changed(runs_kernels=lambda _: False):
        (site,) = assert_fuses(program, q, k, v, *extras).sites
    assert (site.runs_as == "torch_kernel") == (by_blocks == []) == is_taken
