"""Tile bounds against brute force."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuseattn.ir.analysis.masks import find_mask, without_mask
from fuseattn.ir.analysis.runs import is_key_range, towards_the_key
from fuseattn.ir.analysis.scores import distance_function, separate_distances, split_scale
from fuseattn.ir.analysis.separable import set_apart, set_apart_by_query, transposed, varies_within_a_tile
from fuseattn.ir.analysis.tiles import MAX_SCHEDULED_QUERIES, RowBounds, key_ranges
from fuseattn.ir.build import all_of, any_of, apply, negate, where
from fuseattn.ir.dtypes import DType
from fuseattn.ir.evaluate import Captured, evaluate
from fuseattn.ir.expr import SCORE, const, index, load, walk

QUERIES, KEYS = 23, 31
QUERY, KEY = index("query", QUERIES), index("key", KEYS)
LOWEST = torch.finfo(torch.float32).min
IDS = torch.tensor([0] * 7 + [1] * 11 + [3] * 13)
CAPTURED = Captured([IDS, torch.tensor(12), torch.tensor(2**63 - 1), torch.tensor(-(2**63))])
seeded = settings(max_examples=600, derandomize=True, deadline=None, database=None)

small = st.integers(-12, 12)
leaves = [QUERY, KEY, apply("sub", QUERY, KEY), load(0, DType.INT64, [QUERY]), load(0, DType.INT64, [KEY])]
sentinels = [load(slot, DType.INT64, []) for slot in (2, 3)]
integers = st.recursive(
    st.sampled_from([QUERY, KEY, *leaves, load(1, DType.INT64, [])]),
    lambda inner: st.one_of(
        st.builds(apply, st.sampled_from(["add", "sub", "minimum", "maximum"]), inner, inner | small),
        st.builds(apply, st.just("mul"), inner, st.integers(-3, 3)),
        st.builds(apply, st.sampled_from(["floor_divide", "remainder"]), inner, st.sampled_from([-3, 2, 5])),
        st.builds(apply, st.just("abs"), inner),
        st.builds(apply, st.sampled_from(["bitwise_or", "bitwise_and"]), inner, small),
    ),
    max_leaves=3,
)
comparisons = st.builds(
    apply, st.sampled_from(["le", "lt", "eq"]), integers, integers | small | st.sampled_from(sentinels)
)
conditions = st.recursive(
    comparisons,
    lambda inner: st.builds(all_of, inner, inner) | st.builds(any_of, inner, inner) | st.builds(negate, inner),
    max_leaves=3,
)
tiles = st.tuples(st.integers(0, QUERIES - 1), st.integers(0, 7)).map(lambda t: (t[0], min(sum(t), QUERIES - 1)))


def on_tile(expr, tile, **more):
    numbers = {"first_query": tile[0], "last_query": tile[1], "queries": QUERIES, "keys": KEYS}
    leaves = {"query": torch.arange(tile[0], tile[1] + 1)[:, None], "key": torch.arange(KEYS)[None]}
    return evaluate(expr, leaves | {k: torch.tensor(n) for k, n in numbers.items()} | more, CAPTURED, "cpu")


def spans(score, tile):
    ranges = key_ranges(find_mask(score))
    return [tuple(int(on_tile(end, tile)) for end in span) for span in (ranges.visit, ranges.full)]


@seeded
@given(conditions, tiles, st.sampled_from([-math.inf, LOWEST]))
def test_skipped_keys_have_no_weight_and_full_ones_no_mask(condition, tile, hidden):
    score = apply("add", SCORE, where(condition, 0.0, hidden))
    dots = torch.randn(tile[1] - tile[0] + 1, KEYS)
    modified = on_tile(score, tile, score=dots)
    (start, stop), (full_start, full_stop) = spans(score, tile)
    weights = modified.softmax(-1).nan_to_num()
    assert not weights[:, :start].any() and not weights[:, max(start, stop) :].any()
    unmasked = on_tile(without_mask(score), tile, score=dots)
    assert torch.equal(modified[:, full_start:full_stop], unmasked[:, full_start:full_stop])
    assert all(0 <= end <= KEYS for end in (start, stop, full_start, full_stop))


@seeded
@given(conditions | integers, tiles, st.booleans())
def test_bounds_over_a_tiles_rows(expr, tile, scan):
    low, high = (on_tile(bound, tile) for bound in RowBounds(scan).of(expr))
    actual = on_tile(expr, tile)
    assert (low <= actual).all() and (actual <= high).all()


@pytest.mark.parametrize("block", [32, 100, 128, 512])
@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT64])
def test_a_table_of_blocks_is_bounded_exactly_with_no_scan(block, dtype):
    table = torch.randint(2, (64,)).bool() if dtype is DType.BOOL else torch.randint(99, (64,))
    bounds = RowBounds(scan=True).of(load(0, dtype, [apply("floor_divide", index("query", 2048), block)]))
    assert not any(expr.op.startswith("tile_") for expr in walk(*bounds))
    for first, rows in zip(range(0, 1800, 31), itertools.cycle([1, 64, 128, MAX_SCHEDULED_QUERIES])):
        ends = {"first_query": torch.tensor(first), "last_query": torch.tensor(first + rows - 1)}
        entries = table[torch.arange(first, first + rows) // block]
        assert [evaluate(x, ends, Captured([table]), "cpu") for x in bounds] == [entries.min(), entries.max()]


@pytest.mark.parametrize("hidden", [-math.inf, LOWEST])
@pytest.mark.parametrize(
    "keep, visit, full",
    [
        (apply("le", KEY, QUERY), (0, 16), (0, 9)),
        (apply("le", KEY, apply("add", QUERY, KEYS - QUERIES)), (0, 24), (0, 17)),
        (apply("le", apply("abs", apply("sub", QUERY, KEY)), 5), (3, 21), (10, 14)),
        (all_of(apply("le", KEY, QUERY), apply("lt", apply("sub", QUERY, KEY), 3)), (6, 16), (13, 9)),
        (apply("eq", apply("floor_divide", KEY, 8), apply("floor_divide", QUERY, 8)), (8, 16), (8, 16)),
        (any_of(apply("le", KEY, QUERY), apply("lt", KEY, load(1, DType.INT64, []))), (0, 16), (0, 12)),
    ],
    ids=["causal", "causal from the last key", "band", "window", "blocks", "prefix"],
)
def test_common_masks_have_tight_ranges(keep, visit, full, hidden):
    score = where(keep, SCORE, hidden)
    assert key_ranges(find_mask(score)).tight
    assert spans(score, (8, 15)) == [visit, full]


def test_rows_that_hide_every_key_behind_a_number_visit_them_all():
    late = apply("lt", KEY, apply("sub", QUERY, 10))
    assert spans(where(late, SCORE, LOWEST), (8, 15))[0] == (0, KEYS)
    assert spans(where(late, SCORE, -math.inf), (8, 15))[0] == (0, 5)


@pytest.mark.parametrize(
    "score", [lambda s: where(s, SCORE, -1e4), lambda s: apply("tanh", where(s, SCORE, -math.inf))]
)
def test_a_mild_mask_skips_nothing(score):
    assert spans(score(apply("le", KEY, QUERY)), (8, 15))[0] == (0, KEYS)


def test_the_constant_that_torch_gives_cudnn_for_a_boolean_mask_hides():
    visible = apply("le", index("key"), index("query"))
    assert find_mask(apply("add", SCORE, where(visible, 0.0, const(-65504.0, DType.BFLOAT16)))).keep is visible


def test_a_scale_joins_the_exponent_only_where_no_finite_mask_can_be():
    scaled, causal = apply("mul", SCORE, 0.5), apply("le", KEY, QUERY)
    assert split_scale(where(causal, scaled, -math.inf)) == (where(causal, SCORE, -math.inf), 0.5)
    assert split_scale(where(causal, scaled, LOWEST)) is None
    assert split_scale(apply("add", scaled, load(0, DType.FLOAT32, [KEY]))) is None
    assert split_scale(apply("mul", SCORE, -0.5))[1] == 1.0


@pytest.mark.parametrize("join", ["add", "sub"])
def test_a_slope_takes_up_the_scale(join):
    distance = apply("cast", apply("sub", KEY, QUERY), dtype=DType.FLOAT32)
    score, dots = apply(join, apply("mul", SCORE, 0.3), apply("mul", distance, 0.7)), torch.randn(QUERIES, KEYS)
    body, scale = split_scale(score)
    assert scale == pytest.approx(0.3) and SCORE in body.args
    found, expected = (on_tile(x, (0, QUERIES - 1), score=dots) for x in (body, score))
    torch.testing.assert_close(found * scale, expected)


@seeded
@given(integers)
def test_what_is_tabulated_is_constant_along_diagonals(position):
    if function := distance_function(apply("sin", apply("cast", position, dtype=DType.FLOAT32))):
        values = on_tile(function, (0, QUERIES - 1))
        assert torch.equal(values[1:, 1:], values[:-1, :-1])


def test_a_lookup_by_distance_is_tabulated():
    lookup = load(0, DType.FLOAT32, [apply("abs", apply("sub", QUERY, KEY))])
    assert distance_function(apply("add", SCORE, lookup)) is lookup


@seeded
@given(integers, tiles)
def test_separating_distances_changes_no_value(distance, tile):
    converted = apply("cast", distance, dtype=DType.FLOAT32)
    assert torch.equal(*torch.broadcast_tensors(on_tile(separate_distances(converted), tile), on_tile(converted, tile)))


@seeded
@given(conditions, conditions, tiles, st.sampled_from([all_of, any_of]))
def test_setting_ranges_apart_changes_no_value(first, second, tile, join):
    score = apply("mul", where(join(first, apply("le", KEY, QUERY), second), SCORE, -3.0), 2.0)
    dots = torch.randn(tile[1] - tile[0] + 1, KEYS)
    for apart in (set_apart(score), set_apart_by_query(score)):
        assert torch.equal(*torch.broadcast_tensors(*(on_tile(x, tile, score=dots) for x in (apart, score))))


@seeded
@given(conditions)
def test_a_transposed_condition_gives_the_transposed_mask(condition):
    exchanged = {"query": torch.arange(KEYS)[None], "key": torch.arange(QUERIES)[:, None]}
    masks = on_tile(transposed(condition), (0, 0), **exchanged), on_tile(condition, (0, QUERIES - 1))
    assert torch.equal(*torch.broadcast_tensors(*masks))


def place_on_a_grid(position, width, height):
    return apply("remainder", apply("floor_divide", position, width), height)


@seeded
@given(comparisons | st.builds(apply, st.sampled_from(["le", "lt", "eq"]), st.just(place_on_a_grid(KEY, 3, 4)), small))
def test_moving_towards_the_key_changes_no_value(comparison):
    for condition in (comparison, negate(comparison)):
        if simpler := towards_the_key(condition):
            assert torch.equal(*torch.broadcast_tensors(*(on_tile(x, (0, QUERIES - 1)) for x in (simpler, condition))))


@pytest.mark.parametrize(
    "width, height, has_runs", [(96, 999, True), (1, 96, True), (8, 4, True), (1, 8, True), (1, 14, False)]
)
def test_a_window_on_a_grid_is_made_of_runs_of_keys(width, height, has_runs):
    places = (place_on_a_grid(index(axis, 9216), width, height) for axis in ("query", "key"))
    near = apply("le", apply("abs", apply("sub", *places)), 2)
    assert all(is_key_range(condition) == has_runs for condition in (near, negate(near), transposed(near)))


@pytest.mark.parametrize("divisor, offset", [(128, 0), (256, 0), (64, 0), (192, 0), (-128, 0), (128, 1)])
def test_only_a_table_of_whole_tiles_is_the_same_throughout_one(divisor, offset):
    block = apply("floor_divide", apply("add", index("key"), offset), divisor)
    blocks = ((torch.arange(1024) + offset) // divisor).view(-1, 128)
    assert varies_within_a_tile(load(0, DType.BOOL, [block])) == bool((blocks != blocks[:, :1]).any())
