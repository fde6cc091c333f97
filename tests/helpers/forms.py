"""Masks and score expressions for the kernel tests. Each makes a program and its further inputs."""

import math

import torch

from support import positions, scores

FORMS, VOTED, ABSORBED, LEARNED, NO_SOFTMAX = {}, {}, {}, {}, {}


def form(make):
    FORMS[make.__name__] = make
    return make


def attention(modify):
    def program(q, k, v, *extras):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return modify(scores(q, k), *positions(q, k), *extras).softmax(-1).to(v.dtype) @ v

    return program


def left_padding(q, k):
    keys = k.shape[2]
    return torch.arange(keys, device=q.device) >= torch.linspace(0, keys * 0.7, len(q), device=q.device)[:, None]


@form
def dense(q, k):
    return attention(lambda s, i, j: s), ()


@form
def causal(q, k):
    return attention(lambda s, i, j: s.masked_fill(j > i, -math.inf)), ()


@form
def window(q, k):
    return attention(lambda s, i, j: s.masked_fill((j > i) | (i - j > 150), torch.finfo(s.dtype).min)), ()


@form
def padded_with_lowest(q, k):
    def modify(s, i, j, valid):
        return s + torch.where((j <= i) & valid[:, None, None], s.new_zeros(()), torch.finfo(s.dtype).min)

    return attention(modify), (left_padding(q, k),)


@form
def padded_with_infinity(q, k):
    return attention(lambda s, i, j, ok: s.masked_fill((j > i) | ~ok[:, None, None], -math.inf)), (left_padding(q, k),)


@form
def cache_position(q, k):
    last = torch.linspace(0, k.shape[2] * 0.6, len(q), device=q.device).long()
    return attention(lambda s, i, j, last: s.where(j <= last.view(-1, 1, 1, 1), -math.inf)), (last,)


@form
def documents(q, k):
    def modify(s, i, j, ids):
        return s.masked_fill((ids[:, -len(i) :, None] != ids[:, None, :])[:, None], -math.inf)

    return attention(modify), ((torch.rand(len(q), k.shape[2]) < 0.005).cumsum(1).to(q.device),)


@form
def listed_blocks(q, k):
    """As a `BlockMask` gives, beside a mask that only a scan can bound."""
    listed = torch.rand(len(q), 1, q.shape[2] // 128 + 1, k.shape[2] // 128 + 1) < 0.5
    listed[..., 0] = True

    def modify(s, i, j, listed):
        rows = torch.arange(len(i), device=i.device)[:, None]
        return s.where(listed[:, :, rows // 128, j // 128] & (j % 50 <= i % 60), -math.inf)

    return attention(modify), (listed.to(q.device),)


@form
def window_and_first_keys(q, k):
    return attention(lambda s, i, j: s.where((j <= i) & ((j < 4) | (i - j < 40)), -math.inf)), ()


@form
def mask_tensor(q, k):
    i, j = positions(q, k)
    keep = (j <= i) & left_padding(q, k)[:, None, None]
    return attention(lambda s, i, j, mask: s + mask), (torch.where(keep, 0.0, torch.finfo(q.dtype).min).to(q.dtype),)


@form
def bias(q, k):
    return attention(lambda s, i, j, bias: s + bias), (torch.randn(q.shape[1], q.shape[2], k.shape[2]).to(q),)


@form
def boolean_tensor(q, k):
    keep = torch.rand(len(q), 1, q.shape[2], k.shape[2], device=q.device) < 0.7
    return attention(lambda s, i, j, keep: s.where(keep, -math.inf)), (keep.tril(k.shape[2] // 2),)


@form
def float32_bias(q, k):
    bias = torch.randn(len(q), 1, q.shape[2] + 5, k.shape[2] + 16, device=q.device)
    return attention(lambda s, i, j, bias: s + bias[:, :, :-5, :-16]), (bias,)


@form
def table(q, k):
    def modify(s, i, j, table):
        return s + table[(j - i).clamp(-20, 20) + 20].permute(2, 0, 1)

    return attention(modify), (torch.randn(41, q.shape[1]).to(q),)


@form
def log_buckets(q, k):
    def modify(s, i, j, table):
        bucket = ((i - j).abs().float().log1p() * 3.1).long().clamp(0, 15) + (j > i) * 16
        return (s + table[bucket].permute(2, 0, 1)).masked_fill(j > i + 9, torch.finfo(s.dtype).min)

    return attention(modify), (torch.randn(32, q.shape[1]).to(q),)


@form
def alibi(q, k):
    def modify(s, i, j, slopes):
        return (s + slopes[:, None, None] * (j - i)).masked_fill(j > i, -math.inf)

    return attention(modify), (torch.rand(q.shape[1], device=q.device) / 8,)


@form
def steep_bias(q, k):
    """From tile to tile, some heads' scores rise by more than a float32 exponential can hold."""

    def modify(s, i, j, slopes):
        return s - slopes[:, None, None] * (j - i).abs()

    return attention(modify), (0.4 ** torch.arange(q.shape[1], device=q.device) * 2,)


@form
def dominant_keys(q, k):
    boost = torch.where(torch.rand(len(q), 1, 1, k.shape[2]) < 0.01, torch.rand(k.shape[2]) * 120, 0.0)
    return attention(lambda s, i, j, boost: s + boost), (boost.to(q.device),)


@form
def softcap(q, k):
    return attention(lambda s, i, j: (torch.tanh(s / 3) * 3).masked_fill(j > i, -math.inf)), ()


@form
def window_for_each_head(q, k):
    def modify(s, i, j, width):
        return s.masked_fill((i - j).abs() > width[:, None, None], -math.inf)

    return attention(modify), (torch.arange(q.shape[1], device=q.device) * 70,)


@form
def sink_and_logsumexp(q, k):
    def program(q, k, v, sinks):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        i, j = positions(q, k)
        s = scores(q, k).masked_fill(j > i, -math.inf)
        weights = torch.cat([s, sinks.view(1, -1, 1, 1).expand(*s.shape[:3], 1)], -1).softmax(-1)
        return (weights[..., :-1] @ v).transpose(1, 2).contiguous(), s.logsumexp(-1)

    return program, (torch.randn(q.shape[1]).to(q),)


@form
def weights_dropped(q, k):
    def program(q, k, v, rows, columns):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        i, j = positions(q, k)
        return (scores(q, k).masked_fill(j > i, -math.inf).softmax(-1) * ((rows + columns) % 3 > 0) * 1.5) @ v

    shapes = (*q.shape[:3], 1), (k.shape[2],)
    return program, tuple(torch.randint(9, shape, dtype=torch.int32, device=q.device) for shape in shapes)


def voted(make):
    """Masks that the Hopper kernels hold as bits, which most of these need a warp's votes for."""
    VOTED[make.__name__] = make
    return make


@voted
def clusters(q, k):
    """Labels in no order, so that a warp's rows differ."""
    labels = torch.randint(-2, 3, (len(q), 1, k.shape[2]), dtype=torch.int32, device=q.device)
    return attention(lambda s, i, j, ids: s.where(ids[..., -len(i) :, None] == ids[..., None, :], -math.inf)), (labels,)


@voted
def documents_in_the_high_word(q, k):
    def modify(s, i, j, ids):
        return s.where((j <= i) & (ids[..., -len(i) :, None] == ids[..., None, :]), -math.inf)

    return attention(modify), ((torch.rand(len(q), 1, k.shape[2]) < 0.005).cumsum(2).to(q.device) << 32,)


@voted
def other_documents_or_marked_keys(q, k):
    def modify(s, i, j, ids, marked):
        return s.where((ids[:, -len(i) :, None] != ids[:, None, :]) | marked[:, None, :], -1e4)

    ids = (torch.rand(q.shape[1], k.shape[2]) < 0.01).cumsum(1)
    return attention(modify), (ids.to(q.device), torch.rand(q.shape[1], k.shape[2], device=q.device) < 0.2)


@voted
def ranges_in_listed_blocks(q, k):
    def modify(s, i, j, listed, last):
        rows = torch.arange(len(i), device=i.device)[:, None]
        return s.where(listed[rows // 128, j // 128] & (j <= last), -math.inf)

    listed = torch.rand(q.shape[2] // 128 + 1, k.shape[2] // 128 + 1) < 0.6
    listed[:, 0] = True
    return attention(modify), (listed.to(q.device), torch.randint(k.shape[2], (q.shape[2], 1), device=q.device))


@voted
def documents_or_strides(q, k):
    """At ragged lengths, its labels take shared memory."""

    def modify(s, i, j, ids):
        return s.where((ids[-len(i) :, None] == ids) | ((i - j) % 7 == 0), -math.inf)

    return attention(modify), ((torch.rand(k.shape[2]) < 0.005).cumsum(0).to(q.device),)


@voted
def window_with_a_bias_for_each_head(q, k):
    """Only in full tiles is the bias a vector over the keys."""

    def modify(s, i, j, of_heads):
        bias = (j / 128).expand(len(i), -1).masked_fill((j > i) | (i - j > 300), -math.inf)
        return s.float() + (bias + of_heads[:, None, None])

    return attention(modify), (torch.randn(q.shape[1], device=q.device),)


@voted
def window_on_an_image(q, k):
    def modify(s, i, j):
        return s.masked_fill(((i // 40 - j // 40).abs() > 5) | ((i % 40 - j % 40).abs() > 6), -math.inf)

    return attention(modify), ()


@voted
def window_on_a_video(q, k):
    """Frames of 6 by 25. A query sees its own row of the last three, and the rows beside it."""

    def modify(s, i, j):
        frames, rows = i // 150 - j // 150, i // 25 % 6 - j // 25 % 6
        return s.where((frames >= 0) & (frames < 3) & (rows.abs() <= 1), torch.finfo(s.dtype).min)

    return attention(modify), ()


def learned(make):
    LEARNED[make.__name__] = make
    return make


@learned
def scale_for_each_head(q, k):
    return attention(lambda s, i, j, scale: (s * scale).masked_fill(j > i, -math.inf)), (normal(q, q.shape[1], 1, 1),)


@learned
def row_and_key_terms(q, k):
    terms = normal(q, len(q), 1, q.shape[2], 1), normal(q, len(q), 1, 1, k.shape[2])
    return attention(lambda s, i, j, gain, bias: s * gain + bias), terms


@learned
def bias_for_each_sequence(q, k):
    program = attention(lambda s, i, j, bias: (s + bias.permute(0, 3, 1, 2)).masked_fill(j > i, -math.inf))
    return program, (normal(q, len(q), q.shape[2], k.shape[2], q.shape[1]),)


@learned
def forgetting(q, k):
    """One tensor, which is read both by the query and by the key."""

    def modify(s, i, j, decay):
        return (s + decay[..., -len(i) :, None] - decay[..., None, :]).masked_fill(j > i, -math.inf)

    return attention(modify), (normal(q, *q.shape[:2], k.shape[2]),)


@learned
def indexed_table(q, k):
    places = torch.randint(30, (q.shape[2], k.shape[2]), device=q.device)
    return attention(lambda s, i, j, table, places: s + table[:, places]), (normal(q, q.shape[1], 30), places)


@learned
def gathered_for_each_query(q, k):
    def modify(s, i, j, terms):
        return s + terms.gather(-1, ((j - i).clamp(-4, 4) + 4).expand_as(s))

    return attention(modify), (normal(q, *q.shape[:3], 9),)


@learned
def power_of_the_distance(q, k):
    def modify(s, i, j, gain, power):
        return s - gain * (i - j).abs().to(s.dtype).pow(power)

    return attention(modify), (normal(q, q.shape[1], 1, 1).abs() / 4, torch.full((q.shape[1], 1, 1), 0.4).to(q))


def normal(like, *shape):
    return torch.randn(shape).to(like)


def absorbed(make):
    ABSORBED[make.__name__] = make
    return make


attend = attention(lambda s, i, j: s.masked_fill(j > i, -math.inf))


def rotary_tables(x, size=None, dtype=None):
    angles = torch.arange(x.shape[2])[:, None] * 0.7 ** torch.arange((size or x.shape[3]) // 2).repeat(2)
    return angles.cos().to(x.device, dtype or x.dtype), angles.sin().to(x.device, dtype or x.dtype)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@absorbed
def rotary(q, k):
    return (lambda q, k, v, cos, sin: attend(rotated(q, cos, sin), k, v)), rotary_tables(q)


@absorbed
def rotary_in_float32(q, k):
    def program(q, k, v, cos, sin):
        return attend(rotated(q.float(), cos, sin).to(q.dtype), k, v)

    return program, rotary_tables(q, dtype=torch.float32)


@absorbed
def partial_rotary(q, k):
    def program(q, k, v, cos, sin):
        return attend(torch.cat([rotated(q[..., :16], cos, sin), q[..., 16:]], -1), k, v)

    return program, rotary_tables(q, 16)


@absorbed
def interleaved_rotary(q, k):
    def program(q, k, v, cos, sin):
        return attend(q * cos + torch.stack([-q[..., 1::2], q[..., ::2]], -1).flatten(-2) * sin, k, v)

    return program, rotary_tables(q)


@absorbed
def rotary_keys(q, k):
    return (lambda q, k, v, cos, sin: attend(q, rotated(k, cos, sin), v)), rotary_tables(k)


@absorbed
def scales_for_each_head(q, k):
    def program(q, k, v, before, after):
        return attend(q * before, k, v) * after

    return program, torch.rand(2, q.shape[1], 1, 1).to(q).unbind()


@absorbed
def scaled_cache(q, k):
    def program(q, k, v, key_scales, value_scales):
        return attend(q, k * key_scales, v * value_scales)

    return program, torch.rand(2, *k.shape[:3], 1).to(q).unbind()


@absorbed
def gate(q, k):
    return (lambda q, k, v, gate: attend(q, k, v) * torch.sigmoid(gate)), (torch.randn_like(q),)


@absorbed
def residual_after_the_merge(q, k):
    def program(q, k, v, x, gain):
        return x + gain * attend(q, k, v).transpose(1, 2).flatten(2)

    width = q.shape[1] * q.shape[3]
    return program, (torch.randn(len(q), q.shape[2], width).to(q), torch.rand(width).to(q))


def no_softmax(make):
    NO_SOFTMAX[make.__name__] = make
    return make


def weighted(weigh):
    def program(q, k, v, *extras):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return weigh(scores(q, k), *positions(q, k), *extras).to(v.dtype) @ v

    return program


@no_softmax
def sigmoid(q, k):
    return weighted(lambda s, i, j: (s - 4).sigmoid()), ()


@no_softmax
def padded_silu(q, k):
    def weigh(s, i, j, valid):
        return torch.nn.functional.silu(s) / 32 * ((j <= i) & valid[:, None, None])

    return weighted(weigh), (left_padding(q, k),)


@no_softmax
def decay(q, k):
    def weigh(s, i, j, rate):
        return s * torch.where(j <= i, (-rate.float() * (i - j).clamp(min=0)).exp(), 0)

    return weighted(weigh), (torch.linspace(0.01, 0.3, q.shape[1]).view(-1, 1, 1).to(q),)


@no_softmax
def normalised_squares(q, k):
    """Some weights are dropped after the division. In float16 it does not fuse."""

    def weigh(s, i, j):
        w = s.square() * (i - j < 300)
        return w / (w.sum(-1, keepdim=True) + 1) * ((i + 3 * j) % 7 > 0)

    return weighted(weigh), ()


READOUTS = {
    "key_mass": lambda p: p.sum(2),
    "entropy": lambda p: -(p * (p + 1e-6).log()).sum(-1),
    "weights": lambda p: p,
}


def with_readout(name):
    """Causal attention, which gives the readout first."""

    def program(q, k, v):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        i, j = positions(q, k)
        wide = torch.promote_types(q.dtype, torch.float32)
        p = scores(q, k).masked_fill(j > i, -math.inf).softmax(-1, dtype=wide)
        return READOUTS[name](p).to(v.dtype), p.to(v.dtype) @ v

    return program


def with_jvp(program):
    """Along every argument that is a float."""

    def differentiated(*args):
        def of_floats(*floats):
            given = iter(floats)
            return program(*[next(given) if x.is_floating_point() else x for x in args])

        floats = [x for x in args if x.is_floating_point()]
        return torch.func.jvp(of_floats, (*floats,), (*[x.nan_to_num(0, 0, 0).sin() for x in floats],))

    return differentiated


def with_relative_shift(q, k, v, table):
    """As in Transformer-XL. The table has a row for each distance."""
    b, h, n, _ = q.shape
    shifted = torch.nn.functional.pad(q @ table.mT, (1, 0)).view(b, h, -1, n)[:, :, 1:].view(b, h, n, -1)
    return ((q @ k.mT + shifted[..., : k.shape[2]]) * q.shape[3] ** -0.5).softmax(-1) @ v


def _long_window(q, k):
    return attention(lambda s, i, j: s.masked_fill((j > i) | (i - j >= 500), -math.inf)), ()


def _long_window_as_a_tensor(q, k):
    i, j = positions(q, k)
    return attention(lambda s, i, j, keep: s.where(keep, -math.inf)), ((j <= i) & (i - j < 640),)


# They have full tiles between their edges.
LONG_WINDOWS = {"long_window": _long_window, "long_window_as_a_tensor": _long_window_as_a_tensor}
