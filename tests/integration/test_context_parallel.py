"""torch's own ring must still run under the backend. It needs a GPU, so one rank runs here in a fake group."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore

from support import qkv

RANKS = 4


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=RANKS)
    yield init_device_mesh("cuda", (RANKS,))
    dist.destroy_process_group()


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def result_and_d_q(function, q, k, v):
    """The fake group gathers copies of this rank's keys. It passes on no sums, so dK and dV mean nothing."""
    out = function(q := q.detach().requires_grad_(), k, v)
    return torch.stack([out.detach(), *torch.autograd.grad(out, q, v)]).float()


@pytest.mark.gpu
@pytest.mark.parametrize("is_balanced", [True, False])
def test_its_ring_runs_though_the_site_was_fused_before(is_balanced, mesh, monkeypatch):
    monkeypatch.setattr(_attention._cp_options, "enable_load_balance", is_balanced)
    args = qkv(1024, size=64, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(attend, backend="fuseattn", dynamic=False)
    result_and_d_q(compiled, *(x[:, :, : 1024 // RANKS].contiguous() for x in args))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), context_parallel(mesh, buffers=[*args], buffer_seq_dims=[2] * 3):
        shards = [x.clone() for x in args]
        got, want = (result_and_d_q(function, *shards) for function in (compiled, attend))
    without_the_ring = result_and_d_q(attend, *shards)
    assert (got - want).norm() < 0.01 * want.norm() < 0.1 * (without_the_ring - want).norm()
