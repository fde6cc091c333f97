"""Forward-mode derivatives: under `torch.func.jvp` and with dual tensors, compiled and through `fuse`."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fuseattn
from forms import ABSORBED, FORMS, LEARNED, NO_SOFTMAX, with_jvp
from fuseattn.passes import planning
from support import Recording, qkv

ALL_FORMS = FORMS | LEARNED | ABSORBED | NO_SOFTMAX
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def attend(q, k, v, bias):
    return (q @ k.transpose(2, 3) * 0.25 + bias).softmax(-1) @ v


def arguments(learn=False, length=9):
    return tuple(x.requires_grad_(learn) for x in (*qkv(length), torch.randn(length, length)))


def traced(program, args):
    """`make_fx` would drop a detach."""
    return fx.symbolic_trace(program) if "detaches" in program.__name__ else make_fx(program)(*args)


def fuse(program, args):
    fused, report = fuseattn.fuse(traced(program, args), args)
    assert [site.fused for site in report.sites] == [True]
    return fused


def tangent(function, args, which):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.sin()) if n == which else x for n, x in enumerate(args)]
        return forward_ad.unpack_dual(function(*duals)).tangent


def fused_sites(program, args, **options):
    backend = Recording()
    assert_close(torch.compile(program, backend=backend, fullgraph=True, **options)(*args), program(*args), **CLOSE)
    return backend.sites


@pytest.mark.parametrize("which", range(4))
def test_a_dual_level_in_a_compiled_function(which):
    assert [site.fused for site in fused_sites(lambda *args: tangent(attend, args, which), arguments())] == [True]


KINDS = ("causal", "padded_with_lowest", "softcap", "table", "sink_and_logsumexp", "rotary", "gate", *NO_SOFTMAX)


@pytest.mark.parametrize("form", KINDS)
def test_jvp_of_a_copy_and_in_a_compiled_function(form):
    q, k, v = qkv(37, 45, heads=4, kv_heads=2)
    program, extras = ALL_FORMS[form](q, k)
    args = q, k, v, *extras
    assert_close(with_jvp(fuse(program, args))(*args), with_jvp(program)(*args), **CLOSE)
    assert [site.fused for site in fused_sites(with_jvp(program), args)] == [True]


def test_inductor_with_dynamic_shapes():
    compiled = torch.compile(with_jvp(attend), backend="fuseattn", dynamic=True, options={"strict": True})
    for length in (9, 21):
        args = arguments(length=length)
        with torch.profiler.profile() as profile:
            got = compiled(*args)
        assert_close(got, with_jvp(attend)(*args), **CLOSE)
        assert "fuseattn::attention_tangents" in {event.name for event in profile.events()}


def test_sdpa_which_has_no_fused_derivative_of_its_own():
    with sdpa_kernel(SDPBackend.MATH):
        sites = fused_sites(with_jvp(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True)), qkv())
    assert [site.fused for site in sites] == [True]


def test_the_tangent_drops_the_weights_that_the_result_drops():
    def program(q, k, v):
        return torch.func.jvp(lambda v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v, (v,), (v,))

    backend = Recording()
    out, d_out = torch.compile(program, backend=backend, fullgraph=True)(*qkv())
    assert_close(d_out, out)
    assert [site.fused for site in backend.sites] == [True]


def test_a_detached_tangent_is_a_target_for_the_result():
    """As in MeanFlow."""

    def loss(*args):
        out, d_out = with_jvp(attend)(*args)
        return (out - (1 - d_out).detach()).square().mean()

    args, compiled = arguments(learn=True), torch.compile(loss, backend="fuseattn", options={"strict": True})
    assert_close(*(torch.autograd.grad(call(*args), args) for call in (compiled, loss)))
    assert [site.fused for site in fuseattn.explain(loss, *args).sites] == [True]


def test_a_tangent_that_may_need_a_gradient_is_declined():
    (site,) = fused_sites(with_jvp(attend), arguments(learn=True))
    assert site.reason == "its forward-mode derivative needs a gradient" and "detach" in site.hint


def test_a_second_derivative_is_declined():
    sites = fused_sites(with_jvp(lambda *args: with_jvp(attend)(*args)[1]), arguments())
    assert sites and not any(site.fused for site in sites)


def detaches_weights(q, k, v, bias):
    return (q @ k.mT + bias).softmax(-1).detach() @ v


def detaches_keys(q, k, v, bias):
    return attend(q, k.detach(), v, bias.detach())


def detaches_in_place(q, k, v, bias):
    return attend(q, (k * 2).detach_(), v, bias)


def with_no_grad(q, k, v, bias):
    with torch.no_grad():
        k = k * 2
    return attend(q, k, v, bias)


@pytest.mark.parametrize("program", [detaches_weights, detaches_keys, detaches_in_place, with_no_grad])
def test_only_a_detach_stops_a_tangent(program):
    args = arguments()
    assert len(fused_sites(with_jvp(program), args)) == 1
    try:
        got = with_jvp(fuse(program, args))(*args)
    except NotImplementedError as error:
        assert program is not with_no_grad and "no forward-mode derivative" in str(error)
    else:
        assert_close(got, with_jvp(program)(*args), **CLOSE)


def with_a_log_sum_exp(q, k, v, bias):
    s = q @ k.mT + bias
    return s.softmax(-1) @ v, s.logsumexp(-1)


def with_a_padded_table(q, k, v, table):
    at = torch.arange(9)
    return attend(q, k, v, F.embedding((at[:, None] - at).abs(), table, padding_idx=0)[..., 0])


@pytest.mark.parametrize("program", [with_a_log_sum_exp, with_a_padded_table])
def test_a_tangent_flows_where_a_gradient_does_not(program):
    args = arguments()
    args[2].requires_grad_()
    fused, _ = fuseattn.fuse(fx.symbolic_trace(program), args)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        with_jvp(fused)(*args)


def test_an_absorbed_mask_over_the_features():
    def program(q, k, v, bias, gate):
        return torch.where(gate > 0, attend(q, k, v, bias), 0.0)

    args = *arguments(), torch.randn(16)
    with mock.patch.object(planning, "pays_to_absorb", return_value=True):
        fused = fuse(program, args)
    assert "where" not in fused.code.replace("where.f32", "")
    assert_close(with_jvp(fused)(*args), with_jvp(program)(*args), **CLOSE)


def test_a_site_after_a_dual_level():
    sites = fused_sites(lambda q, *others: attend(tangent(torch.exp, [q], 0), *others), arguments())
    assert [site.fused for site in sites] == [True]


def test_dual_inputs_of_a_compiled_function_keep_their_tangents():
    compiled, args = torch.compile(attend, backend="fuseattn"), arguments()
    assert_close(tangent(compiled, args, 2), tangent(attend, args, 2))


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("which", range(4))
def test_dual_inputs_of_a_copy(which, learn):
    args = arguments(learn)
    assert_close(tangent(fuse(attend, args), args, which), tangent(attend, args, which), **CLOSE)


def test_a_tangent_that_passes_the_operator_by_is_kept():
    args, gate = arguments(), torch.randn(16)
    fused = fuse(attend, args)
    assert_close(torch.func.jvp(lambda x: fused(*args) * x, (gate,), (gate,))[1], attend(*args) * gate)
