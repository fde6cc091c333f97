"""Transformer-XL's relative shift: an index into its matmul, of which only the part that is read need be stored."""

import pytest
import torch
import torch.nn.functional as F

import fuseattn
from support import Recording, assert_fuses, assert_gradients_like_eager, assert_like_eager, assert_trains, qkv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_padding(x, keys, pad=lambda x: F.pad(x, (1, 0))):
    b, h, n, m = x.shape
    return pad(x).view(b, h, m + 1, n)[:, :, 1:].view(b, h, n, m)[..., :keys]


def by_joining(x, keys):
    return by_padding(x, keys, lambda x: torch.cat([x.new_zeros(*x.shape[:3], 1), x], -1))


def by_gathering(x, keys, step=1):
    i, j = (torch.arange(n, device=x.device) for n in (x.shape[2], keys))
    column = j - i[:, None] + (len(i) - 1) if step == 1 else i[:, None] - j + (keys - 1)
    return x.gather(3, column.expand(*x.shape[:3], keys))


def shifting(shift, multiply=lambda q, table: q @ table.mT):
    def program(q, k, v, table):
        table = table[:, : q.shape[2] + k.shape[2] - 1]
        return ((q @ k.mT + shift(multiply(q + 0.5, table), k.shape[2])) / 4).softmax(-1) @ v

    return program


def operands(queries=131, keys=150, **options):
    return *qkv(queries, keys, **{"device": DEVICE} | options), torch.randn(3, 400, 16, device=DEVICE)


NARROWED = {
    "pad": shifting(by_padding),
    "cat": shifting(by_joining),
    "gather": shifting(by_gathering),
    "a longer table": shifting(by_padding, lambda q, t: q @ F.pad(t, (0, 0, 0, 9)).mT),
    "one table for all heads": shifting(by_padding, lambda q, table: q @ table[0].mT),
    "einsum": shifting(by_padding, lambda q, table: torch.einsum("bhid,hjd->bhij", q, table)),
}
WHOLE = {
    "mirrored": shifting(lambda x, keys: by_gathering(x, keys, -1)),
    "read again": shifting(lambda x, keys: by_padding(x, keys) * x[..., :1]),
    "summed too": shifting(lambda x, keys: by_padding(x, keys) * x.mean()),
    "every other column": shifting(
        lambda x, keys: by_padding(x, 2 * keys)[..., ::2], lambda q, t: q @ t.repeat(1, 2, 1).mT
    ),
    "rows reversed": shifting(lambda x, keys: by_padding(x, keys).flip(2)),
}


@pytest.mark.parametrize("name", ["pad", "cat"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_an_index_into_its_matmul(name, dynamic):
    args = operands(40, 40)
    spec = assert_fuses(NARROWED[name], *args, dynamic=dynamic).calls("attention")[0].args[5]
    assert "where" not in spec and "remainder" not in spec
    assert_trains(NARROWED[name], *args, dynamic=dynamic)


@pytest.mark.parametrize("name", [*NARROWED, *WHOLE])
def test_only_what_is_read_is_stored(name, planned_for_a_gpu):
    backend = assert_fuses((NARROWED | WHOLE)[name], *operands(), is_for_inductor=True)
    assert len(backend.calls("shifted_products")) == (name in NARROWED)
    assert backend.graphs[0].code.count(" @ ") == (name in WHOLE)


def test_dynamic_lengths_under_inductor(planned_for_a_gpu):
    program = NARROWED["pad"]
    compiled = torch.compile(program, backend="fuseattn", dynamic=True)
    for lengths, stance in (
        ((131, 150), "default"),
        ((140, 177), "fail_on_recompile"),
        ((20, 33), "fail_on_recompile"),
    ):
        args = operands(*lengths)
        with torch.compiler.set_stance(stance), torch.profiler.profile() as profile:
            got = compiled(*args)
        assert_like_eager(got, program, args)
        assert "fuseattn::shifted_products" in {event.name for event in profile.events()}


def test_it_keeps_the_whole_matmul_for_gradients(planned_for_a_gpu):
    args = operands()
    backend = Recording(is_for_inductor=True)
    assert_gradients_like_eager(torch.compile(NARROWED["pad"], backend=backend), NARROWED["pad"], args)
    assert backend.calls("trainable_attention") and not backend.calls("shifted_products")


@pytest.mark.parametrize("write", [lambda q, t: q.zero_(), lambda q, t: t.zero_()], ids=["queries", "table"])
def test_its_operands_are_read_as_they_were(write, planned_for_a_gpu):
    def program(q, k, v, table):
        relative, table = q + 0.5, table[:, :280] * 2
        shifted = by_padding(relative @ table.mT, k.shape[2])
        write(relative, table)
        return (q @ k.mT + shifted).softmax(-1) @ v + relative + table[0, 0]

    assert assert_fuses(program, *operands(), is_for_inductor=True).calls("shifted_products")


def test_the_report_has_the_narrower_matrix():
    (site,) = fuseattn.explain(NARROWED["pad"], *operands()).sites
    assert site.fused and site.score.endswith("query, key]) * 0.25")


def test_it_asks_nothing_of_a_dynamic_inner_size(planned_for_a_gpu):
    def program(q, k, v, left, table):
        return (q @ k.mT + by_padding(left @ table.mT, k.shape[2])).softmax(-1) @ v

    backend = Recording(is_for_inductor=True)
    compiled = torch.compile(program, backend=backend)
    for size in (8, 300):
        left, table = (torch.randn(2, 3, rows, size, device=DEVICE) / size**0.25 for rows in (131, 280))
        for x in (left, table):
            torch._dynamo.mark_dynamic(x, 3, min=2, max=1024)
        args = *operands()[:3], left, table
        assert_like_eager(compiled(*args), program, args)
    assert len(backend.calls("shifted_products")) == 1
