"""A module from `fuse` under torchax."""

import pytest
import torch
import torch.nn.functional as F

import forms
import fuseattn
import tpu
from support import qkv, scores
from tpu import jax, torchax


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.projection(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("prepare", [pytest.param(lambda module: module, marks=pytest.mark.sampled), torchax.compile])
def test_a_module_that_is_moved_to_jax(prepare):
    model, x = Layer(), torch.randn(1, 40, 32)
    expected = model(x).detach()
    fused, _ = fuseattn.fuse(torch.export.export(model, (x,)).module(), (x,))
    with tpu.interpreting() as points, torchax.default_env():
        found = prepare(fused.to("jax"))(x.to("jax")).to("cpu")
    torch.testing.assert_close(found, expected)
    assert len(points) == 2  # one for each head


@pytest.mark.sampled
def test_no_gradients_where_it_was_fused_for_inference():
    ours = tpu.fused(forms.attend, qkv())
    with pytest.raises(NotImplementedError, match="fused for inference"):
        jax.eval_shape(jax.grad(lambda *arrays: ours.function(*arrays).sum()), *ours.arrays)
    with pytest.raises(ValueError, match="was fused for"):
        ours.function(*(x[:1] for x in ours.arrays))


def test_integers_beyond_32_bits_are_declined():
    program = forms.attention(lambda s, i, j: s.masked_fill((i * 2654435761 + j) % 7 == 0, -torch.inf))
    with pytest.raises(NotImplementedError, match="more than 32 bits"):
        tpu.fused(program, qkv()).lowered()
    with jax.enable_x64(True):
        assert tpu.assert_runs(program, qkv()) == (set(), [])


def test_a_limit_of_the_largest_integer():
    program = forms.attention(lambda s, i, j, window: s.masked_fill((j > i) | (j + window < i), -torch.inf))
    window = torch.tensor([5, 2**31 - 1]).view(2, 1, 1, 1)
    assert tpu.assert_runs(program, (*qkv(heads=1), window))[0] == {"prefill"}


def test_dropout():
    """Values that are an identity matrix make the result show the mask, and their gradient the backward pass's."""
    q, k, _ = qkv(128, batch=1, heads=2)
    args = q, k, torch.eye(128).repeat(1, 2, 1, 1)
    ours = tpu.fused(lambda q, k, v: F.dropout(scores(q, k).softmax(-1), 0.25) @ v, args, trains=True)

    def with_key(seed, *arrays):
        with torchax.default_env().override_property(prng=jax.random.key(seed)):
            return ours.function.__wrapped__(*arrays)

    seeded = tpu.Fused(ours.report, jax.jit(with_key), [0, *ours.arrays])
    ((out,), found), points = seeded.interpreted()
    assert points and seeded.lowered() == {"prefill", "backward_dq", "backward_dk_dv"}
    kept = out != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.012)
    assert (kept[0, 0] == kept[0, 1]).float().mean().item() == pytest.approx(0.625, abs=0.02)
    (expected,), wanted = tpu.gradients(lambda q, k, v: (scores(q, k).softmax(-1) * kept / 0.75) @ v, args)
    torch.testing.assert_close([out, *found], [expected, *wanted])


def test_other_draws_are_left_to_torchax():
    tpu.fused(forms.attend, qkv()).lowered()  # which defines the operators
    with torchax.default_env():
        drawn = torch.ops.aten.randint.low(3, 6, [200], dtype=torch.int64, device="jax")
    assert set(drawn.tolist()) == {3, 4, 5}


def test_a_write_to_a_slice_in_a_functional_graph():
    def program(q, k, v):
        weights, v = scores(q, k).softmax(-1), v.clone()
        v[:, :, ::2].mul_(-2)
        return weights @ v

    assert tpu.assert_runs(program, qkv(), functional=True)[0] == {"prefill"}
