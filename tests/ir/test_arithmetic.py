"""The evaluator, the simplifier and bounds against torch, on special values and mixed types."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import arithmetic
from arithmetic import CASES, FLOATS, INTEGERS, SIDE, assert_none, element, evaluated, few_examples, mismatch
from forms import attention
from fuseattn.ir.analysis.rounding import exact_parts
from fuseattn.ir.build import apply, rebuild
from fuseattn.ir.dtypes import DType
from fuseattn.ir.expr import const, index, load, node, walk
from fuseattn.ir.table import OPS
from support import assert_fuses, assert_trains, qkv, scores

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
GRID = arithmetic.inputs_from((FLOATS * 2)[:SIDE], (INTEGERS * 3)[:SIDE], "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@few_examples
@given(arithmetic.floats, arithmetic.integers)
def test_aten_operators_in_the_evaluator(device, floats, integers):
    inputs = arithmetic.inputs_from(floats, integers, device)
    cases = arithmetic.lifted_cases(CASES, device)
    assert_none(mismatch(case, evaluated(expr, inputs), inputs) for case, expr in cases.items())


def test_constants_fold_to_what_torch_computes():
    """Each row, on a few hundred pairs of special values. What is left unfolded is evaluated."""
    lines, places = [], torch.randperm(SIDE * SIDE)[:150].tolist()
    for case, expr in arithmetic.table_rows().items():
        folded = evaluated(expr, GRID).flatten().clone()
        for place in places:
            result = rebuild(expr, (const(GRID[slot].flatten()[place].item()) for slot in case.slots))
            if result.is_const:
                folded[place] = result.value
        lines.append(mismatch(case, folded.view(SIDE, SIDE), GRID))
    assert_none(lines)


def clamped(expr, low, high):
    return apply("minimum", apply("maximum", expr, low), high)


DTYPES = {"f": DType.FLOAT32, "i": DType.INT64, "b": DType.BOOL}
X, Y, QUERY = element("f", "first"), element("b", "second"), index("query", SIDE)
LEAVES = {
    "f": st.sampled_from([X, Y, clamped(X, 0.0, 5.0), clamped(Y, -1.0, 1.0), apply("cast", QUERY, dtype=DType.FLOAT32)])
    | st.sampled_from([1.0, -1.0, 0.1, 5.0, 41.0, math.inf, -math.inf]).map(const),
    "i": st.sampled_from([QUERY, index("key", SIDE), element("l", "first"), const(0), const(-3), const(63)]),
    "b": st.sampled_from([element("?", "first"), apply("le", X, Y), apply("le", QUERY, 9)]),
}


def result_kind(row, takes):
    return "b" if row.predicate else "fi".replace(takes, "") if row.name == "cast" else takes[-1]


SIGNATURES = [
    (row.name, takes, result_kind(row, takes))
    for row in OPS.values()
    for takes in dict.fromkeys(row.takes.replace("n", number) for number in "fi")
]


@st.composite
def expressions(draw, kind, depth=3):
    """Nodes with no simplification."""
    if not depth or draw(st.integers(0, 4)) == 4:
        return draw(LEAVES[kind])
    name, takes, _ = draw(st.sampled_from([(name, takes, gives) for name, takes, gives in SIGNATURES if gives == kind]))
    args = [draw(expressions(letter, depth - 1)) for letter in takes]
    if name in ("floor_divide", "remainder"):
        args[1] = const(draw(st.sampled_from([-7, 1, 2, 41])))
    return node(name, DTYPES[kind], args)


@seeded
@given(st.one_of(*map(expressions, DTYPES)))
def test_bounds_hold_and_know_of_nan(root):
    for expr in walk(root):
        values = evaluated(expr, GRID)
        numbers = values[~values.isnan()]
        assert expr.may_be_nan or len(numbers) == values.numel(), expr
        assert not len(numbers) or expr.bounds[0] <= numbers.min().item() <= numbers.max().item() <= expr.bounds[1], (
            expr
        )


@seeded
@given(st.one_of(*map(expressions, DTYPES)))
def test_simplifying_changes_no_value(root):
    """But for the last bits of a function of constants."""
    simplified = {}
    for expr in walk(root):
        if not expr.args or expr.op == "load":
            simplified[expr] = expr
            continue
        args = [simplified[arg] for arg in expr.args]
        simplified[expr] = apply(expr.op, *args, dtype=expr.dtype)
        got, want = evaluated(simplified[expr], GRID), evaluated(node(expr.op, expr.dtype, args), GRID)
        tolerance = 1e-6 * OPS[expr.op].costly
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * 1e-32, equal_nan=True)


@pytest.mark.parametrize("name", [name for name, row in OPS.items() if row.takes.strip("fn") == ""])
def test_each_row_knows_when_it_makes_nan(name):
    """On numbers alone, since NaN in a load would excuse any result."""
    whole = apply("cast", apply("sub", QUERY, 2), dtype=DType.FLOAT32)
    overflowing = apply("mul", apply("cast", apply("sub", index("key", SIDE), 30), dtype=DType.FLOAT32), 1e38)
    operands = [whole, overflowing, apply("abs", overflowing), const(math.inf)]
    assert not any(operand.may_be_nan for operand in operands)
    for places in torch.cartesian_prod(*[torch.arange(4)] * len(OPS[name].takes)).view(-1, len(OPS[name].takes)):
        expr = node(name, DType.BOOL if OPS[name].predicate else DType.FLOAT32, [operands[n] for n in places])
        assert expr.may_be_nan or not evaluated(expr, GRID).isnan().any(), expr


def test_a_quantised_operand_is_exact_and_a_rotated_one_need_not_be():
    feature = load(0, DType.FLOAT32, [index("feature")])
    quotient = apply("div", feature, load(1, DType.FLOAT32, [index("query")]))
    assert quotient in exact_parts(apply("mul", apply("round", quotient), 0.1))
    assert quotient not in exact_parts(apply("add", quotient, feature))


def padded_with_nan():
    return torch.randn(37).masked_fill(torch.arange(37) >= 25, math.nan)


NAN_MASKS = {
    "not at least zero": lambda x: ~((x.nan_to_num()[:, None] - x).abs() >= 0),
    "not below infinity": lambda x: ~(x.nan_to_num()[:, None] + x <= math.inf),
    "outside its clamp": lambda x: ~((x.nan_to_num()[:, None] * x).clamp(-1, 1) < 2),
    "either": lambda x: ((x.nan_to_num()[:, None] - x).sigmoid() <= 2).logical_xor(torch.tensor(True)),
    "counted": lambda x: ((x.nan_to_num()[:, None] - x).tanh() > -2).long() == 0,
}


@pytest.mark.parametrize("name", NAN_MASKS)
@pytest.mark.parametrize("hidden", [-math.inf, -1e9])
def test_nan_marks_the_padding(name, hidden):
    program = attention(lambda s, i, j, x: s.masked_fill(NAN_MASKS[name](x), hidden))
    assert_fuses(program, *qkv(), padded_with_nan())


def test_a_root_of_a_negative_distance_hides_the_future():
    assert_fuses(attention(lambda s, i, j: s.masked_fill(~((i - j).sqrt().clamp(0, 9) >= 0), -math.inf)), *qkv())


@pytest.mark.parametrize("keep", [torch.ones(37, 37).tril(), torch.rand(37, 1)], ids=["mask", "fractions"])
@pytest.mark.parametrize("check", [assert_fuses, assert_trains])
def test_lerp_starts_from_the_nearer_end(keep, check):
    hidden = -1e9 if keep.shape[1] > 1 else -3.0
    check(attention(lambda s, i, j, keep: torch.lerp(torch.full_like(s, hidden), s, keep)), *qkv(), keep)


def test_lerp_of_two_softmaxes():
    def program(q, k, v, q2, share):
        return torch.lerp(scores(q, k).softmax(-1), scores(q2, k).softmax(-1), share) @ v

    q, k, v = qkv()
    assert_fuses(program, q, k, v, torch.randn_like(q), torch.rand(3, 1, 1), sites=2)


@pytest.mark.parametrize("queries", [1, 37])
def test_times_are_rounded_alike_for_queries_and_keys(queries):
    """Were one side's times left to Inductor, which rounds less often, the diagonal would be hidden."""

    def modify(s, i, j, start, step):
        times = start + step * j
        return s.masked_fill((times[:, -queries:, None] < times[:, None])[:, None], -math.inf)

    args = *qkv(queries, 37), *torch.rand(2, 2, 1).bfloat16().unbind()
    (call,) = assert_fuses(attention(modify), *args).calls("attention")
    assert [tensor.op for tensor in call.args[3]] == ["placeholder"] * 2


@pytest.mark.parametrize("dtype, start, step", [(torch.float32, 1, 0.1), (torch.bfloat16, 250, 3)])
def test_a_mask_over_a_rounded_range(dtype, start, step):
    def modify(s, i, j):
        times = torch.arange(start, start + 299.5 * step, step, dtype=dtype)
        return s.masked_fill((times[:, None] - times).abs() > 4 * step, -math.inf)

    assert_fuses(attention(modify), *qkv(300, batch=1, heads=1))
