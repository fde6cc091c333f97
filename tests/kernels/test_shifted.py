"""The kernel for a relative shift: on a GPU, or in Triton's interpreter as test_interpreter.py runs it."""

import pytest
import torch
import torch.nn.functional as F

from fuseattn.kernels.devices import INTERPRETING

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]


@pytest.mark.parametrize(
    "batch, queries, keys, size, first, dtype",
    [
        ((2,), 70, 90, 24, 69, torch.float16),
        ((1,), 20, 40, 300, 11, torch.float16),
        ((), 300, 33, 16, 5, torch.bfloat16),
        ((1,), 9, 200, 130, 30, torch.float32),
    ],
)
def test_it_gives_the_diagonals_of_the_matmul(batch, queries, keys, size, first, dtype):
    device = "cpu" if INTERPRETING else "cuda"
    left, right = (torch.randn(*batch, rows, size, device=device).to(dtype) for rows in (2 * queries, 159))
    got = torch.ops.fuseattn.shifted_products(left, right, first, queries, keys)
    whole = F.pad(left.double() @ right.double().mT, (400, 400)).unflatten(-2, (2, queries))
    want = torch.stack([whole[..., i, 400 + first - i :][..., : got.shape[-1]] for i in range(queries)], -2)
    assert keys <= got.shape[-1] and got.shape[-1] % 16 == 0
    torch.testing.assert_close(got, want.to(dtype))
