"""Ways to keep a cache. Each takes plain K and V, and gives a function that reads them back and what that reads."""

import torch

from support import positions, scores

CACHES = {}
E4M3 = torch.float8_e4m3fn


def cache(make):
    CACHES[make.__name__] = make
    return make


def over_cache(read):
    def program(q, lengths, *stored):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in read(q.dtype, *stored))
        i, j = positions(q, k)
        hidden = j > i - k.shape[2] + lengths.view(-1, 1, 1, 1)
        return scores(q, k).masked_fill(hidden, -torch.inf).softmax(-1).to(v.dtype) @ v

    return program


def in_pages(tensors, page):
    """Pools shaped (page, slot, head, feature), with spare pages, and the table that finds a sequence's."""
    batch, _, keys, _ = tensors[0].shape
    table = torch.randperm(batch * keys // page + 3, device=tensors[0].device)
    pools = []
    for x in tensors:
        pages = x.transpose(1, 2).reshape(-1, page, x.shape[1], x.shape[3]).view(torch.uint8)
        pools.append(torch.cat([pages, pages[:1].expand(3, -1, -1, -1)])[table.argsort()].view(x.dtype))
    return *pools, table[:-3].view(batch, -1)


def from_pages(pool, table):
    return pool[table].flatten(1, 2).transpose(1, 2)


def quantised(x, dtype, dims):
    scale = x.float().abs().amax(dims, keepdim=True) / (127 if dtype == torch.int8 else 448)
    scaled = x.float() / scale
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scale


@cache
def paged(k, v, page=16):
    return (lambda _, k, v, table: (from_pages(k, table), from_pages(v, table))), in_pages((k, v), page)


@cache
def pages_of_one(k, v):
    return paged(k, v, 1)


@cache
def pages_of_twelve(k, v):
    return paged(k, v, 12)


@cache
def one_pool_heads_first(k, v):
    k, v, table = in_pages((k, v), 8)

    def read(_, pool, table):
        pages = pool.index_select(0, table.flatten()).unflatten(0, table.shape)
        return pages.permute(2, 0, 3, 1, 4, 5).flatten(3, 4).unbind()

    return read, (torch.stack([k, v], 1).transpose(2, 3).contiguous(), table.int())


@cache
def slots(k, v):
    def read(_, k, v, table):
        position = torch.arange(table.shape[1] * 16, device=table.device)
        slot = table[:, position // 16] * 16 + position % 16
        return [pool.flatten(0, 1)[slot].transpose(1, 2) for pool in (k, v)]

    return read, in_pages((k, v), 16)


def scaled(dtype, dims):
    def make(k, v):
        def read(wide, k, key_scale, v, value_scale):
            return k.to(wide) * key_scale.to(wide), (v.float() * value_scale).to(wide)

        return read, (*quantised(k, dtype, dims), *quantised(v, dtype, dims))

    return make


CACHES |= {
    "fp8_per_tensor": scaled(E4M3, (0, 1, 2, 3)),
    "e5m2_per_head": scaled(torch.float8_e5m2, (0, 2, 3)),
    "fp8_per_token": scaled(E4M3, 3),
    "int8_per_token": scaled(torch.int8, 3),
}


@cache
def fp8_unscaled(k, v):
    return (lambda wide, k, v: (k.to(wide), v.to(wide))), (k.to(E4M3), v.to(E4M3))


@cache
def int8_per_block(k, v):
    """Blocks of tokens for K, and of features for V."""

    def read(wide, k, key_scale, v, value_scale):
        return (k * key_scale).flatten(2, 3).to(wide), (v * value_scale).flatten(3).to(wide)

    return read, (
        *quantised(k.unflatten(2, (-1, 16)), torch.int8, (3, 4)),
        *quantised(v.unflatten(3, (2, -1)), torch.int8, 4),
    )


@cache
def paged_fp8(k, v):
    def read(wide, k, key_scale, v, value_scale, table):
        pairs = (k, key_scale), (v, value_scale)
        return [(from_pages(x, table).float() * from_pages(scale, table)).to(wide) for x, scale in pairs]

    return read, in_pages((*quantised(k, E4M3, 3), *quantised(v, E4M3, 3)), 16)


def sparse(gather):
    """Each query of each key head attends to keys of its own. `chosen` is (batch, key head, query, key)."""

    def program(q, k, v, chosen):
        k, v = gather(k, chosen), gather(v, chosen)
        grouped = q.unflatten(1, (k.shape[1], -1)).transpose(2, 3)
        return (scores(grouped, k).softmax(-1) @ v).transpose(2, 3).flatten(1, 2)

    return program


def _by_index(x, chosen):
    batch, head = (torch.arange(size, device=x.device) for size in x.shape[:2])
    return x[batch[:, None, None, None], head[:, None, None], chosen]


def _by_gather(x, chosen):
    return x.gather(2, chosen.flatten(2)[..., None].expand(-1, -1, -1, x.shape[3])).unflatten(2, chosen.shape[2:])


SPARSE = {
    "index": sparse(_by_index),
    "gather": sparse(_by_gather),
    "take_along_dim": sparse(lambda x, chosen: x[:, :, None].take_along_dim(chosen[..., None], 3)),
}


def latent(dots, fill=-torch.inf):
    """Queries are (batch, head, query, feature), and the cache, which all heads share, is (batch, key, feature)."""

    def program(q, lengths, width, *stored):
        s, values = dots(q, width, *stored)
        i, j = positions(q, values)
        hidden = j > i - values.shape[1] + lengths.view(-1, 1, 1, 1)
        return torch.einsum("bhij,bjd->bhid", s.masked_fill(hidden, fill).softmax(-1), values)

    return program


def _one_tensor(q, width, kv):
    return q @ kv[:, None].mT / 24, kv[..., :width]


def _two_matmuls(q, width, values, rotary):
    s = torch.einsum("bhid,bjd->bhij", q[..., :width], values) + torch.einsum("bhid,bjd->bhij", q[..., width:], rotary)
    return s / 24, values


def _whole(kv, width):
    return (kv,)


def _apart(kv, width):
    return kv[..., :width].contiguous(), kv[..., width:].contiguous()


LATENT = {  # a program, and how it stores a cache
    "one tensor": (latent(_one_tensor), _whole),
    "finite mask": (latent(_one_tensor, fill=-3e4), _whole),
    "concatenated": (latent(lambda q, _, c, r: (q / 24 @ torch.cat([c, r], -1)[:, None].mT, c)), _apart),
    "two matmuls": (latent(_two_matmuls), _apart),
    "paged": (
        latent(lambda q, width, pool, table: _one_tensor(q, width, pool[table].flatten(1, 3))),
        lambda kv, _: in_pages((kv[:, None],), 16),
    ),
}


def _joined(read):
    """A latent program whose `read` gives the values and the rest of the keys."""

    def dots(q, width, *stored):
        values, rest = read(q.dtype, width, *stored)
        return torch.einsum("bhid,bjd->bhij", q, torch.cat([values, rest], -1)) / 24, values

    return latent(dots)


def _read_blocks(wide, width, codes, scales, rest, slots):
    values = codes[slots].float().unflatten(-1, (scales.shape[-1], -1)) * scales[slots][..., None]
    return values.flatten(-2).to(wide), rest[slots]


def _in_blocks(block):
    """As DeepSeek-V3.2 stores a token: FP8 values, their blocks' scales and the rest, in one row of bytes."""

    def store(kv, width):
        slots = torch.randperm(kv.shape[0] * kv.shape[1], device=kv.device)
        tokens = kv.flatten(0, 1)[slots.argsort()]
        codes, scales = quantised(tokens[:, :width].unflatten(1, (-1, block)), E4M3, 2)
        fields = codes.flatten(1), scales.flatten(1), tokens[:, width:].contiguous()
        rows = torch.cat([field.view(torch.uint8) for field in fields], 1)
        parts = rows.split([field.shape[1] * field.element_size() for field in fields], 1)
        return *(part.view(x.dtype) for part, x in zip(parts, fields, strict=True)), slots.view(kv.shape[:2]).int()

    return store


def _read_whole(wide, width, pool, scales, table):
    kv = (pool[table].flatten(1, 3).float() * scales[table].flatten(1, 3)).to(wide)
    return kv[..., :width], kv[..., width:]


QUANTISED_LATENT = {  # as in `LATENT`
    "fp8_blocks": (_joined(_read_blocks), _in_blocks(128)),
    "fp8_pages": (_joined(_read_whole), lambda kv, _: in_pages(quantised(kv[:, None], E4M3, 3), 16)),
    "int8_values": (
        _joined(lambda wide, _, codes, scales, rest: ((codes * scales).to(wide), rest)),
        lambda kv, width: (*quantised(kv[..., :width], torch.int8, 2), kv[..., width:].contiguous()),
    ),
}
