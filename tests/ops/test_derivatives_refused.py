"""Second derivatives, which the operators lack: each is an error, and never zero."""

import pytest
import torch
from torch import fx
from torch.autograd import forward_ad
from torch.testing import assert_close

import fuseattn
from support import qkv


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


def test_the_backward_operator_refuses_tangents():
    args = arguments(learn=True)
    out = fuse(args)(*args)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        tangent(lambda upstream: torch.autograd.grad(out, args[0], upstream)[0], [torch.ones_like(out)], 0)


def test_a_tangent_has_no_gradient():
    args = arguments(learn=True)
    with pytest.raises(NotImplementedError, match="tangent of fused attention has no gradient"):
        tangent(fuse(args), args, 0).sum().backward()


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
