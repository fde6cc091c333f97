"""Every rank's kernels over sharded keys, on threads of one device: a GPU, or Triton's interpreter."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from dispatchers import after_each
from forms import FORMS
from fuseattn.cost.exchange import Exchange, Route, shard_lengths
from fuseattn.ir.text import spec_text
from fuseattn.kernels.backward.call import Backward
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.ops.sharded import operators, reshard, ring, shares, zigzag
from fuseattn.passes import planning
from support import Recording, gradients, qkv

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
RANKS = 3


class Threads:
    """The collectives of a group whose ranks are threads, on one stream."""

    def __init__(self):
        self.own, self._barrier, self._given = threading.local(), threading.Barrier(RANKS, timeout=300), [None] * RANKS

    def _of_all(self, own):
        self._given[self.own.rank] = own
        self._barrier.wait()
        given = list(self._given)
        self._barrier.wait()
        return given

    def all_to_all(self, flat, received, sent, group):
        pieces = [split[self.own.rank] for split in self._of_all(flat.split(sent))]
        assert [*map(len, pieces)] == received
        return torch.cat(pieces)

    def all_gather(self, tensor, ranks, group):
        return torch.cat(self._of_all(tensor))

    def run(self, function):
        def as_rank(rank):
            self.own.rank = rank
            try:
                return function(rank)
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(RANKS) as pool:
            return list(pool.map(as_rank, range(RANKS)))


@pytest.fixture
def threads(monkeypatch):
    threads = Threads()
    for module in (ring, reshard, shares, zigzag):
        monkeypatch.setattr(module, "awaited", lambda tensor: tensor)
        name = "all_gather" if module is shares else "all_to_all"
        monkeypatch.setattr(module, name, getattr(threads, name))
    return threads


@pytest.mark.parametrize("form, route", [("window", Route.RING), ("documents", Route.ZIGZAG), ("alibi", Route.HEADS)])
def test_the_ranks_give_what_one_call_does(form, route, threads, monkeypatch):
    monkeypatch.setattr(planning, "pays_to_keep_residual", lambda *_: False)
    if INTERPRETING:
        q, k, v = qkv(520, batch=1, heads=3 if route is Route.HEADS else 1, dtype=torch.float16)
    else:
        q, k, v = qkv(4099, batch=2, heads=12, kv_heads=4, size=128, dtype=torch.bfloat16, device="cuda")
    (program, extras), calls = FORMS[form](q, k), []
    with after_each(Backward, calls.append):
        gradients(torch.compile(lambda *args: program(*args, *extras), backend=Recording()), (q, k, v))
    (whole,), lengths = calls, shard_lengths(q.shape[2], RANKS)
    call = whole.forward
    tensors, scalars = [x.detach() for x in call.captured.tensors], call.captured.scalars

    def of_rank(rank):
        q, k, v, d_out = (x.detach().split(lengths, 3)[rank] for x in (call.q, call.k, call.v, whole.d_out))
        site = q, k, v, tensors, scalars, spec_text(call.spec), [128, 128], "", rank, lengths, lengths, 1.0
        out, statistics = torch.ops.fuseattn.sharded_forward(*site)
        wanted = [True] * 3 + [False] * len(tensors)
        return out, *torch.ops.fuseattn.sharded_backward(*site, out, statistics, d_out, None, wanted)

    with mock.patch.object(operators, "fastest_exchange", return_value=Exchange(route, 0, 0)) as choice:
        results = threads.run(of_rank)
    assert choice.call_args.args[0].shares[0][5] == 0 < choice.call_args.args[0].shares[5][5]
    for parts, want in zip(zip(*results, strict=True), (call.out, whole.d_q, whole.d_k, whole.d_v), strict=True):
        assert (torch.cat(parts, 3) - want).float().norm() <= 3 * torch.finfo(q.dtype).eps * want.float().norm()
