"""Runs programs with their attention fused, and holds the results against eager's."""

import contextlib

import pytest
import torch
from torch.utils import _pytree as pytree

from fuseattn import fuse
from fuseattn.fusion import rewrite
from fuseattn.options import Options

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.skipif(not HAS_HOPPER, reason="sm_90")(test))


class Recording:
    """A backend that fuses and then runs the graph as it is. It keeps the graphs and their sites."""

    def __init__(self, **options):
        self.options = Options(**options)
        self.graphs, self.sites = [], []

    def __call__(self, graph, inputs):
        self.sites += rewrite(graph, inputs, self.options)
        self.graphs.append(graph)
        return graph

    def calls(self, name):
        target = getattr(torch.ops.fuseattn, name).default
        modules = [part for graph in self.graphs for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        return [node for part in modules for node in part.graph.nodes if node.target is target]


@contextlib.contextmanager
def matmul_precision(precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def qkv(queries=37, keys=None, *, batch=2, heads=3, kv_heads=None, size=16, value_size=None, **placement):
    kv = (batch, kv_heads or heads, keys or queries)
    shapes = (batch, heads, queries, size), (*kv, size), (*kv, value_size or size)
    return tuple(torch.randn(shape).to(**placement) if placement else torch.randn(shape) for shape in shapes)


def scores(q, k):
    return q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5


def positions(q, k):
    """Queries as a column, ending where the keys end, and keys as a row."""
    queries, keys = q.shape[-2], k.shape[-2]
    return torch.arange(keys - queries, keys, device=q.device)[:, None], torch.arange(keys, device=q.device)


def widened(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.to(torch.float64 if x.dtype == torch.float32 else torch.float32)
    return x


def assert_like_eager(got, program, args):
    """Eager's shapes, types, strides and NaNs, and at most twice its error against a run in higher precision."""
    with torch.no_grad():
        eager = program(*args)
        exact = eager if isinstance(program, torch.nn.Module) else program(*map(widened, args))
    for have, want, truth in zip(*map(pytree.tree_leaves, (got, eager, exact)), strict=True):
        if want is None:
            assert have is None
            continue
        assert (have.shape, have.dtype) == (want.shape, want.dtype)
        assert all(a == b for a, b, size in zip(have.stride(), want.stride(), want.shape, strict=True) if size > 1)
        assert torch.equal(have.isnan(), want.isnan())
        finite = want.isfinite() & truth.isfinite()
        have, want, truth = (t[finite].double() for t in (have, want, truth))
        slack = {torch.bfloat16: 2e-3, torch.float16: 3e-4}.get(pytree.tree_leaves(eager)[0].dtype, 5e-6)
        assert (have - truth).norm() <= 2 * (want - truth).norm() + slack * (truth.norm() + 0.01 * truth.numel() ** 0.5)


def run_fused(program, *args, dynamic=False, **options):
    backend = Recording(**options)
    with torch.no_grad():
        assert_like_eager(torch.compile(program, backend=backend, dynamic=dynamic)(*args), program, args)
    return backend


def assert_fuses(program, *args, sites=1, **options):
    backend = run_fused(program, *args, **options)
    assert [site.reason for site in backend.sites] == [None] * sites
    assert len(backend.calls("attention")) == sites
    return backend


def fused_for_any_length(form, **placement):
    """A module that, unlike a compiled one, takes lengths of one too, and what gives its arguments for two lengths."""

    def arguments(queries, keys):
        q, k, v = qkv(queries, keys, heads=4, kv_heads=2, **placement)
        return q, k, v, *form(q, k)[1]

    class Program(torch.nn.Module):
        def forward(self, *args):
            return program(*args)

    example = arguments(5, 37)
    program = form(*example[:2])[0]
    lengths = tuple({n: torch.export.Dim.AUTO for n, size in enumerate(x.shape) if size in (5, 37)} for x in example)
    exported = torch.export.export(Program(), example, dynamic_shapes=(lengths,)).module(check_guards=False)
    fused, report = fuse(exported, example)
    assert [site.fused for site in report.sites] == [True]
    return fused, arguments


def _learning(x):
    return x.detach().requires_grad_(x.is_floating_point()) if isinstance(x, torch.Tensor) else x


def gradients(function, args):
    """The results, and the gradient of each floating argument. It is None where none flows."""
    args = [_learning(x) for x in args]
    results = pytree.tree_leaves(function(*args))
    live = [result for result in results if result.requires_grad]
    seeded = torch.Generator().manual_seed(1)
    upstream = [torch.randn(result.shape, generator=seeded).bfloat16().to(result) for result in live]
    leaves = [x for x in args if getattr(x, "requires_grad", False)]
    return results, torch.autograd.grad(live, leaves, upstream, allow_unused=True)


def assert_gradients_like_eager(function, program, args):
    """Where eager's gradients are finite, at most twice their error against a run in higher precision."""
    (results, got), (eager_results, eager) = gradients(function, args), gradients(program, args)
    exact = gradients(program, [*map(widened, args)])[1]
    assert_like_eager([result.detach() for result in results], program, args)
    assert [result.requires_grad for result in results] == [result.requires_grad for result in eager_results]
    assert_gradients_close(got, eager, exact, results[0].dtype)


def assert_gradients_close(got, eager, exact, dtype):
    slack = {torch.bfloat16: 3e-3, torch.float16: 5e-4}.get(dtype, 1e-5)
    for n, (have, want, truth) in enumerate(zip(got, eager, exact, strict=True)):
        if want is None or have is None:
            assert have is None and (want is None or not want.any()), f"gradient {n}"
            continue
        assert (have.shape, have.dtype) == (want.shape, want.dtype)
        finite = want.isfinite() & truth.isfinite()
        have, want, truth = (t[finite].double() for t in (have, want, truth))
        size = truth.norm() + 0.1 * truth.numel() ** 0.5
        assert (have - truth).norm() <= 2 * (want - truth).norm() + slack * size, f"gradient {n}"


def assert_trains(program, *args, sites=1, dynamic=False):
    backend = Recording()
    assert_gradients_like_eager(torch.compile(program, backend=backend, dynamic=dynamic), program, args)
    assert [site.reason for site in backend.sites] == [None] * sites
    assert len(backend.calls("trainable_attention")) == sites
    return backend


def assert_declined(program, *args, because, **options):
    backend = run_fused(program, *args, **options)
    (site,) = backend.sites
    assert not site.fused and because in site.reason
    assert not backend.calls("attention")
    return site
