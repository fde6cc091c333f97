"""The pass alone, on graphs from torch.export, make_fx and symbolic_trace."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fuseattn
from support import assert_like_eager

LENGTH = 11  # no other size is


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.softmax, self.dropout = nn.Linear(16, 48), nn.Softmax(-1), nn.Dropout(0.5)

    def forward(self, x, padding):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.attend(q, k, v, padding[:, None, None]).transpose(1, 2).flatten(2)

    def attend(self, q, k, v, padding):
        s = q @ k.transpose(-2, -1)
        s *= 0.25
        future = s.new_ones((s.size(-1), s.size(-1)), dtype=torch.bool).triu_(1)
        s.masked_fill_(future | padding, -inf)
        return self.dropout(self.softmax(s.float()).to(v.dtype)) @ v


class Sdpa(Attention):
    def attend(self, q, k, v, padding):
        return F.scaled_dot_product_attention(q, k, v, ~padding)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x, padding):
        return self.layer(x, src_key_padding_mask=padding)


class MultiHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, padding):
        return self.layer(x, x, x, padding)[0]


def inputs(batch=3, length=LENGTH):
    return torch.randn(batch, length, 16), torch.arange(length).expand(batch, -1) > 4 + torch.arange(batch)[:, None]


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.seen += [x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor) and 0 not in x.stride()]
        return result


TRACERS = {
    "export": lambda model, args: export(model, args).module(),
    "decomposed": lambda model, args: export(model, args).run_decompositions().module(),
    "make_fx": lambda model, args: make_fx(model)(*args),
    "symbolic_trace": lambda model, args: fx.symbolic_trace(model),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("kind", [Attention, Sdpa, Encoder, MultiHead])
def test_no_matrix_of_scores_is_left(trace, kind):
    model = kind().eval()
    graph = trace(model, inputs())
    code = graph.code
    fused, report = fuseattn.fuse(graph, inputs())
    assert [site.reason for site in report.sites] == [None]
    assert graph.code == code
    args = inputs()
    with Shapes() as shapes:
        got = fused(*args)
    assert_like_eager(got, graph, args)
    assert not [shape for shape in shapes.seen if shape.count(LENGTH) > 1]


@pytest.mark.parametrize("kind", [Attention, Sdpa])
@pytest.mark.parametrize("decomposed", [False, True])
def test_dynamic_shapes_from_export(kind, decomposed):
    model, sizes = kind().eval(), {0: Dim("batch"), 1: Dim("length")}
    program = export(model, inputs(), dynamic_shapes=(sizes, sizes))
    graph = (program.run_decompositions() if decomposed else program).module()
    fused, report = fuseattn.fuse(graph, inputs())
    assert [site.reason for site in report.sites] == [None]
    for args in (inputs(), inputs(5, 30), inputs(2, 3)):
        assert_like_eager(fused(*args), graph, args)


def test_an_exported_size_is_not_narrowed_by_the_example():
    class Lookup(nn.Module):
        def forward(self, x, table):
            return (x @ x.mT + table[torch.arange(x.size(0)) - 12]).softmax(-1) @ x

    table = torch.randn(12)
    graph = export(Lookup(), (torch.randn(9, 8), table), dynamic_shapes=({0: Dim("length")}, None)).module()
    fused, report = fuseattn.fuse(graph, (torch.randn(9, 8), table))
    assert report.sites[0].fused
    args = torch.randn(20, 8), table
    assert_like_eager(fused(*args), Lookup(), args)


def test_the_graph_of_an_exported_program_takes_its_parameters():
    model, args = Attention().eval(), inputs()
    flat = (*model.parameters(), *args)
    fused, report = fuseattn.fuse(export(model, args).graph_module, flat)
    assert report.sites[0].fused
    assert_like_eager(fused(*flat), model, args)


def test_a_fused_module_exports_and_shares_its_parameters():
    model, args = Attention().eval(), inputs()
    fused, _ = fuseattn.fuse(fx.symbolic_trace(model), args)
    assert fused.project.weight is model.project.weight
    assert_like_eager(export(fused, args).module()(*args), model, args)


def test_buffers_and_inputs_are_left_as_they_were():
    class Counting(Attention):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, padding):
            self.calls.add_(1)
            return super().forward(x.mul_(2), padding)

    model, (x, padding) = Counting().eval(), inputs()
    graph, before = export(model, inputs()).module(), x.clone()
    calls = graph.calls.item()
    fused, _ = fuseattn.fuse(graph, (x, padding))
    assert fused.calls == calls and torch.equal(x, before)
    fused(x, padding)
    assert fused.calls == calls + 1 and torch.equal(x, before * 2)


def test_parameters_that_need_gradients():
    model, args = Attention().eval(), inputs()
    with torch.enable_grad():
        fused, report = fuseattn.fuse(fx.symbolic_trace(model), args)
        gradients = [torch.autograd.grad(f(*args).square().sum(), model.project.weight) for f in (fused, model)]
    assert [site.fused for site in report.sites] == [True]
    torch.testing.assert_close(*gradients)


def test_misuse():
    with pytest.raises(TypeError, match="GraphModule"):
        fuseattn.fuse(Attention(), inputs())
    with pytest.raises(ValueError, match="takes 2 inputs"):
        fuseattn.fuse(fx.symbolic_trace(Attention()), inputs()[:1])
