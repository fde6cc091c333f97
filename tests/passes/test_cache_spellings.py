"""Caches as serving code spells them."""

import pytest
import torch
import torch.nn.functional as F

from caches import E4M3, from_pages
from fuseattn.ir.text import parse_spec
from support import Recording, assert_fuses, scores

TABLE = torch.tensor([[4, 0, 6], [2, 5, 1]], dtype=torch.int32)


def attend(q, k, v):
    return scores(q, k.to(q.dtype)).softmax(-1) @ v.to(q.dtype)


def spec_of(backend):
    (call,) = backend.calls("attention")
    return parse_spec(call.args[5])


def assert_folded(backend):
    """The operator computes the values, and no gathered pages are left in the graph."""
    assert spec_of(backend).operands[2]
    values = [node.meta.get("example_value") for node in backend.graphs[0].graph.nodes]
    assert not any(isinstance(value, torch.Tensor) and value.shape[:3] == (*TABLE.shape, 16) for value in values)


def codes(*shape):
    return (torch.randn(7, 16, *shape) * 8).to(E4M3)


def packed(*parts):
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def unpacked(rows, width):
    return rows[..., :width].view(E4M3).float() * rows[..., width:].view(torch.float32)


def test_a_pool_that_is_written_before_the_residual_is_added():
    def step(q, pool, table):
        out = attend(q, from_pages(pool, table), from_pages(pool, table))
        pool[4, 5] = 1.0
        return out + q, pool

    q, pool, backend = torch.randn(2, 2, 1, 32), torch.randn(7, 16, 2, 32), Recording()
    torch.testing.assert_close(torch.compile(step, backend=backend)(q, pool.clone(), TABLE), step(q, pool, TABLE))
    assert_folded(backend)


def _zeroed(pool, table):
    rows = pool[table].flatten(1, 2)
    rows[(table == 1).repeat_interleave(16, 1)] = 0
    return rows.transpose(1, 2)


READS = {
    "bytes viewed as fp8": (lambda *at: from_pages(*at).view(E4M3).float() / 8, lambda: packed(codes(2, 32))),
    "bytes viewed as floats": (
        lambda *at: from_pages(*at).view(torch.float32),
        lambda: packed(torch.randn(7, 16, 2, 32)),
    ),
    "scales beside the codes": (
        lambda *at: unpacked(from_pages(*at), 32),
        lambda: packed(codes(2, 32), torch.rand(7, 16, 2, 1)),
    ),
    "scaled in place": (lambda *at: from_pages(*at).float().mul_(0.1), lambda: codes(2, 32)),
    "zeroed in place": (_zeroed, lambda: torch.randn(7, 16, 2, 32)),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", READS)
def test_reads_of_a_pool(name, device):
    read, make = READS[name]

    def program(q, k, v, table):
        return attend(q, read(k, table), read(v, table))

    assert_folded(assert_fuses(program, *(x.to(device) for x in (torch.randn(2, 2, 1, 32), make(), make(), TABLE))))


@pytest.mark.parametrize(
    "read, width",
    [
        (lambda x: x[..., 1:65], 68),
        (lambda x: x[..., :64], 65),
        (lambda x: x[..., ::2], 128),
        (lambda x: x.flip(-1), 64),
    ],
    ids=["offset", "odd rows", "strided", "reversed"],
)
def test_bytes_that_make_a_number_only_once_copied(read, width):
    def program(q, pool, table):
        k = read(from_pages(pool, table)).contiguous().view(torch.float16).float()
        return attend(q, k, k)

    assert_fuses(program, torch.randn(2, 2, 1, 32), torch.randint(48, 62, (7, 16, 2, width), dtype=torch.uint8), TABLE)


def test_a_symbolic_size_that_is_one_broadcasts():
    def program(q, rows):
        k = unpacked(rows, 32)
        return attend(q, k, k)

    assert_fuses(program, torch.randn(7, 16, 1, 32), packed(codes(5, 32), torch.rand(7, 16, 5, 1) / 8), dynamic=True)


def test_as_many_pages_as_key_heads():
    """The two share a symbol, which the match pins to divide the heads."""

    def program(q, k, v, table):
        return F.scaled_dot_product_attention(q, from_pages(k, table), from_pages(v, table), enable_gqa=True)

    assert_fuses(program, torch.randn(2, 6, 1, 32), *torch.randn(2, 7, 16, 3, 32), TABLE, dynamic=True)


def two_matmuls(q, keys, rotary, values):
    s = torch.einsum("bhid,bjd->bhij", q[..., :512], keys) + torch.einsum("bhid,bjd->bhij", q[..., 512:], rotary)
    return torch.einsum("bhij,bjd->bhid", (s / 24).softmax(-1), values)


def _split(q, pool, table):
    values, rotary = pool[table].flatten(1, 2).split([512, 64], -1)
    return two_matmuls(q, values, rotary, values)


def _broadcast(q, pool, table):
    values, rotary = pool[table].flatten(1, 2)[:, None].split([512, 64], -1)
    return ((q[..., :512] @ values.mT + q[..., 512:] @ rotary.mT) / 24).softmax(-1) @ values


def _gathered_twice(q, pool, table):
    return attend(q, pool[table].view(2, 1, -1, 576), pool[..., :512][table].view(2, 1, -1, 512))


def _scaled_by_block(q, pool, table):
    rows = pool[table].flatten(1, 2)
    values = (rows[..., :512].unflatten(-1, (4, 128)) * rows[..., 512:516, None]).flatten(-2)
    return two_matmuls(q, values, rows[..., 512:], values)


@pytest.mark.parametrize("place", [("cpu",), pytest.param(("cuda", torch.bfloat16), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("program", [_split, _broadcast, _gathered_twice, _scaled_by_block])
def test_paged_latent_attention(program, place):
    q, pool = torch.randn(2, 4, 2, 576).to(*place), torch.randn(7, 16, 576).to(*place)
    backend = assert_fuses(program, q, pool, TABLE.to(q.device))
    assert spec_of(backend).latent
    assert_folded(backend)


def test_values_from_other_pages_are_not_latent():
    def program(q, pool, table):
        return attend(q, pool[table].view(2, 1, -1, 576), pool[table.flip(1)].view(2, 1, -1, 576)[..., :512])

    (call,) = assert_fuses(program, torch.randn(2, 4, 1, 576), torch.randn(7, 16, 576), TABLE).calls("attention")
    assert "latent" not in call.args[5]


def test_a_write_through_a_view_is_not_repeated():
    def step(q, pool, table, slots):
        pool.view(-1, 2, 32)[slots] = q[:, :, 0]
        return attend(q, from_pages(pool, table), from_pages(pool, table))

    backend = assert_fuses(step, torch.randn(2, 2, 1, 32), torch.randn(7, 16, 2, 32), TABLE, torch.tensor([3, 20]))
    assert_folded(backend)
    assert not backend.graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.index_put.default)
