"""DDP, FSDP2 and DTensors on two gloo processes. One spawn runs every check, and each is then reported as a test."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support import Recording, qkv, scores

if not dist.is_available() or not dist.is_gloo_available():
    pytest.skip("needs gloo", allow_module_level=True)

from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ranks
from ranks import Noting, assert_fused, beside, spread, whole

RANKS, LENGTH, HEADS = 2, 6, 4
WIDTH = 512  # a square weight then fills the smallest bucket that DDP allows
BATCH, HEAD, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
# Older versions of DTensor cannot multiply a batch of sharded heads, even in eager.
ROWS = 2 if torch.__version__ >= "2.14" else 1
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.count += "c10d" in op.namespace
        return op(*args, **(kwargs or {}))


class Silent(Recording):
    """Also checks that neither pass of a graph communicates."""

    def __call__(self, graph, inputs):
        super().__call__(graph, inputs)

        def run(*inputs):
            with Collectives() as collectives:
                results = graph(*inputs)
                if leaves := [x for x in inputs if getattr(x, "requires_grad", False)]:
                    torch.autograd.grad(results, leaves, [x.detach() for x in results], retain_graph=True)
            assert not collectives.count
            return results

        return run


def compare(mesh, program, tensors, placements, backend=None, declined=None, trains=True):
    backend = backend or (Recording() if declined else Silent())
    ranks.compare(mesh, program, tensors, placements, backend, declined, trains)


def operands(batch=ROWS, heads=HEADS, **sizes):
    return qkv(LENGTH, batch=batch, heads=heads, size=8, **sizes)


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def biased(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def alibi(q, k, v):
    at, heads = torch.arange(q.shape[2]), torch.arange(1, HEADS + 1)[:, None, None]
    bias = (2.0**-heads * (at - at[:, None])).masked_fill(at > at[:, None], -math.inf)
    return biased(q, k, v, beside(bias, q))


def grouped(q, k, v):
    def repeated(x):
        return x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2)

    return attend(q, repeated(k), repeated(v)).transpose(1, 2).contiguous()


def with_sinks(q, k, v, sinks):
    s = scores(q, k).mul_(0.5)
    return torch.cat([s, sinks.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def with_row_sums(q, k, v):
    e = scores(q, k).exp()
    total = e.sum(-1, keepdim=True)
    return e / total @ v, total


def case(name, program, tensors, placements, **options):
    CHECKS[name] = lambda mesh: compare(mesh, program, tensors(), placements, **options)


def with_bias(*shape, **sizes):
    return lambda: (*operands(**sizes), torch.randn(shape))


case("inference", alibi, operands, [HEAD] * 3, trains=False)
case("replicated", attend, operands, [WHOLE] * 3)
case("batch", biased, with_bias(HEADS, LENGTH, LENGTH, batch=4), [BATCH] * 3 + [WHOLE])
case("queries", alibi, operands, [SEQUENCE, WHOLE, WHOLE])
case("sharded_bias", biased, with_bias(HEADS, LENGTH, LENGTH), [HEAD] * 3 + [Shard(0)])
case("replicated_bias", biased, with_bias(HEADS, LENGTH, LENGTH), [HEAD] * 3 + [WHOLE])
case("replicated_keys", attend, lambda: operands(batch=1), [HEAD, WHOLE, WHOLE])
case("grouped_heads", grouped, lambda: operands(heads=8, kv_heads=4), [HEAD] * 3)
case("one_head_a_rank", grouped, lambda: operands(kv_heads=2), [HEAD] * 3)
case("one_key_head", grouped, lambda: operands(batch=1, kv_heads=1), [HEAD, WHOLE, WHOLE])
case("sinks", with_sinks, with_bias(HEADS, 1, 1), [HEAD] * 3 + [Shard(0)])
case("row_sums", with_row_sums, operands, [HEAD] * 3)
case("partial", attend, operands, [WHOLE, WHOLE, Partial()], declined="partial", trains=False)
case("uneven", attend, lambda: qkv(5), [SEQUENCE, WHOLE, WHOLE], declined="uneven", trains=False)


@check
def sdpa(mesh):
    @register_sharding(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    def as_on_a_gpu(*args, **kwargs):
        return [([HEAD] * 2, [HEAD] * 3 + [None] * (len(args) - 3))]

    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compare(mesh, program, operands(batch=2, kv_heads=2), [HEAD] * 3)


@check
def inductor_on_sharded_heads(mesh):
    def program(q, k, v, bias):
        return checkpoint(biased, q, k, v, bias.tanh(), use_reentrant=False)

    compare(mesh, program, with_bias(HEADS, LENGTH, LENGTH)(), [HEAD] * 3 + [WHOLE], Noting())


@check
def traffic_is_one_ranks(mesh):
    def traffic(*args):
        backend = Recording()
        torch.compile(attend, backend=backend, dynamic=False)(*args)
        return backend.sites[0].hbm_bytes_before, backend.sites[0].hbm_bytes_after

    sharded = [spread(x, mesh, HEAD) for x in operands()]
    assert traffic(*sharded) == traffic(*(x.to_local() for x in sharded))


@check
def dropout_differs_between_ranks(mesh):
    q, k, _ = qkv(16, batch=ROWS, heads=2)
    q, k, v = (spread(x, mesh, HEAD).requires_grad_() for x in (q, k, torch.eye(16).repeat(ROWS, 2, 1, 1)))
    backend = Recording()
    out = torch.compile(lambda: F.dropout(scores(q, k).softmax(-1), 0.5) @ v, backend=backend)()
    out.backward(torch.ones_like(out))
    kept = whole(out) != 0
    assert 0.35 < (kept[:, 0] == kept[:, 1]).float().mean() < 0.65
    assert_close(whole(out), scores(whole(q), whole(k)).softmax(-1) * kept * 2)
    assert_close(whole(v.grad)[..., 0], whole(out).sum(-2))
    assert_fused(backend)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.o(biased(q, k, v, beside(mask, q)).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        at = torch.arange(x.shape[1])
        mask = torch.where((at <= at[:, None]) & ((x[:, None, None, :, 0] > -1) | (at == 0)), 0.0, -math.inf)
        for block in self.blocks:
            x = block(x, mask)
        return x


def assert_same_step(call, model, reference, batches):
    """`batches` holds each rank's. The reference takes them all, with no other process."""
    out, want = call(batches[dist.get_rank()]), reference(torch.cat(batches))
    assert_close(out, want.chunk(RANKS)[dist.get_rank()], atol=1e-4, rtol=1e-4)
    (out.square().mean() + want.square().mean()).backward()
    got, want = ([whole(weight.grad) for weight in one.parameters()] for one in (model, reference))
    assert_close(got, want, atol=1e-5, rtol=1e-4)


def twins(layers=2):
    model = Model(layers)
    return model, copy.deepcopy(model), list(torch.randn(RANKS, 2, LENGTH, WIDTH))


def tensor_parallel(mesh, local):
    model, reference, batches = twins(1)
    plan = {name: ColwiseParallel(use_local_output=local) for name in "qkv"} | {"o": RowwiseParallel()}
    parallelize_module(model.blocks[0], mesh, plan)
    backend, batches = Recording(), [batches[0][:ROWS]] * RANKS
    compiled = torch.compile(model, backend=backend)
    assert_same_step(compiled, model, reference, batches)
    with torch.no_grad():
        assert_close(compiled(batches[0]), reference(batches[0]))
    assert_fused(backend, 2)


CHECKS["parallel_modules_with_local_tensors"] = lambda mesh: tensor_parallel(mesh, True)
CHECKS["parallel_modules_with_dtensors"] = lambda mesh: tensor_parallel(mesh, False)


@check
def ddp(mesh):
    """Dynamo cuts the graph at the buckets, so the mask is built in one piece and loaded in the others."""
    for backend, layers in ((Noting(), 1), (Recording(), 2)):
        model, reference, batches = twins(layers)
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
        assert_same_step(torch.compile(wrapped, backend=backend), model, reference, batches)
        assert len(backend.graphs) > layers
        assert_fused(backend, layers)


@check
def ddp_split_within_a_site(mesh):
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.table = nn.Parameter(torch.ones(())), nn.Parameter(torch.randn(WIDTH, WIDTH))

        def forward(self, x):
            x = x[..., :8] * self.gain
            return (scores(x, x) + self.table[:LENGTH, :LENGTH]).softmax(-1) @ x

    model, backend = Biased(), Recording()
    reference, wrapped = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    assert_same_step(torch.compile(wrapped, backend=backend), model, reference, twins(0)[2])
    (site,) = backend.sites
    assert not site.fused and "optimize_ddp" in site.hint


@check
def fsdp(mesh):
    model, reference, batches = twins()
    backend = Noting()
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    assert_same_step(fully_shard(model, mesh=mesh), model, reference, batches)
    assert backend.sites and all(site.fused for site in backend.sites)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return ranks.failures_of(__name__, RANKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, failures):
    ranks.assert_passed(name, failures)
