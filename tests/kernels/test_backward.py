"""Each backward kernel against eager: on a GPU, or in Triton's interpreter as test_interpreter.py runs it."""

from types import SimpleNamespace

import pytest
import torch

from dispatchers import forcing_backward
from forms import FORMS, LEARNED, LONG_WINDOWS, NO_SOFTMAX, READOUTS, with_readout
from fuseattn.kernels.backward import learned_plan, schedule_plan
from fuseattn.kernels.backward.config import Tiling
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.passes import planning
from support import Recording, assert_trains, gradients, qkv

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
DEVICE = "cpu" if INTERPRETING else "cuda"
HAS_HOPPER = not INTERPRETING and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
on_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="sm_90")
each_kernel = pytest.mark.parametrize("kernel", ["portable", pytest.param("hopper", marks=on_hopper)])
ALL = FORMS | LEARNED
# What a form needs to show anything. With a number or two for a gradient, eager's error is too much a matter of luck.
LEAST_SIZES = {"power_of_the_distance": {"heads": 12, "queries": 61, "keys": 71}} | {
    form: {"batch": 2} for form in ("padded_with_lowest", "padded_with_infinity", "bias", "row_and_key_terms")
}


@pytest.fixture(autouse=True)
def schedule_short_masks_too(monkeypatch):
    monkeypatch.setattr(schedule_plan, "_MIN_TILES", 2)


def operands(dtype=torch.float16, **sizes):
    if INTERPRETING:
        usual = {"queries": 131, "keys": 141, "batch": 1, "heads": 2, "kv_heads": 1, "size": 16}
    else:  # more tiles than multiprocessors
        usual = {"queries": 900, "keys": 1001, "batch": 5, "heads": 12, "kv_heads": 4, "size": 64}
    return qkv(**usual | sizes, dtype=dtype, device=DEVICE)


def check(kernel, form, q, k, v, frozen=(), **changes):
    attend, extras = (ALL | NO_SOFTMAX | LONG_WINDOWS)[form](q, k)

    def program(*args):
        return attend(*(x.detach() if n in frozen else x for n, x in enumerate(args)))

    with forcing_backward(kernel, **changes) as launched:
        assert_trains(program, q, k, v, *extras)
        if not INTERPRETING:  # the second call reuses the prepared launch
            assert_trains(program, q.neg_(), k, v, *extras)
    assert [plan.family.name for plan in launched] == [kernel]
    return launched[0]


@each_kernel
@pytest.mark.parametrize("form", ALL)
def test_masks_and_scores(kernel, form):
    check(kernel, form, *operands(**LEAST_SIZES.get(form, {}) if INTERPRETING else {}))


@each_kernel
@pytest.mark.parametrize("form", NO_SOFTMAX)
def test_no_softmax(kernel, form):
    check(kernel, form, *operands(torch.bfloat16 if form == "normalised_squares" else torch.float16))


@pytest.mark.parametrize(
    "form, size, step, frozen",
    [("causal", 64, 64, ()), ("documents", 72, 32, ()), ("weights_dropped", 40, 64, (1, 2)), ("window", 64, 64, (0,))],
)
def test_one_portable_kernel_for_all_three_gradients(form, size, step, frozen):
    check("portable", form, *operands(size=size, value_size=48), frozen, dk_dv=Tiling(128, step, 8, 2), dq=None)


def test_bands_of_keys_leave_out_no_tile():
    q, k, v = operands(queries=170, keys=170, heads=2, kv_heads=2)
    check("portable", "causal", q, k, v, dk_dv=Tiling(16, 128, 4, 2), query_splits=2)


@pytest.mark.parametrize("form", ["window", "cache_position", "window_for_each_head"])
def test_ranges_list_the_tiles_that_a_scan_would(form, monkeypatch):
    """Otherwise the sums would be in another order."""
    q, k, v = operands(queries=260, keys=390, batch=2)
    attend, extras = FORMS[form](q, k)

    def results():
        torch.compiler.reset()
        with forcing_backward("portable", query_splits=1, dq=Tiling(128, 64, 4, 2)):
            return gradients(torch.compile(attend, backend=Recording()), (q, k, v, *extras))

    by_ranges = results()
    monkeypatch.setattr(schedule_plan, "key_ranges", lambda mask: SimpleNamespace(tight=False))
    torch.testing.assert_close(results(), by_ranges, rtol=0, atol=0)


@on_hopper
@pytest.mark.parametrize("form", LONG_WINDOWS)
@pytest.mark.parametrize("query_splits", [1, 4])
def test_a_sliding_window_whose_routes_are_turned_round(form, query_splits):
    check("hopper", form, *operands(queries=1280, keys=1280), query_splits=query_splits)


def routes_of(classes, ascending=0):
    """For each tile of keys, its tiles of queries in their order, each with whether it counts as full."""
    from fuseattn.kernels.backward.schedule import fuseattn_backward_list_tiles
    from fuseattn.runtime.interpreter import running

    query_tiles, key_tiles = classes.shape
    table = torch.empty(key_tiles, query_tiles + 3, dtype=torch.int32, device=DEVICE)
    words = classes[..., None].repeat(1, 1, 2).to(DEVICE, torch.int32)
    with running():
        fuseattn_backward_list_tiles[(key_tiles,)](table, words, query_tiles, key_tiles, ascending)
    return [
        [(tile, (n - first_full) % length < length - masked) for n, tile in enumerate(tiles[:length])]
        for masked, length, *tiles, first_full in table.tolist()
    ]


@pytest.mark.parametrize("query_tiles, ascending", [(1, 0), (5, 4), (9, 0), (140, 3)])
def test_a_route_has_each_visited_tile_once_and_knows_the_full_ones(query_tiles, ascending):
    classes = torch.randint(3, (query_tiles, 8), generator=torch.Generator().manual_seed(query_tiles))
    classes[:, 2] = 0
    for route, column in zip(routes_of(classes, ascending), classes.T.tolist(), strict=True):
        assert sorted(route) == ([(tile, kind == 2) for tile, kind in enumerate(column) if kind] or [(0, False)])


def test_routes_that_share_a_tile_reach_it_together():
    distance = torch.arange(12)[:, None] - torch.arange(12)
    window = ((distance >= 0) & (distance <= 3)).int() + ((distance > 0) & (distance < 3))
    for route in routes_of(window)[:9]:
        assert [(11 - tile) % 4 for tile, _ in route] == [0, 1, 2, 3]
        assert sum(is_full for _, is_full in route) == 2
    causal = routes_of((distance >= 0).int() + (distance > 0), ascending=6)
    for pair in range(6):
        tiles = [tile for tile, _ in causal[11 - pair] + causal[pair]]
        assert tiles == [*range(11, 10 - pair, -1), *range(pair, 12)]


@on_hopper
@pytest.mark.parametrize("form", ["dense", "documents", "softcap", "padded_with_lowest", "weights_dropped"])
@pytest.mark.parametrize("size, queries, keys", [(128, 896, 1024), (256, 900, 1001)])
def test_wider_heads_in_bfloat16(form, size, queries, keys):
    check("hopper", form, *operands(torch.bfloat16, size=size, queries=queries, keys=keys))


@on_hopper
@pytest.mark.parametrize("form", ["bias", "mask_tensor", "boolean_tensor"])
@pytest.mark.parametrize("size", [64, 128])
def test_matrices_fetched_by_tma(form, size):
    assert check("hopper", form, *operands(keys=1008, size=size)).config.staged_stages


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", ["padded_with_lowest", "table"])
def test_types(form, dtype):
    check("portable", form, *operands(dtype, **{"batch": 2, "queries": 40, "keys": 50} if INTERPRETING else {}))


@pytest.mark.parametrize(
    "kernel, size, value_size",
    [
        *(("portable", *sizes) for sizes in ((13, 7), (192, 128), (256, 256))),
        *(
            pytest.param("hopper", *sizes, marks=on_hopper)
            for sizes in ((8, 24), (80, 80), (128, 40), (192, 128), (64, 256))
        ),
    ],
)
def test_head_sizes(kernel, size, value_size):
    check(kernel, "causal", *operands(size=size, value_size=value_size, **({"queries": 33} if INTERPRETING else {})))


@each_kernel
@pytest.mark.parametrize("form, queries, keys", [("dense", 40, 129), ("causal", 128, 256), ("causal", 100, 101)])
def test_lengths(kernel, form, queries, keys):
    check(kernel, form, *operands(queries=queries, keys=keys, batch=1, heads=1, kv_heads=1))


@on_hopper
@pytest.mark.parametrize("form", ["dense", "padded_with_lowest"])
@pytest.mark.parametrize("size, keys", [(40, 77), (72, 100), (128, 128)])
def test_few_keys_write_dq_in_place(form, size, keys):
    assert check("hopper", form, *operands(torch.bfloat16, size=size, keys=keys)).config.dq_in_place


@on_hopper
@pytest.mark.parametrize("form, size, queries, keys", [("dense", 64, 197, 197), ("causal", 72, 300, 400)])
@pytest.mark.parametrize("splits", [1, 2])
def test_short_heads_carry_dq_through_their_keys(form, size, queries, keys, splits):
    q, k, v = operands(torch.bfloat16, size=size, queries=queries, keys=keys, batch=40, heads=8)
    check("hopper", form, q, k, v, carries_dq=True, group_splits=splits, query_splits=splits)


@each_kernel
@pytest.mark.parametrize("group_splits, query_splits, frozen", [(1, 1, ()), (2, 1, ()), (1, 8, ()), (2, 1, (2,))])
def test_splits(kernel, group_splits, query_splits, frozen):
    q, k, v = operands(heads=4, kv_heads=1, value_size=24)
    check(kernel, "causal", q, k, v, frozen, group_splits=group_splits, query_splits=query_splits)


@pytest.mark.parametrize(
    "kernel, frozen",
    [
        ("portable", (0, 1, 2)),
        ("portable", (0, 1)),
        ("portable", (1, 2)),
        pytest.param("hopper", (0, 2), marks=on_hopper),
    ],
)
def test_only_some_gradients(kernel, frozen):
    check(kernel, "bias", *operands(), frozen=frozen)


@each_kernel
def test_strided_operands(kernel):
    q, k, v = operands(batch=2, heads=2, kv_heads=2)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    check(kernel, "causal", q, k.mT.contiguous().mT, torch.cat([v, v], -1)[..., 1::2])


@each_kernel
def test_huge_tied_scores(kernel):
    """The keys have much in common, which magnifies any error in the sum of a row's gradients."""
    q, k, v = operands(torch.float16 if INTERPRETING else torch.bfloat16, size=16)
    q = torch.zeros_like(q).scatter_(3, q.argmax(3, keepdim=True), 1024.0)
    check(kernel, "dense", q, torch.randint_like(k, 32, 48), v)


@pytest.mark.parametrize("name", READOUTS)
def test_readouts(name, monkeypatch):
    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)
    assert_trains(with_readout(name), *operands())


def test_a_table_that_the_scores_index():
    def program(q, k, v, table):
        s = q @ k.mT
        return (s / 4 + table[(s > 0).long()]).softmax(-1) @ v

    q, k, v = (x.round() for x in operands(queries=40, keys=50, batch=2, heads=1, kv_heads=1))  # exact signs
    assert_trains(program, q, k, v, torch.randn(2).to(q))


def test_a_gather_in_several_passes(monkeypatch):
    monkeypatch.setattr(learned_plan, "_MAX_STAGED", 1)
    check("portable", "indexed_table", *operands())


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["causal", "table", "indexed_table"])
def test_deterministic_runs_agree_bit_for_bit(form, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    q, k, v = operands(torch.bfloat16)
    program, extras = ALL[form](q, k)
    compiled = torch.compile(program, backend=Recording())
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (gradients(compiled, (q, k, v, *extras))[1] for _ in range(4))
        assert_trains(program, q, k, v, *extras)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
