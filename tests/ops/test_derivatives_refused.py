"""Forward-mode and second derivatives, which the operators lack: each is eager's or an error, and never zero."""

import pytest
import torch
from torch import fx
from torch.autograd import forward_ad
from torch.testing import assert_close

import fuseattn
from support import Recording, qkv


def attend(q, k, v, bias):
    return (q @ k.transpose(2, 3) * 0.25 + bias).softmax(-1) @ v


def arguments(learn=False):
    return tuple(x.requires_grad_(learn) for x in (*qkv(9), torch.randn(9, 9)))


def fuse(args):
    fused, report = fuseattn.fuse(fx.symbolic_trace(attend), args)
    assert [site.fused for site in report.sites] == [True]
    return fused


def tangent(function, args, which):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.sin()) if n == which else x for n, x in enumerate(args)]
        return forward_ad.unpack_dual(function(*duals)).tangent


def assert_declined_for_tangents(sites):
    assert sites and all(site.reason == "it runs under forward-mode differentiation" and site.hint for site in sites)


@pytest.mark.parametrize("which", range(4))
def test_a_site_inside_a_dual_level_is_declined(which):
    backend, args = Recording(), arguments()
    got = torch.compile(tangent, backend=backend, fullgraph=True)(attend, args, which)
    assert_close(got, tangent(attend, args, which))
    assert_declined_for_tangents(backend.sites)


def test_a_site_under_jvp_is_declined():
    def program(*args):
        return torch.func.jvp(attend, args, tuple(x.sin() for x in args))

    backend, args = Recording(), arguments()
    assert_close(torch.compile(program, backend=backend, fullgraph=True)(*args), program(*args))
    assert_declined_for_tangents(backend.sites)


def test_a_site_after_a_dual_level_fuses():
    def program(q, k, v, bias):
        return attend(tangent(torch.exp, [q], 0), k, v, bias)

    backend, args = Recording(), arguments()
    assert_close(torch.compile(program, backend=backend, fullgraph=True)(*args), program(*args))
    assert [site.fused for site in backend.sites] == [True]


def test_dual_inputs_of_a_compiled_function_keep_their_tangents():
    compiled, args = torch.compile(attend, backend="fuseattn"), arguments()
    assert_close(tangent(compiled, args, 2), tangent(attend, args, 2))


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("which", range(4))
def test_the_operators_refuse_tangents(which, learn):
    args = arguments(learn)
    fused = fuse(args)

    def of_one(x):
        return fused(*args[:which], x, *args[which + 1 :])

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        tangent(fused, args, which)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(of_one, (args[which],), (args[which],))


def test_a_tangent_that_passes_the_operator_by_is_kept():
    args, gate = arguments(), torch.randn(16)
    fused = fuse(args)
    assert_close(torch.func.jvp(lambda x: fused(*args) * x, (gate,), (gate,))[1], attend(*args) * gate)


def test_the_backward_operator_refuses_tangents():
    args = arguments(learn=True)
    out = fuse(args)(*args)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        tangent(lambda upstream: torch.autograd.grad(out, args[0], upstream)[0], [torch.ones_like(out)], 0)


def penalised(function, args, wrt):
    """With a loss that is linear in the result, whose gradient has no history of its own."""
    loss = function(*args).sum()
    (first,) = torch.autograd.grad(loss, args[0], create_graph=True)
    return torch.autograd.grad(loss + first.square().sum(), args[wrt], allow_unused=True)


@pytest.mark.parametrize("wrt", range(4))
def test_a_gradient_penalty_through_a_copy_is_an_error(wrt):
    args = arguments(learn=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        penalised(fuse(args), args, wrt)


def test_a_gradient_penalty_through_a_compiled_graph_is_an_error():
    def program(*args):
        out = attend(*args)
        return out[0], out  # AOTAutograd makes the view anew, outside its own node

    compiled = torch.compile(program, backend="fuseattn", options={"strict": True})
    args = arguments(learn=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        penalised(lambda *args: compiled(*args)[0], args, 0)
    assert_close(*(torch.autograd.grad(call(*args)[0].sum(), args) for call in (compiled, program)))
