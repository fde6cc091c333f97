"""The forward-mode kernel against eager: on a GPU, or in Triton's interpreter as test_interpreter.py runs it."""

import pytest
import torch

from forms import FORMS, NO_SOFTMAX, with_jvp
from fuseattn.kernels.devices import INTERPRETING
from support import Recording, assert_like_eager, qkv

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]


@pytest.mark.parametrize(
    "form, dtype",
    [
        ("dense", torch.float32),
        ("window", torch.float16),
        ("bias", torch.float16),
        ("documents", torch.float16),
        ("weights_dropped", torch.float16),
        ("sink_and_logsumexp", torch.float16),
        ("normalised_squares", torch.bfloat16),
    ],
)
def test_masks_and_scores(form, dtype):
    device = "cpu" if INTERPRETING else "cuda"
    q, k, v = qkv(70, 150, batch=1, heads=2, kv_heads=1, size=24, value_size=16, device=device, dtype=dtype)
    attend, extras = (FORMS | NO_SOFTMAX)[form](q, k)
    program, args, backend = with_jvp(attend), (q, k, v, *extras), Recording()
    assert_like_eager(torch.compile(program, backend=backend, fullgraph=True)(*args), program, args)
    assert [site.fused for site in backend.sites] == [True]
