"""A spec survives printing and parsing, and the parser raises nothing but SpecError."""

import contextlib
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuseattn.ir.analysis.masks import find_mask
from fuseattn.ir.build import apply, cast, where
from fuseattn.ir.dtypes import DType
from fuseattn.ir.expr import ROW_MAX, ROW_SUM, SCORE, WEIGHTED, const, index, load, scalar
from fuseattn.ir.policy import VARIANTS, Policy
from fuseattn.ir.spec import Spec, SpecError
from fuseattn.ir.table import OPS
from fuseattn.ir.text import mask_text, parse_mask, parse_policy, parse_spec, spec_text
from fuseattn.ir.text_versions import VERSION

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
COMPUTED = [dtype for dtype in DType if not dtype.is_byte]
FLOATS = [dtype for dtype in COMPUTED if dtype.is_float]


@st.composite
def specs(draw):
    """Applies random rows of the table to what was built so far."""
    pools = {
        "f": [SCORE, const(draw(st.floats(width=32))), const(-float("inf"))],
        "i": [index("query", 70), index("key"), scalar(0, draw(st.booleans())), const(draw(st.integers(-(2**63), 99)))],
        "b": [load(0, DType.BOOL, [index("batch", 2), index("key")])],
    }
    pools["f"].append(load(1, draw(st.sampled_from(FLOATS)), []))
    for row in draw(st.lists(st.sampled_from([row for name, row in OPS.items() if name != "cast"]), max_size=15)):
        kinds = row.takes.replace("n", draw(st.sampled_from("fi")))
        expr = apply(row.name, *(draw(st.sampled_from(pools[kind][::-1])) for kind in kinds))
        expr = cast(expr, draw(st.sampled_from([expr.dtype, expr.dtype, *COMPUTED])))
        pools["f" if expr.dtype.is_float else "i" if expr.dtype.is_int else "b"].append(expr)
    score = where(pools["b"][-1], apply("add", SCORE, pools["f"][-1]), draw(st.sampled_from(pools["f"])))
    rows = (apply("add", ROW_MAX, apply("log", ROW_SUM)),) * draw(st.integers(0, 2))
    layout = tuple(draw(st.permutations(range(5))))
    operands = tuple(draw(st.sampled_from([None, *operands_over(axis)])) for axis in ("query", "key", "key"))
    output, dtype = apply("div", WEIGHTED, ROW_SUM), draw(st.sampled_from(FLOATS))
    return Spec(score, output, dtype, layout, rows, operands, tf32=draw(st.booleans()))


def operands_over(axis):
    element = load(2, DType.BFLOAT16, [index(axis), index("feature", 64)])
    return [element, apply("mul", element, load(1, DType.FLOAT32, [index("head", 3)])), const(0.0)]


@quick
@given(specs(), st.builds(Policy, st.sampled_from([None, *VARIANTS]), *[st.booleans()] * 4))
def test_a_spec_and_its_policy_survive_printing_and_parsing(spec, policy):
    text = spec_text(spec, policy)
    assert (parse_spec(text), parse_policy(text)) == (spec, policy)


def test_every_field_of_version_1():
    text = (
        "v0 = tensor0.f32 key feature; v1 = le.bool key query; v2 = frozen.f32 score; score = v2; output = weighted; "
        "dtype = bf16; layout = 0 3 1 2 4; row_outputs = row_max; variant = decode; k = v0; v = v0; kept = v1; "
        "autotune = True; any_shift = True; latent = True; batch_invariant = True; grows = True; fp8 = True"
    )
    spec = parse_spec(text)
    assert parse_policy(text) == Policy("decode", autotune=True, batch_invariant=True, dynamic_kv_len=True, fp8=True)
    assert (
        spec.dropout_mask.reads == {"query", "key"} and spec.any_shift and spec.latent and spec.score.args == (SCORE,)
    )
    assert spec.operands == (None, *[load(0, DType.FLOAT32, [index("key"), index("feature")])] * 2)


@pytest.mark.parametrize("parse", [parse_spec, parse_mask])
def test_a_newer_version_is_named_as_such(parse):
    with pytest.raises(SpecError, match=f"newer fuseattn: its spec has version {VERSION + 1}.*Upgrade"):
        parse(f"version = {VERSION + 1}; v0 = unheard_of.f32 score; reduction = sum")


@pytest.mark.parametrize("field", ["q = score", "q = 1", "k = v0", "v = v0", "q = v0 v0", "autotune = False"])
def test_a_malformed_operand_or_flag(field):
    text = "v0 = tensor0.f32 query feature; score = score; output = weighted; dtype = f32; layout = 0 1 2 3 4"
    assert parse_policy(f"{text}; q = v0; autotune = True").autotune
    with pytest.raises(SpecError):
        parse_spec(f"{text}; {field}")


WORDS = [
    *(";", "=", "v0", "v1", "v9", "score", "weighted", "mask", "output", "dtype", "layout", "variant", "True", "nan"),
    *("q", "k", "v", "autotune", "False", "query", "feature"),
    *("-inf", "1e+999", "0", "-1", "0.0", "²", "key<0", "key<1", "9" * 19, "size0", "int999"),
    *("tensor0.f32", "tensor0.bool", "load.f32", "const.f32", "score.f32"),
    *(f"{name}.{dtype.value}" for name in OPS for dtype in (DType.BOOL, DType.INT32, DType.FLOAT16)),
]


def parse_or_refuse(text):
    for parse in (parse_spec, parse_mask):
        with contextlib.suppress(SpecError):
            parse(text)


@quick
@given(specs(), st.data())
def test_a_damaged_text(spec, data):
    words = data.draw(st.sampled_from([spec_text(spec), mask_text(find_mask(spec.score))])).split(" ")
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(words) - 1))
        words[at] = data.draw(st.sampled_from(WORDS) | st.text(max_size=4)) + ";" * words[at].endswith(";")
    parse_or_refuse(" ".join(words))


@pytest.mark.parametrize("name", OPS)
def test_every_operation_on_extreme_constants(name):
    floats, integers = ["nan", "inf", "-inf", "0.0", "-1.0", "1e+38", "score"], ["0", "-1", str(2**63 - 1), "key"]
    for dtype, pair in product(DType, [*product(floats, repeat=2), *product(integers, repeat=2)]):
        parse_or_refuse(f"v0 = {name}.{dtype.value} {' '.join(['True', *pair][-len(OPS[name].takes) :])}")


@quick
@given(st.text())
def test_any_text(text):
    parse_or_refuse(text)
