"""Each stage has its own ops, and its verifier refuses those of the others."""

import math

import pytest

from fuseattn.ir.analysis.masks import find_mask
from fuseattn.ir.analysis.tiles import FIRST_QUERY, RowBounds, key_ranges
from fuseattn.ir.build import apply, where
from fuseattn.ir.dtypes import DType
from fuseattn.ir.expr import ROW_SUM, SCORE, TRUE, const, index, load, node, scalar
from fuseattn.ir.primitives import PRIMITIVES, MatchOp, Stage, Traced
from fuseattn.ir.table import OPS
from fuseattn.ir.verify import MalformedIR, verify

F32, I64 = DType.FLOAT32, DType.INT64
TRACED, LOWERED = Stage.INDEX | Stage.MATCH, Stage.SPEC | Stage.TILE
QUERY, KEY = index("query"), index("key", 70)
PRODUCT = node(MatchOp.PRODUCT, F32, value=Traced())
POSITION = node(MatchOp.POSITION, I64, value=Traced(), reads=["key"])
KEY_MAX = node(MatchOp.KEY_MAX, F32, [PRODUCT])
SHIFTED_EXP = node(MatchOp.SHIFTED_EXP, F32, [PRODUCT])

VALID_AT = {
    "a constant": (const(2.0), TRACED | LOWERED),
    "a product": (PRODUCT, TRACED),
    "a load of a traced tensor": (load(Traced(), F32, [POSITION]), TRACED),
    "a load of a slot": (load(0, DType.INT8, []), LOWERED),
    "a maximum over the keys": (KEY_MAX, Stage.INDEX),
    "a sum over the keys": (node(MatchOp.KEY_SUM, F32, [SHIFTED_EXP]), Stage.INDEX),
    "the row's sum": (ROW_SUM, Stage.MATCH | LOWERED),
    "an axis": (apply("le", KEY, scalar(0, positive=True)), LOWERED),
    "a tile's edge": (FIRST_QUERY, Stage.TILE),
    "a mixture of stages": (apply("add", POSITION, KEY), Stage(0)),
}


@pytest.mark.parametrize("name", VALID_AT)
def test_an_op_belongs_to_its_stages_alone(name):
    expr, stages = VALID_AT[name]
    for stage in Stage:
        if stage in stages:
            verify(stage, expr)
        else:
            with pytest.raises(MalformedIR, match=f"at stage {stage.name}"):
                verify(stage, expr)


MALFORMED = {
    "undeclared": (Stage.SPEC, node("cumsum", F32, [SCORE]), "cumsum is not allowed"),
    "too few arguments": (Stage.INDEX, node(MatchOp.KEY_MAX, F32), r"key_max cannot give f32 from \(\)"),
    "a reduction of integers": (Stage.INDEX, node(MatchOp.KEY_SUM, F32, [POSITION]), r"from \(i64\)"),
    "mixed kinds": (Stage.SPEC, node("add", F32, [SCORE, KEY]), r"from \(f32, i64\)"),
    "a sum of conditions": (Stage.SPEC, node("add", DType.BOOL, [TRUE, TRUE]), r"from \(bool, bool\)"),
    "the wrong result": (Stage.SPEC, node("le", F32, [KEY, QUERY]), "le cannot give f32"),
    "a computed byte": (Stage.SPEC, node("cast", DType.INT8, [KEY]), "cast cannot give i8"),
    "a float index": (Stage.SPEC, load(0, F32, [SCORE]), r"load cannot give f32 from \(f32\)"),
    "no payload": (Stage.MATCH, node(MatchOp.PRODUCT, F32), "payload of type NoneType"),
    "a stray payload": (Stage.SPEC, node("exp", F32, [SCORE], 3), "payload of type int"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_node_is_found_below_the_root(name):
    stage, expr, message = MALFORMED[name]
    with pytest.raises(MalformedIR, match=message):
        verify(stage, const(0.0), node("cast", F32, [expr]))


def test_no_op_is_declared_twice_for_a_stage():
    for stage in Stage:
        names = [*OPS, *(row.name for row in PRIMITIVES if stage in row.stages)]
        assert len(set(names)) == len(names)


def test_a_reduction_binds_the_key_and_is_no_input():
    inverse = apply("div", 1.0, KEY_MAX)
    assert (PRODUCT.reads, PRODUCT.has_reduction) == ({"score", "key"}, False)
    assert (SHIFTED_EXP.reads, SHIFTED_EXP.has_reduction) == ({"score", "key"}, True)
    assert (inverse.reads, inverse.has_reduction) == ({"score"}, True)


def test_a_payload_is_read_only_as_what_it_is():
    assert (const(2.5).number, load(3, F32, []).slot, scalar(4, positive=False).slot, KEY.extent) == (2.5, 3, 4, 70)
    with pytest.raises(TypeError, match="load carries no int"):
        _ = load(Traced(), F32, []).slot


def test_the_analysis_of_tiles_stays_within_its_stage():
    causal = find_mask(where(apply("le", KEY, QUERY), SCORE, -math.inf))
    for span in (key_ranges(causal).visit, RowBounds(scan=True).of(load(0, DType.BOOL, [QUERY, KEY]))):
        verify(Stage.TILE, *span)
        with pytest.raises(MalformedIR):
            verify(Stage.SPEC, *span)
