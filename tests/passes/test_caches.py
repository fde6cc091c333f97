"""Paged, quantised and sparse caches, which the operator reads as they are stored."""

import pytest
import torch

import fuseattn
from caches import CACHES, LATENT, QUANTISED_LATENT, SPARSE, from_pages, over_cache
from dispatchers import forcing, of
from fuseattn.ir.expr import walk
from fuseattn.ir.text import parse_spec
from fuseattn.kernels.devices import INTERPRETING
from support import Recording, assert_fuses, assert_like_eager, on_hopper, qkv

PLACES = [("cpu", torch.float16 if INTERPRETING else torch.float32)]
pytestmark = pytest.mark.usefixtures("caches_in_place")
each_place = pytest.mark.parametrize(
    "device, dtype", [*PLACES, pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)


def case(name, queries, device="cpu", dtype=torch.float32, keys=48):
    q, k, v = qkv(queries, keys, heads=4, kv_heads=2, size=32 if device == "cpu" else 128, device=device, dtype=dtype)
    read, stored = CACHES[name](k, v)
    return over_cache(read), (q, torch.tensor([keys, keys - 7], device=device), *stored)


def assert_read_in_place(backend, cache):
    """The operator is given the stored tensor itself, and nothing else computes from it."""
    (call,) = backend.calls("attention")
    assert all(parse_spec(call.args[5]).operands[1:])
    given = [node for node in call.args[3] if node.op == "placeholder"]
    (stored, *_) = (node for node in given if node.meta["example_value"].shape == cache.shape)
    assert list(stored.users) == [call]


@each_place
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", CACHES)
def test_caches(name, queries, device, dtype):
    program, args = case(name, queries, device, dtype, keys=48 if device == "cpu" else 2064)
    assert_read_in_place(assert_fuses(program, *args, variant="prefill" if queries > 1 else "decode"), args[2])


@each_place
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("spelling", SPARSE)
def test_each_query_gathers_its_keys(spelling, queries, device, dtype):
    q, k, v = qkv(queries, 300, heads=4, kv_heads=2, size=32, device=device, dtype=dtype)
    chosen = torch.rand(2, 2, queries, 300, device=device).topk(70).indices
    assert_read_in_place(assert_fuses(SPARSE[spelling], q, k, v, chosen), k)


@each_place
@pytest.mark.parametrize("spelling", LATENT)
@pytest.mark.parametrize("heads, queries, width, rest", [(16, 1, 512, 64), (40, 2, 264, 24)])
def test_latent_attention(spelling, heads, queries, width, rest, device, dtype):
    program, store = LATENT[spelling]
    keys = 80 if device == "cpu" else 2064
    q, kv = (torch.randn(2, *shape, width + rest).to(device, dtype) for shape in ((heads, queries), (keys,)))
    backend = assert_fuses(program, q, torch.tensor([keys, 9], device=device), width, *store(kv, width))
    spec = parse_spec(backend.calls("attention")[0].args[5])
    assert spec.latent and all(spec.operands[1:]) == (spelling == "paged") and len(spec.loads) <= 3
    assert backend.sites[0].hbm_bytes_after < 1.1 * (kv.nbytes + 2 * q.nbytes)


@each_place
@pytest.mark.parametrize("name", QUANTISED_LATENT)
def test_quantised_latent_caches(name, device, dtype):
    program, store = QUANTISED_LATENT[name]
    keys = 80 if device == "cpu" else 2064
    q, kv = (torch.randn(2, *shape, 576).to(device, dtype) for shape in ((40, 2), (keys,)))
    backend = assert_fuses(program, q, torch.tensor([keys, 9], device=device), 512, *store(kv, 512))
    spec = parse_spec(backend.calls("attention")[0].args[5])
    assert spec.latent and any(expr.dtype.is_byte for expr in walk(spec.operands[2]))


def scaled_blocks(block, finish=lambda values: values):
    def program(q, codes, scales, rest):
        values = finish((codes.float().unflatten(-1, (-1, block)) * scales[..., None]).flatten(-2)).to(q.dtype)
        return (q @ torch.cat([values, rest], -1).mT / 24).softmax(-1) @ values

    return program


@pytest.mark.parametrize(
    "block, finish, offset, suits",
    [
        (64, lambda values: values, 0, True),
        (512, lambda values: values, 16, True),
        (32, lambda values: values, 0, False),
        (128, lambda values: values, 4, False),
        (128, lambda values: values - 1, 0, False),
        (128, lambda values: values.flip(-1), 0, False),
        (128, lambda values: values.roll(128, -1), 0, False),
        (128, lambda values: values.clamp(-3, 3), 0, False),
    ],
    ids=["64", "whole", "32", "unaligned", "zero point", "reversed", "blocks moved", "clamped"],
)
def test_the_latent_kernel_widens_only_what_it_can(block, finish, offset, suits, launches):
    q, rest = (torch.empty(64, *shape, dtype=torch.bfloat16) for shape in ((128, 576), (1024, 64)))
    codes = torch.empty(64, 1024, 528, dtype=torch.int8)[..., offset : offset + 512]
    args = q, codes, torch.empty(64, 1024, 512 // block), rest
    with forcing(lambda plan: True) as launched:
        torch.compile(scaled_blocks(block, finish), backend=Recording(), dynamic=False)(*args)
    (plan,) = launched
    assert (getattr(plan.config, "value_loader", None) == "widen") == suits


@on_hopper
@pytest.mark.parametrize("name", [name for name in CACHES if name != "int8_per_block"])
def test_the_hopper_kernel_reads_a_cache(name):
    size = {"pages_of_one": 64, "slots": 256, "int8_per_token": 64}.get(name, 128)
    q, k, v = qkv(700, 1008, heads=16, kv_heads=2, size=size, device="cuda", dtype=torch.bfloat16)
    read, stored = CACHES[name](k, v)
    with forcing(of("hopper")) as launched:
        backend = assert_fuses(over_cache(read), q, torch.tensor([1008, 800], device="cuda"), *stored)
    assert_read_in_place(backend, stored[0])
    assert [plan.config.loader for plan in launched] == ["copy" if stored[0].element_size() == 2 else "compute"]


@on_hopper
@pytest.mark.parametrize("spelling", ["one tensor", "paged", *QUANTISED_LATENT])
@pytest.mark.parametrize("programs", [2, 29])
def test_latent_sequences_share_the_programs(programs, spelling):
    program, store = (LATENT | QUANTISED_LATENT)[spelling]
    q, kv = (torch.randn(5, *shape, 576).to("cuda", torch.bfloat16) for shape in ((128, 1), (1008,)))
    with forcing(of("latent"), stream_k=programs):
        assert_fuses(program, q, torch.tensor([1008, 9, 0, 640, 130], device="cuda"), 512, *store(kv, 512))


@on_hopper
@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("heads, queries, width, rest", [(16, 1, 512, 64), (40, 2, 264, 24), (128, 3, 256, 32)])
def test_the_latent_kernel(heads, queries, width, rest, splits):
    q, kv = (torch.randn(3, *shape, width + rest).to("cuda", torch.bfloat16) for shape in ((heads, queries), (1001,)))
    with forcing(of("latent", lambda config: (config.splits > 1) == splits)):
        assert_fuses(LATENT["one tensor"][0], q, torch.tensor([1001, 9, 640], device="cuda"), width, kv)


@pytest.mark.parametrize("rest, scale", [(160, 1.0), (16, 2.0)], ids=["too wide", "scaled apart"])
def test_a_second_matmul_that_stays_a_bias(rest, scale):
    def program(q, x, more_q, more_k):
        return ((q @ x.mT + more_q @ more_k.mT * scale) / 16).softmax(-1) @ x

    backend = assert_fuses(program, *qkv(9)[:2], *qkv(9, size=rest)[:2])
    assert not parse_spec(backend.calls("attention")[0].args[5]).latent


def test_wide_keys_that_do_not_begin_with_the_values():
    def program(q, kv):
        return (q @ kv.mT / 24).softmax(-1) @ kv[..., 64:]

    (call,) = assert_fuses(program, torch.randn(2, 16, 576), torch.randn(2, 40, 576)).calls("attention")
    assert "latent" not in call.args[5]


def test_keys_that_begin_with_values_too_wide_to_be_latent():
    args = torch.randn(2, 16, 800), torch.randn(2, 40, 800)
    assert_fuses(lambda q, kv: (q @ kv.mT / 24).softmax(-1) @ kv[..., :640], *args)


def test_a_table_that_grows():
    backend, compiled = Recording(), None
    for keys in (48, 80):
        program, args = case("paged_fp8", 1, keys=keys)
        compiled = compiled or torch.compile(program, backend=backend, dynamic=True)
        assert_like_eager(compiled(*args), program, args)
    assert len(backend.graphs) == 1 and all(parse_spec(backend.calls("attention")[0].args[5]).operands[1:])


def test_the_report_counts_the_stored_bytes():
    sites = {}
    for name in ("paged", "fp8_per_tensor"):
        program, args = case(name, 1, dtype=torch.float16, keys=4096)
        (sites[name],) = fuseattn.explain(program, *args).sites
    cache_bytes = 2 * (2 * 2 * 4096 * 32) * 2
    assert sites["paged"].hbm_bytes_after == pytest.approx(cache_bytes, rel=0.01)
    assert sites["fp8_per_tensor"].hbm_bytes_after == pytest.approx(cache_bytes / 2, rel=0.01)
    assert "index" in sites["paged"].absorbed and sites["paged"].peak_bytes_after < cache_bytes / 10


def test_a_scale_for_a_block_of_features_counts_once():
    def program(q, codes, scale, table):
        x = (from_pages(codes, table).unflatten(3, (2, -1)) * from_pages(scale, table)[..., None]).flatten(3)
        return (q @ codes.new_ones(2, 1, 64, 32, dtype=q.dtype).mT).softmax(-1) @ x

    codes, scale = torch.ones(900, 16, 1, 32, dtype=torch.int8), torch.ones(900, 16, 1, 2)
    (site,) = fuseattn.explain(program, torch.ones(2, 1, 1, 32), codes, scale, torch.arange(8).view(2, 4)).sites
    assert site.hbm_bytes_after == pytest.approx(128 * (32 * 4 + 32 + 2 * 4), rel=0.1)


@pytest.mark.parametrize("page", [9, -10, 2**40])
def test_a_page_out_of_range_fails(page):
    program, args = case("paged", 1)
    args[-1][1, 2] = page
    with pytest.raises(IndexError):
        program(*args)
    with pytest.raises(RuntimeError, match="index out of range in an attention's keys or values"):
        torch.compile(program, backend=Recording())(*args)


def test_a_negative_page_counts_from_the_end():
    program, args = case("paged", 1)
    args[-1][1, 0] = -1
    assert_fuses(program, *args)


def test_a_cache_that_is_written_first():
    attend, (q, lengths, *pools, table) = case("paged", 1)

    def step(q, k, v, new):
        for pool in (k, v):
            pool[table[:, 2], 5] = new
        return attend(q, lengths, k, v, table), k

    new = torch.randn(2, 2, 32)
    got, want = (f(q, *(pool.clone() for pool in pools), new) for f in (torch.compile(step, backend="fuseattn"), step))
    torch.testing.assert_close(got, want)
    assert "index" in fuseattn.explain(step, q, *pools, new).sites[0].absorbed


def test_a_reordering_of_the_keys_is_copied_for_prefill():
    def program(q, k, v, order):
        return (q @ k[:, :, order].mT / 4).softmax(-1) @ v

    backend = assert_fuses(program, *qkv(300), torch.randperm(300))
    assert not any(parse_spec(backend.calls("attention")[0].args[5]).operands)
