"""The pass alone, on graphs from torch.export, make_fx and symbolic_trace."""

import copy
import io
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


def fused_attention(trace=TRACERS["symbolic_trace"]):
    model = Attention().eval()
    fused, report = fuseattn.fuse(trace(model, inputs()), inputs())
    assert [site.fused for site in report.sites] == [True]
    return model, fused


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("trace", "duplicate"),
    [("symbolic_trace", copy.deepcopy), ("symbolic_trace", pickled), ("export", copy.deepcopy)],
    ids=["traced", "pickled", "exported"],
)
def test_a_call_unlike_the_example_is_an_error(trace, duplicate):
    model, fused = fused_attention(TRACERS[trace])
    fused, (x, padding) = duplicate(fused), inputs()
    assert_like_eager(fused(x, padding), model, (x, padding))
    with pytest.raises(TypeError, match=r"'x' is torch.bfloat16, but the module was fused for torch.float32"):
        fused(x.bfloat16(), padding)
    with pytest.raises(ValueError, match=r"'x' has shape \[11, 3, 16\], but the module was fused for \[3, 11, 16\]"):
        fused(*inputs(LENGTH, 3))
    with torch.autocast("cpu"), pytest.raises(ValueError, match=r"autocast is set to torch.bfloat16, but was off"):
        fused(x, padding)


def test_parameters_of_another_dtype_are_an_error():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.attention = nn.Embedding(5, 16), Attention()

        def forward(self, tokens, padding):
            return self.attention(self.embed(tokens), padding)

    args = torch.randint(5, (3, LENGTH)), inputs()[1]
    fused, _ = fuseattn.fuse(fx.symbolic_trace(Tokens().eval()), args)
    with pytest.raises(TypeError, match=r"the attention in attention reads is torch.bfloat16"):
        fused.to(torch.bfloat16)(*args)


@pytest.mark.parametrize("duplicate", [lambda module: module, pickled], ids=["same", "pickle"])
def test_dropout_in_another_mode_is_an_error(duplicate):
    with pytest.raises(ValueError, match="dropout is in training mode, but its dropout was fused in eval mode"):
        duplicate(fused_attention()[1]).train()(*inputs())


@pytest.mark.parametrize("place", ["q", "v", "bias", "scores", "result", "merged"])
def test_no_dropout_is_lost_to_a_later_switch_of_mode(place):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.5)

        def at(self, name, x):
            return self.dropout(x) if name == place else x

        def forward(self, q, k, v, bias):
            s = self.at("q", q.transpose(1, 2)) @ k.transpose(-2, -1) + self.at("bias", bias)
            out = self.at("result", self.at("scores", s).softmax(-1) @ self.at("v", v))
            return self.at("merged", out.transpose(1, 2)).flatten(2) * 2

    model, args = Dropping().eval(), (torch.randn(1, 9, 2, 8), *torch.randn(2, 1, 2, 9, 8), torch.randn(9, 9))
    fused, report = fuseattn.fuse(fx.symbolic_trace(model), args)
    assert [site.fused for site in report.sites] == [True]
    try:
        assert not torch.allclose(fused(*args), fused.train()(*args))
    except ValueError as error:
        assert "dropout is in training mode" in str(error)


def test_another_number_is_an_error():
    graph = fx.symbolic_trace(lambda x, scale: (x @ x.transpose(1, 2) * scale).softmax(-1) @ x)
    x = inputs()[0]
    fused, _ = fuseattn.fuse(graph, (x, 0.5))
    assert_like_eager(fused(x, 0.5), graph, (x, 0.5))
    with pytest.raises(ValueError, match=r"'scale' is 0.25, but the module was fused for 0.5"):
        fused(x, 0.25)


def test_another_device_is_an_error_only_where_the_site_names_one():
    def attend(x, rate):
        return F.dropout((x @ x.transpose(1, 2)).softmax(-1), rate) @ x

    x = inputs()[0]
    plain, drawing = (fuseattn.fuse(fx.symbolic_trace(attend), (x, rate))[0] for rate in (0.0, 0.5))
    assert plain(x.to("meta"), 0.0).is_meta
    with pytest.raises(ValueError, match="is on meta, but the module was fused for cpu"):
        drawing(x.to("meta"), 0.5)


def test_a_gradient_that_the_example_did_not_ask_for_is_an_error():
    def program(q, v):
        s = q @ q.transpose(1, 2)
        return s.softmax(-1) @ v, s.logsumexp(-1)

    q, v = inputs()[0], inputs()[0].requires_grad_()
    with torch.enable_grad():
        fused, report = fuseattn.fuse(fx.symbolic_trace(program), (q, v))
        assert report.sites[0].fused and not fused(q, v)[1].requires_grad
        with pytest.raises(ValueError, match="requires a gradient, but did not when the module was fused"):
            fused(q.requires_grad_(), v)
    assert_like_eager(fused(q, v), program, (q, v))


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_keeps_the_check_of_its_dtypes(strict):
    model, fused = fused_attention()
    torch.export.save(export(fused, inputs(), strict=strict), file := io.BytesIO())
    loaded, (x, padding) = torch.export.load(io.BytesIO(file.getvalue())).module(), inputs()
    assert_like_eager(loaded(x, padding), model, (x, padding))
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        loaded.to(torch.bfloat16)(x.bfloat16(), padding)


def test_a_copy_compiles_as_one_graph():
    (model, fused), args = fused_attention(), inputs()
    assert_like_eager(torch.compile(fused, backend="aot_eager", fullgraph=True)(*args), model, args)


def test_a_copy_is_exported_again_with_a_named_dim():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT).softmax(-1) @ v

    def qkv(length):
        return tuple(torch.randn(2, 3, length, 16) for _ in "qkv")

    args, shapes = qkv(9), ({2: torch.export.Dim("length", max=512)},) * 3
    fused, report = fuseattn.fuse(torch.export.export(Attention(), args, dynamic_shapes=shapes).module(), args)
    exported, longer = torch.export.export(fused, args, dynamic_shapes=shapes), qkv(70)
    assert report.sites[0].fused
    torch.testing.assert_close(exported.module()(*longer), Attention()(*longer))
