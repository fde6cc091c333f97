"""FP8 prefill. Its promise is a few percent of error, and not eager's."""

import pytest
import torch

import fuseattn
from caches import CACHES, E4M3, over_cache, quantised
from dispatchers import forcing, of, unlaunched
from forms import ABSORBED, FORMS
from fuseattn.ir.text import parse_policy
from fuseattn.passes import planning
from support import Recording, assert_fuses, on_hopper, qkv, scores

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def error_in_fp8(program, *args):
    """The relative error against float32. The NaNs must be the same."""
    backend = Recording(fp8_prefill=True)
    with forcing(of("fp8")) as launched, torch.no_grad():
        compiled = torch.compile(program, backend=backend, dynamic=False)
        got, again = compiled(*args), compiled(*args)
    want = program(*(x.float() if getattr(x, "dtype", None) == args[0].dtype else x for x in args))
    got, again, want = (x[0] if isinstance(x, tuple) else x for x in (got, again, want))
    assert len(launched) == 1 and torch.equal(got.nan_to_num(), again.nan_to_num())
    assert torch.equal(got.isnan(), want.isnan())
    return (got - want).nan_to_num().norm() / want.nan_to_num().norm()


def reported(queries, keys, size, trains=False, **options):
    args = [torch.empty(1, 16, n, size, dtype=torch.bfloat16, device="meta") for n in (queries, keys, keys)]
    args = [x.requires_grad_(trains) for x in args]
    return fuseattn.fuse(torch.fx.symbolic_trace(plain), args, **options)[1].sites[0]


def test_only_the_option_allows_it():
    usual, in_fp8 = reported(16384, 16384, 128), reported(16384, 16384, 128, fp8_prefill=True)
    assert "FP8" not in usual.variant_reason and "FP8" in in_fp8.variant_reason
    assert in_fp8.predicted_seconds < usual.predicted_seconds
    codes = 3 * 16 * 16384 * 128
    assert in_fp8.hbm_bytes_after - usual.hbm_bytes_after == 2 * codes
    scales = 4 * 16 * (16384 + 2 * 128)  # in float32: one for each query, and for each tile of K and of V
    assert in_fp8.peak_bytes_after - usual.peak_bytes_after == codes + scales


@pytest.mark.parametrize(
    "case",
    [(128, 128, 128), (1, 16384, 128), (16384, 16384, 256), (16384, 16384, 128, True)],
    ids=["short", "decode", "wide", "training"],
)
def test_where_it_is_not_used(case):
    assert "FP8" not in reported(*case, fp8_prefill=True).variant_reason


def test_the_cpu_gives_eagers_result():
    backend = assert_fuses(plain, *qkv(dtype=torch.bfloat16), fp8_prefill=True)
    assert parse_policy(backend.calls("attention")[0].args[5]).fp8


def test_bad_options():
    with pytest.raises(TypeError, match="'fp8_prefill' takes True or False"):
        Recording(fp8_prefill="e4m3")
    with pytest.raises(ValueError, match="fp8_prefill and batch_invariant"):
        Recording(fp8_prefill=True, batch_invariant=True)


@on_hopper
@pytest.mark.parametrize(
    "form",
    [
        *("dense", "causal", "window", "padded_with_lowest", "padded_with_infinity", "documents", "mask_tensor"),
        *("bias", "alibi", "steep_bias", "softcap", "sink_and_logsumexp", "rotary", "rotary_keys", "gate"),
    ],
)
def test_forms(form, monkeypatch):
    monkeypatch.setattr(planning, "pays_to_absorb", lambda *_: True)
    keys = 1008 if form in ("mask_tensor", "bias") else 1001  # only a matrix that TMA can fetch is taken
    q, k, v = qkv(900, keys, batch=5, heads=12, kv_heads=4, size=128, **ON_GPU)
    program, extras = (FORMS | ABSORBED)[form](q, k)
    assert 0.005 < error_in_fp8(program, q, k, v, *extras) < 0.08


@on_hopper
@pytest.mark.parametrize("size, value_size", [(24, 40), (64, 64), (96, 96), (192, 128)])
def test_head_sizes(size, value_size):
    args = qkv(300, 70, size=size, value_size=value_size, device="cuda", dtype=torch.float16)
    assert error_in_fp8(plain, *args) < 0.07


@on_hopper
@pytest.mark.parametrize("name", ["paged", "fp8_per_tensor", "fp8_per_token", "paged_fp8", "int8_per_token"])
def test_caches(name):
    q, k, v = qkv(300, 2064, heads=4, kv_heads=2, size=128, **ON_GPU)
    read, stored = CACHES[name](k, v)
    bound = 0.047 if "fp8" in name else 0.07  # only Q and the weights are rounded
    assert error_in_fp8(over_cache(read), q, torch.tensor([2064, 700], device="cuda"), *stored) < bound


@on_hopper
def test_stored_codes_are_not_rounded_again():
    def program(like, *stored):
        return plain(
            *((codes.float() * scale).to(like.dtype) for codes, scale in zip(stored[::2], stored[1::2], strict=True))
        )

    operands = qkv(2048, heads=16, size=128, **ON_GPU)
    stored = [part for x in operands for part in quantised(x, E4M3, (2, 3))]
    stored[1] = -stored[1]
    assert error_in_fp8(program, operands[0], *stored) < 0.035
    with unlaunched() as launches, forcing(of("fp8")):
        torch.compile(program, backend=Recording(fp8_prefill=True))(operands[0], *stored)
    assert [launch.args[-1].name.value for launch in launches[:-1]] == ["v"]  # which must be transposed


@on_hopper
def test_a_nan_spreads_and_a_value_scale_may_be_negative_or_zero():
    q, k, v = qkv(300, 1000, heads=2, size=128, **ON_GPU)
    q[0, 0, 7, 3], k[1, 1, 900, 0] = torch.nan, torch.nan
    codes, scale = quantised(v, E4M3, 3)
    scale *= torch.randint_like(scale, -1, 2)
    assert error_in_fp8(plain, q, k, v) < 0.07
    assert error_in_fp8(lambda q, k, v, scale: plain(q, k, (v.float() * scale).to(q.dtype)), q, k, codes, scale) < 0.07


@on_hopper
def test_empty_slots_whose_scale_is_one():
    q, k, v = qkv(100, 256, size=192, value_size=128, **ON_GPU)
    read, stored = CACHES["fp8_per_token"](k, v / 100)
    for codes, scale in (stored[:2], stored[2:]):
        codes.view(torch.uint8)[:, :, 100:], scale[:, :, 100:] = 0, 1
    assert error_in_fp8(over_cache(read), q, torch.tensor([100, 100], device="cuda"), *stored) < 0.05


@on_hopper
def test_many_faint_keys_beside_a_dominant_one():
    """Their weights lie below FP8's range from the row's maximum, and below the matmul's precision of a sum."""

    def program(q, k, v):
        last = torch.arange(k.shape[2], device=q.device) == k.shape[2] - 1
        return (scores(q, k) + last * 13.0).softmax(-1) @ v

    q, k, v = qkv(128, 2**18, batch=1, heads=1, size=128, **ON_GPU)
    v += 1
    v[:, :, -1] = 0
    assert error_in_fp8(program, q / 8, k, v) < 0.02


@on_hopper
def test_blocks_of_any_magnitude_and_rubbish_behind_the_mask():
    q, k, v = qkv(300, 1024, size=128, **ON_GPU)
    k[:, :, 900::2], k[:, :, 901::2] = torch.nan, torch.inf
    v[:, :, :128], v[:, :, 128:256] = 0, v[:, :, 128:256] * 1e-30
    args = q * 2.0**30, torch.tensor([900, 700], device="cuda"), k * 2.0**-30, v * 1e12
    assert error_in_fp8(over_cache(lambda _, *stored: stored), *args) < 0.07
