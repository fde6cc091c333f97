"""The analysis of an expression that reuses its parts does work in proportion to its nodes, not to its paths."""

import contextlib
import inspect
import math
import sys

import pytest
import torch

import fuseattn
from fuseattn import FallbackWarning
from fuseattn.ir.analysis.masks import find_mask
from fuseattn.ir.analysis.tiles import key_ranges
from fuseattn.ir.build import all_of, any_of, apply, cast, linear, negate, substitute, where
from fuseattn.ir.derivatives import derivative, stop_gradient_at_leaves
from fuseattn.ir.dtypes import DType
from fuseattn.ir.expr import ROW_SUM, SCORE, WEIGHTED, const, index, load, node
from fuseattn.ir.recursion import recursive
from fuseattn.ir.spec import Spec
from fuseattn.ir.text import parse_spec, spec_text
from fuseattn.ir.training import output_factor
from fuseattn.kernels.codegen.captured import Signature
from fuseattn.kernels.codegen.source import Setting, schedule_source, site_source
from fuseattn.report.formulas import formula
from support import assert_declined, assert_fuses, assert_trains, positions, qkv, scores

QUERY, KEY = index("query", 1000), index("key", 1000)
BIAS = load(0, DType.FLOAT32, [KEY])
SIGNATURE = Signature(0, (1, 1))
MEAN = apply("div", WEIGHTED, ROW_SUM)


class TooMuchWork(BaseException):
    """Nothing in the package takes this for a fault of its own, and carries on."""


def calls_made(run, most=math.inf):
    """How many of the package's functions it enters. It is stopped at `most`, so that a failure does not hang."""
    count, package = 0, fuseattn.__path__[0]

    def entered(frame, event, _):
        nonlocal count
        count += frame.f_code.co_filename.startswith(package)
        if count > most:
            raise TooMuchWork

    before = sys.gettrace()
    sys.settrace(entered)
    try:
        run()
    except TooMuchWork:
        pytest.fail(f"more than {most} calls", pytrace=False)
    finally:
        sys.settrace(before)
    return count


@contextlib.contextmanager
def stack_of(frames):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def repeated(step, start, count):
    for n in range(count):
        start = step(start, n)
    return start


def raw(op, *args):
    """As the parser builds it, with no simplification."""
    return node(op, args[-1].dtype, args)


def hiding(keep):
    return where(keep, SCORE, -1e9)


def below(n):
    return apply("le", KEY, apply("add", QUERY, n))


def twice_chosen(keep, n):
    return any_of(all_of(keep, below(n)), all_of(keep, negate(below(-n))))


def folded_float(x, n):
    return apply("sub", apply("abs", x), apply("mul", x, 0.0))


def looked_up_twice(at, n):
    return load(1, DType.INT64, [apply("minimum", at, apply("abs", at))])


SCORES = {
    "conditions": lambda n: hiding(repeated(twice_chosen, below(0), n)),
    "sums of a bias": lambda n: apply("add", SCORE, repeated(lambda x, _: apply("add", x, x), BIAS, n)),
    "sums of the score": lambda n: repeated(lambda x, _: apply("add", x, x), SCORE, n),
    "choices of the score": lambda n: repeated(lambda x, k: raw("where", below(k % 2), x, x), SCORE, n),
    "floats that are whole": lambda n: hiding(apply("le", repeated(folded_float, cast(KEY, DType.FLOAT32), n), 7.0)),
    "integer sums": lambda n: hiding(
        node("le", DType.BOOL, [repeated(lambda x, _: raw("sub", raw("add", x, x), x), KEY, n), QUERY])
    ),
    "look-ups": lambda n: hiding(apply("le", repeated(looked_up_twice, KEY, n), QUERY)),
    "negated terms": lambda n: apply(
        "add",
        SCORE,
        repeated(lambda x, _: raw("mul", *(raw("add", y, raw("mul", x, const(-1.0))) for y in (BIAS, SCORE))), BIAS, n),
    ),
}


def analyse(score):
    """Everything between a spec and the text of its kernels and its report. Returns the length of that text."""
    spec = Spec(score, MEAN, DType.FLOAT32)
    mask = find_mask(score)
    key_ranges(mask)
    derivative(stop_gradient_at_leaves(score), SCORE)
    substitute(score, {QUERY: index("query", 999)})
    sources = [site_source(spec, Setting(SIGNATURE, (64, 64), True, True, hopper=hopper)) for hopper in (False, True)]
    texts = [*(source.text for source in sources), schedule_source(mask, SIGNATURE).text, repr(score), formula(score)]
    assert parse_spec(spec_text(spec)) == spec
    return sum(map(len, texts))


@pytest.mark.parametrize("name", SCORES)
def test_twice_the_depth_is_twice_the_work(name):
    lengths = []
    shallow = calls_made(lambda: lengths.append(analyse(SCORES[name](20))), most=10**6)
    with stack_of(150):
        calls_made(lambda: lengths.append(analyse(SCORES[name](40))), most=2.5 * shallow)
    assert lengths[1] < 2.5 * lengths[0]


def test_the_search_for_masks_takes_a_few_walks_for_each_condition():
    def score(count):
        masked = repeated(lambda x, n: apply("add", x, where(below(-n), 0.0, -math.inf)), SCORE, count)
        return repeated(lambda x, n: apply("add", x, where(below(n + 1), 0.0, 0.5)), masked, count)

    few = calls_made(lambda: find_mask(score(10)))
    calls_made(lambda: find_mask(score(20)), most=4.5 * few)


def test_walks_need_no_stack_for_depth():
    keep = repeated(twice_chosen, below(0), 200)
    total = repeated(lambda x, _: raw("sub", raw("add", x, x), x), KEY, 200)
    power = repeated(lambda x, _: apply("mul", x, x), ROW_SUM, 200)
    with stack_of(100):
        assert negate(negate(keep)) is keep
        assert linear(total) == ({KEY: 1}, 0)
        assert output_factor(Spec(SCORE, apply("mul", MEAN, power), DType.FLOAT32)) is not None


def test_a_deep_call_raises_to_the_caller_that_catches():
    @recursive
    def descend(depth):
        if depth == 100:
            raise KeyError(depth)
        try:
            return descend(depth + 1)
        except KeyError:
            if depth > 3:
                raise
            return depth

    assert descend(0) == 3


def toggled(s, i, j, x, steps):
    keep = repeated(lambda keep, n: torch.where(j == n, ~keep, keep), j <= i, steps)
    return s.masked_fill(~keep, -1e9)


def scanned(s, i, j, x, steps):
    return s + repeated(lambda x, n: (x + x.roll(2**n)) / 2, x, steps)[: len(j)]


def chased(s, i, j, x, steps):
    table = x.argsort()
    return s + x[repeated(lambda at, _: table[at], (i - j).abs(), steps)]


def averaged(s, i, j, x, steps):
    return repeated(lambda s, _: (s + s.sin()) / 2, s, steps)


def with_steps(modify, steps):
    return lambda q, k, v, x: modify(scores(q, k), *positions(q, k), x, steps).softmax(-1) @ v


@pytest.mark.parametrize("modify, steps", [(toggled, 14), (scanned, 16), (chased, 20), (averaged, 60)])
def test_a_program_that_reuses_its_values_fuses(modify, steps):
    args = *qkv(), torch.randn(2**16 + 1)
    shallow = calls_made(lambda: assert_fuses(with_steps(modify, steps // 2), *args), most=10**6)
    torch.compiler.reset()
    calls_made(lambda: assert_fuses(with_steps(modify, steps), *args), most=5 * shallow)


def test_a_deep_score_trains():
    assert_trains(with_steps(averaged, 60), *qkv(), torch.randn(1))


def test_a_mask_that_doubles_with_each_step_is_declined_early():
    def spread(s, i, j, x, steps):
        keep = repeated(lambda keep, n: keep | keep.roll(2**n, 0), x > 2, steps)
        return s.masked_fill(~keep[: len(i)], -1e9)

    with pytest.warns(FallbackWarning, match="past the limit"):
        args = *qkv(), torch.randn(2**16 + 1, 37)
        calls_made(lambda: assert_declined(with_steps(spread, 16), *args, because="past the limit"), most=10**6)
