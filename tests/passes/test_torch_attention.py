"""torch's own attention is taken over, with its own semantics."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from support import assert_declined, assert_fuses, qkv, scores


def keep(*shape):
    mask = torch.rand(shape) < 0.6
    mask[..., 0, :] = shape[-2] == 1
    return mask


ARGUMENTS = {
    "plain": dict,
    "causal from the first key": lambda: {"is_causal": True},
    "scale": lambda: {"scale": -0.7},
    "boolean mask": lambda: {"attn_mask": keep(7, 12)},
    "padding": lambda: {"attn_mask": keep(2, 1, 1, 12)},
    "additive mask": lambda: {"attn_mask": torch.randn(3, 7, 12).masked_fill(~keep(7, 12), -inf)},
    "finite mask": lambda: {"attn_mask": ~keep(2, 1, 7, 12) * torch.finfo(torch.float32).min},
}


@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_sdpa(arguments, kernel):
    named = arguments()
    mask = named.pop("attn_mask", None)
    with sdpa_kernel([kernel, SDPBackend.MATH]):
        assert_fuses(lambda *args: F.scaled_dot_product_attention(*args, **named), *qkv(7, 12), mask)


@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 8), (12, 8), (12, 4)],
        [(2, 7, 8), (1, 12, 8), (1, 12, 8)],
        [(2, 2, 3, 7, 8), (2, 1, 3, 12, 8), (2, 1, 3, 12, 8)],
        [(2, 6, 7, 8), (2, 2, 12, 8), (2, 2, 12, 8)],
        [(2, 6, 7, 8), (2, 3, 12, 8), (2, 1, 12, 4)],
    ],
)
def test_sdpa_at_any_rank_and_with_grouped_heads(shapes):
    grouped = len(shapes[0]) == 4
    assert_fuses(lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=grouped), *map(torch.randn, shapes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sdpa_adds_a_finite_mask_in_float32(dtype):
    mask = (~keep(7, 12) * torch.finfo(dtype).min).to(dtype)
    assert_fuses(lambda *args: F.scaled_dot_product_attention(*args), *qkv(7, 12, dtype=dtype), mask)


def test_sdpa_keeps_the_layout_of_its_queries():
    q, k, v = (x.transpose(1, 2) for x in qkv(5, heads=5))
    assert_fuses(lambda *args: F.scaled_dot_product_attention(*args), q, k, v)


def test_sdpa_with_dropout():
    assert_fuses(lambda *args: F.scaled_dot_product_attention(*args, dropout_p=1e-12), *qkv(7))


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.eval(), call

    def forward(self, *args):
        # Traced, the layer takes its slow path, whose strides differ from the fast one's under any backend.
        return tree_map_only(torch.Tensor, torch.Tensor.contiguous, self.call(self.layer, *args))


def sequences():
    """Targets, memory, a causal mask for the targets, and their padding."""
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    return torch.randn(2, 7, 16), torch.randn(2, 7, 16), torch.ones(7, 7, dtype=torch.bool).triu(1), padding


CALLS = {
    "self": lambda m, x, y, future, padding: m(x, x, x, need_weights=False)[0],
    "cross": lambda m, x, y, future, padding: m(x, y, y, need_weights=False)[0],
    "weights dropped": lambda m, x, y, future, padding: m(x, x, x, attn_mask=future)[0],
    "padding": lambda m, x, y, future, padding: m(x, x, x, padding, need_weights=False)[0],
    "both masks": lambda m, x, y, future, padding: m(x, x, x, padding, False, future)[0],
    "empty rows": lambda m, x, y, future, padding: m(x, y, y, padding.flip(1), False, future)[0],
    "causal": lambda m, x, y, future, padding: m(x, y, y, None, False, future, is_causal=True)[0],
    "bias for each head": lambda m, x, y, future, padding: m(x, x, x, attn_mask=y[..., :7].repeat(2, 1, 1))[0],
    "unbatched": lambda m, x, y, future, padding: m(x[0], y[0], y[1], padding[1])[0],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_multihead_attention(call):
    assert_fuses(Calling(nn.MultiheadAttention(16, 2, batch_first=True), call), *sequences())


@pytest.mark.parametrize("option", [{"add_bias_kv": True}, {"add_zero_attn": True}, {"bias": False}, {"dropout": 0.5}])
def test_multihead_attention_with_the_batch_second(option):
    def call(layer, x, y, future, padding):
        x, y = x.transpose(0, 1), y.transpose(0, 1)
        return layer(x, y, y, padding, attn_mask=future)[0]

    assert_fuses(Calling(nn.MultiheadAttention(16, 2, **option), call), *sequences())


def test_multihead_attention_that_returns_its_weights():
    model = Calling(nn.MultiheadAttention(16, 2, batch_first=True), lambda layer, x: layer(x, x, x))
    assert assert_fuses(model, torch.randn(2, 7, 16)).calls("weights")


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [0, 1, 2])
def test_encoder_layer(norm_first, masks):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=norm_first)
    x, _, *both = sequences()
    assert_fuses(Calling(layer, lambda layer, *args: layer(*args)), x, *both[:masks])


def test_decoder_layer():
    def call(layer, x, y, future, padding):
        return layer(x, y, future, memory_key_padding_mask=padding)

    assert_fuses(Calling(nn.TransformerDecoderLayer(16, 2, 32, batch_first=True), call), *sequences(), sites=2)


def test_the_option_that_leaves_them_alone():
    off = {"because": "take_over_sdpa", "take_over_sdpa": False}
    assert_declined(lambda *args: F.scaled_dot_product_attention(*args), *qkv(7), **off)
    assert_declined(Calling(nn.MultiheadAttention(16, 2, batch_first=True), CALLS["self"]), *sequences(), **off)
    assert_fuses(lambda q, k, v: scores(q, k).softmax(-1) @ v, *qkv(7), take_over_sdpa=False)
