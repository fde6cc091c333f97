"""Heads above 256 features, against eager: on a GPU, or in Triton's interpreter as test_interpreter.py runs it."""

import pytest
import torch

from dispatchers import forcing, forcing_backward, of
from forms import ABSORBED, FORMS, LEARNED, NO_SOFTMAX, READOUTS, with_readout
from fuseattn.kernels.backward import schedule_plan
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.kernels.portable.decode import plan as decode_plan
from fuseattn.kernels.portable.wide import config
from fuseattn.passes import planning
from support import assert_fuses, assert_trains, qkv

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
ALL = FORMS | LEARNED | ABSORBED | NO_SOFTMAX


@pytest.fixture(autouse=True)
def schedule_short_masks_too(monkeypatch):
    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)
    monkeypatch.setattr(schedule_plan, "_MIN_TILES", 2)


def operands(queries=131, keys=270, dtype=torch.float16, **sizes):
    usual = {"batch": 1, "heads": 2, "kv_heads": 1, "size": 264, "value_size": 272}
    return qkv(queries, keys, **usual | sizes, dtype=dtype, device="cpu" if INTERPRETING else "cuda")


def check(form, q, k, v, frozen=()):
    attend, extras = ALL[form](q, k)

    def program(*args):
        return attend(*(x.detach() if n in frozen else x for n, x in enumerate(args)))

    with forcing(of("wide")) as forward, forcing_backward("wide") as backward:
        assert_trains(program, q, k, v, *extras)
    assert forward and backward


@pytest.mark.parametrize("form", ["dense", "documents", "softcap", "weights_dropped", "sink_and_logsumexp", "table"])
def test_masks_and_scores(form):
    check(form, *operands())


@pytest.mark.parametrize("form", ["padded_with_lowest", "padded_with_infinity"])
def test_rows_that_see_no_key(form):
    check(form, *operands(140, 140, batch=2, heads=1, size=16))


@pytest.mark.parametrize("form", ["causal", "padded_with_lowest", "padded_with_infinity", "sink_and_logsumexp"])
@pytest.mark.parametrize("first, last", [(0, 0), (28, -12), (50, 20), (-10, -30), (-120, -120)])
def test_zero_stands_in_for_moderate_maxima(form, first, last):
    """The scores go from about the first height to the last, along the keys."""
    q, k, v = operands(30, 270, torch.bfloat16, batch=2, heads=1, size=16)
    q[..., 0], k[..., 0] = 4, torch.linspace(first, last, 270)
    program, extras = ALL[form](q, k)
    with forcing(of("wide")) as launched:
        assert_fuses(program, q, k, v, *extras)
    assert launched


def test_no_softmax():
    check("sigmoid", *operands(40, 300, size=16))


def test_float32():
    check("window", *operands(70, 270, torch.float32, heads=1, value_size=16))


def test_queries_and_values_of_different_types():
    q, k, v = operands(40, 70, torch.float32, heads=1, value_size=16)
    check("dense", q, k, v.half())


@pytest.mark.parametrize("frozen", [(0, 1), (1, 2), (0, 2)])
def test_only_some_gradients(frozen):
    check("causal", *operands(40, 140, heads=1), frozen=frozen)


@pytest.mark.parametrize("most, kv_heads", [(3, 2), (5, 3)], ids=["parts of a head", "whole heads"])
def test_several_launches(most, kv_heads, monkeypatch):
    monkeypatch.setattr(config, "_MOST_ITEMS", most)
    check("causal", *operands(131, 140, heads=kv_heads * (4 - kv_heads), kv_heads=kv_heads, value_size=16))


def test_a_residual_and_huge_rows(monkeypatch):
    monkeypatch.setattr(planning, "pays_to_keep_residual", lambda *_: True)
    q, k, v = operands(70, 140, torch.float16, heads=1)
    q[:, :, 5::31] *= 1000
    check("dense", q, k, v)


def test_an_epilogue(monkeypatch):
    monkeypatch.setattr(planning, "pays_to_absorb", lambda *_: True)
    q, k, v = operands(40, 140, size=272)
    program, extras = ABSORBED["gate"](q, k)
    with forcing(of("wide")) as launched:
        assert_fuses(program, q, k, v, *extras)
    assert launched


@pytest.mark.parametrize("name", READOUTS)
def test_readouts(name):
    assert_trains(with_readout(name), *operands(40, 140, heads=1, value_size=16))


@pytest.mark.parametrize("size", [512, 1024])
def test_decode(size, monkeypatch):
    monkeypatch.setattr(decode_plan, "_MERGED_ELEMENTS", 2048)
    q, k, v = operands(1, 300, heads=4, size=size, value_size=size)
    with forcing(of("decode"), splits=5) as launched:
        assert_fuses(FORMS["window"](q, k)[0], q, k, v)
    assert launched
