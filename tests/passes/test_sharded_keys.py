"""Keys that are sharded along the sequence, unevenly, on four gloo processes."""

import contextlib
import datetime
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuseattn.cost.exchange import Exchange, Route
from fuseattn.ops.sharded import operators, ring, shares
from support import Recording, qkv, scores

if not dist.is_available() or not dist.is_gloo_available():
    pytest.skip("needs gloo", allow_module_level=True)

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.experimental._context_parallel import _attention as context_parallel

import ranks
from ranks import Noting, assert_fused, beside, spread, whole

RANKS, LENGTH, HEADS = 4, 22, 4  # the ranks hold 6, 6, 6 and 4 tokens
HEAD, SEQUENCE, WHOLE = Shard(1), Shard(2), Replicate()
ROUTES = Route.RING, Route.ZIGZAG, Route.HEADS
RING = ROUTES[:1]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def exchanging(route):
    return mock.patch.object(operators, "fastest_exchange", return_value=Exchange(route, 0, 0))


def operands(queries=LENGTH, **sizes):
    return qkv(queries, LENGTH, **{"batch": 1, "heads": HEADS, "size": 8} | sizes)


def distances(q, k):
    at = torch.arange(k.shape[2])
    return beside(at[-q.shape[2] :, None] - at, q)


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def windowed(q, k, v):
    distance = distances(q, k)
    return scores(q, k).masked_fill((distance < 0) | (distance > 3), -math.inf).softmax(-1) @ v


def with_slopes(q, k, v, slopes):
    distance = distances(q, k)
    return (scores(q, k) - slopes * distance).masked_fill(distance < 0, -math.inf).softmax(-1) @ v


def by_positions(q, k, v, at):
    """Rows that hide every key average them all."""
    return scores(q, k).masked_fill(at[:, None] <= at + 2, -1e9).softmax(-1) @ v


def with_sinks(q, k, v, sinks):
    e = scores(q, k).masked_fill(distances(q, k) < 0, -math.inf).exp()
    return e / (e.sum(-1, keepdim=True) + sinks.exp()) @ v


def with_no_softmax(q, k, v):
    return (scores(q, k).sigmoid() * (distances(q, k) >= 0)) @ v


def grouped(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return windowed(q, k, v)


def for_each_head():
    return *operands(), torch.rand(HEADS, 1, 1)


def case(name, program, tensors, placements, routes=ROUTES, backend=Recording, **options):
    def run(mesh):
        for route in routes:
            torch.compiler.reset()
            with exchanging(route):
                ranks.compare(mesh, program, tensors(), placements, backend(), **options)

    CHECKS[name] = run


case("dense", attend, operands, [SEQUENCE] * 3)
case("inference", windowed, operands, [SEQUENCE] * 3, trains=False)
case("learned_slopes", with_slopes, for_each_head, [SEQUENCE] * 3 + [WHOLE])
case("permuted_positions", by_positions, lambda: (*operands(), torch.randperm(LENGTH)), [SEQUENCE] * 3 + [Shard(0)])
case("sinks", with_sinks, for_each_head, [SEQUENCE] * 3 + [WHOLE])
case("no_softmax", with_no_softmax, operands, [SEQUENCE] * 3)
case("grouped_heads", grouped, lambda: operands(heads=8, kv_heads=4), [SEQUENCE] * 3)
case("decode", with_slopes, lambda: (*operands(1), torch.rand(HEADS, 1, 1)), [WHOLE, *[SEQUENCE] * 2, WHOLE], RING)
case(
    "decode_with_sinks",
    with_sinks,
    lambda: (*operands(2), torch.rand(HEADS, 1, 1)),
    [WHOLE, *[SEQUENCE] * 2, WHOLE],
    RING,
)
case("inductor", lambda *x: checkpoint(windowed, *x, use_reentrant=False), operands, [SEQUENCE] * 3, RING, Noting)
DECLINED = {"routes": RING, "trains": False}
case("whole_values", attend, operands, [SEQUENCE, SEQUENCE, WHOLE], declined="not sharded alike", **DECLINED)
case(
    "sharded_matrix",
    lambda q, k, v, bias: (scores(q, k) + bias).softmax(-1) @ v,
    lambda: (*operands(), torch.randn(LENGTH, LENGTH)),
    [SEQUENCE] * 3 + [Shard(0)],
    declined="queries by keys is sharded",
    **DECLINED,
)


@check
def a_mask_that_each_rank_computes_is_never_built(mesh):
    ranks.compare(mesh, windowed, operands(), [SEQUENCE] * 3, backend := Recording())
    (call,) = backend.calls("sharded_attention")
    assert call.args[3] == [] and "arange" not in backend.graphs[0].code


@check
def beside_sharded_heads(_):
    mesh = init_device_mesh("cpu", (2, 2))
    for route in ROUTES:
        torch.compiler.reset()
        with exchanging(route):
            placements = [[HEAD, SEQUENCE]] * 3 + [[WHOLE, WHOLE]]
            ranks.compare(mesh, with_slopes, for_each_head(), placements, Recording())


@check
def a_window_talks_only_to_its_neighbour(mesh):
    args = [spread(x, mesh, SEQUENCE) for x in operands()]
    with exchanging(Route.RING), mock.patch.object(ring, "all_to_all", wraps=ring.all_to_all) as all_to_all:
        torch.compile(windowed, backend=Recording())(*args)
    targets = [[n for n, count in enumerate(call.args[2]) if count] for call in all_to_all.call_args_list]
    assert targets == [[*range(mesh.get_rank() + 1, RANKS)][:1]] * 2  # K and V


@check
def the_backward_pass_drops_what_the_forward_pass_did(mesh):
    for route in ROUTES:
        torch.compiler.reset()
        q, k, _ = operands()
        q, k, v = (spread(x, mesh, SEQUENCE).requires_grad_() for x in (q, k, torch.eye(LENGTH).repeat(1, HEADS, 1, 1)))
        backend = Recording()
        with exchanging(route):
            out = torch.compile(lambda q, k, v: F.dropout(scores(q, k).softmax(-1), 0.5) @ v, backend=backend)(q, k, v)
            out.backward(torch.ones_like(out))
        kept = whole(out) != 0
        assert 0.4 < kept.float().mean() < 0.6
        assert_close(whole(out), scores(whole(q), whole(k)).softmax(-1) * kept * 2)
        assert_close(whole(v.grad)[..., 0], whole(out).sum(-2))
        assert_fused(backend)


@check
def sdpa_unless_torchs_own_ring_runs_it(mesh):
    @register_sharding(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    def as_on_a_gpu(*args, **kwargs):
        return [([HEAD] * 2, [HEAD] * 3 + [None] * (len(args) - 3))]

    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    ranks.compare(mesh, program, operands(), [SEQUENCE] * 3, Recording())
    torch.compiler.reset()
    context_parallel._enable_cp_dtensor_dispatcher()
    try:
        ranks.compare(mesh, program, operands(), [SEQUENCE] * 3, Recording(), "context parallelism", trains=False)
    finally:
        context_parallel._disable_cp_dtensor_dispatcher()


@check
def one_ranks_scan_visits_everything(mesh):
    """As it does where its kernels fail to build."""
    shares._known.clear()
    every_key = mock.patch.object(shares, "_by_evaluation", return_value=torch.ones(LENGTH))
    with every_key if mesh.get_rank() == 1 else contextlib.nullcontext():
        ranks.compare(mesh, windowed, operands(), [SEQUENCE] * 3, Recording())


def second_graphs_keys(mesh, lengths, placement):
    """Each rank's count, as the operator is given it. Two graphs must serve all the lengths."""
    backend = Recording()
    compiled = torch.compile(by_positions, backend=backend)
    for length in lengths:
        plain = [x.requires_grad_() for x in qkv(length, batch=1, heads=HEADS, size=8)]
        args, at = [spread(x.detach(), mesh, SEQUENCE).requires_grad_() for x in plain], torch.randperm(length)
        got, want = whole(compiled(*args, spread(at, mesh, placement))), by_positions(*plain, at)
        (got.square().sum() + want.square().sum()).backward()
        assert_close([got, *(whole(x.grad) for x in args)], [want, *(x.grad for x in plain)])
    assert_fused(backend, 2)
    *_, keys, _bandwidth, _exposed = backend.calls("sharded_attention")[1].args
    return keys


@check
def dynamic_lengths(mesh):
    """From 22 to 23, only the last rank's shard changes."""
    assert all(isinstance(n, torch.fx.Node) for n in second_graphs_keys(mesh, (22, 23, 41, 14), WHOLE))


@check
def a_gathered_vector_makes_the_length_static_on_every_rank(mesh):
    assert second_graphs_keys(mesh, (22, 23), Shard(0)) == [6, 6, 6, 5]


@check
def a_rank_that_falls_silent_gives_the_others_torchs_error(mesh):
    group = dist.new_group()
    args = [spread(x, DeviceMesh.from_group(group, "cpu"), SEQUENCE) for x in operands()]
    compiled = torch.compile(attend, backend=Recording())
    compiled(*args)
    dist.barrier()
    group.set_timeout(datetime.timedelta(seconds=1))
    if mesh.get_rank() < RANKS - 1:
        with pytest.raises(RuntimeError, match="gloo"):
            compiled(*args)
    dist.barrier()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return ranks.failures_of(__name__, RANKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_ranks(name, failures):
    ranks.assert_passed(name, failures)
