"""With `batch_invariant`, a sequence gives the same bits whatever shares its batch, and however far that pads it."""

import pytest
import torch

from caches import over_cache
from fuseattn.kernels.devices import INTERPRETING
from support import Recording, assert_like_eager, qkv


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("queries", [1, 150])
def test_alone_and_in_a_batch(device, queries):
    small = device == "cpu"
    sizes = {"batch": 3, "heads": 4, "size": 16} if small else {"batch": 40, "heads": 32, "size": 128}
    keys = 700 if small else 5000
    dtype = torch.float32 if small and not INTERPRETING else torch.float16
    q, k, v = qkv(queries, keys, kv_heads=2, device=device, dtype=dtype, **sizes)
    lengths = torch.linspace(keys * 0.6, keys, len(q), device=device).long()
    program, backend = over_cache(lambda _, k, v: (k, v)), Recording(batch_invariant=True)
    compiled, own = torch.compile(program, backend=backend), int(lengths[0])
    together = compiled(q, lengths, k, v)
    assert_like_eager(together, program, (q, lengths, k, v))
    for batch, capacity in ((1, own), (2, keys)):
        apart = compiled(q[:batch], lengths[:batch], k[:batch, :, :capacity], v[:batch, :, :capacity])
        assert torch.equal(apart[0], together[0])
    assert backend.sites and all(site.fused for site in backend.sites)
