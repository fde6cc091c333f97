"""Elementwise programs over mixed types, their expressions, and special values to run them on."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import Phase, Verbosity, settings
from hypothesis import strategies as st
from torch import fx

from fuseattn.ir.dtypes import FROM_TORCH, TORCH_DTYPES, DType
from fuseattn.ir.evaluate import Captured, evaluate
from fuseattn.ir.expr import index, load, node
from fuseattn.ir.table import OPS
from fuseattn.passes.index.axes import Axes
from fuseattn.passes.index.builder import ExprBuilder
from fuseattn.passes.index.lowering import Lowering, Slots
from fuseattn.passes.index.maps import Indexer
from fuseattn.passes.trace.probe import probe
from fuseattn.passes.trace.sizes import Sizes

SIDE = 64  # a multiple of any CPU's vectors: torch's kernels round the elements that are left over differently
TYPES = {"f": torch.float32, "h": torch.float16, "b": torch.bfloat16, "i": torch.int32, "l": torch.int64}
TYPES["?"] = torch.bool
# The operands of a case are one of each role, so that the first two hold every pair of numbers.
INPUTS = [(letter, role) for letter in TYPES for role in ("first", "second", "third", "divisor", "scalar")]
_MAGNITUDES = [0.0, 1e-40, 6e-8, 0.1, 0.3, 0.5, 1.0, 1 + 2**-12, 1.5, 2.5, 3.0, 7.0, 41.0, 100.0, 257.0, 65504.0]
_MAGNITUDES += [2.0**24 - 1, 1e9, 1e19, torch.finfo(torch.float32).max, math.inf]
FLOATS = [*_MAGNITUDES, *(-x for x in _MAGNITUDES), math.nan]
_WHOLE = [1, 2, 3, 7, 41, 255, 257, 2049, 2**24 + 1, 2**31 - 1, 2**31, 2**40 + 3, 2**60 + 2**36 + 1, 2**63 - 1]
INTEGERS = [0, *_WHOLE, *(-n for n in _WHOLE), -(2**63)]


def filled_up(special, others):
    count = SIDE - len(special)
    return st.lists(others, min_size=count, max_size=count, unique_by=repr).map(special.__add__)


floats = filled_up(FLOATS, st.floats(width=32) | st.floats(-8, 8, width=32))
integers = filled_up(INTEGERS, st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300))
few_examples = settings(
    max_examples=2, derandomize=True, deadline=None, database=None, phases=[Phase.generate], verbosity=Verbosity.quiet
)


def inputs_from(floats, integers, device):
    tensors = []
    for letter, role in INPUTS:
        dtype = TYPES[letter]
        numbers = torch.tensor(floats if dtype.is_floating_point else integers)
        numbers = numbers % 2 == 1 if dtype is torch.bool else numbers.to(dtype)
        if role == "divisor":  # integers have no result for zero, and the lowest over -1 traps on a CPU
            numbers = numbers.masked_fill((numbers == 0) | (numbers == -1), 5)
        rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        places = {"first": rows, "third": (3 * rows + columns) % SIDE, "scalar": torch.tensor(3)}.get(role, columns)
        tensors.append(numbers[places].contiguous().to(device))
    return tensors


class Case(NamedTuple):
    name: str
    program: Callable
    slots: tuple[int, ...]
    is_exact: bool  # if not, it is a transcendental function, whose last bits are a library's own

    def eager(self, inputs):
        return self.program(*(inputs[slot] for slot in self.slots))


CASES = []
ROLES = ("first", "second", "third")


def add_cases(name, program, signatures, roles=ROLES, is_exact=True):
    for signature in signatures.split():
        slots = tuple(map(INPUTS.index, zip(signature, roles, strict=False)))
        CASES.append(Case(f"{name}:{signature}", program, slots, is_exact))


def called(function, *args, **kwargs):
    return lambda *tensors: function(*tensors, *args, **kwargs)


def in_place(name):
    return lambda x, *others: getattr(x.clone(), name)(*others)


def arange_like(x, start, step):
    return torch.arange(start, start + step * (SIDE - 0.5), step, dtype=x.dtype, device=x.device).expand_as(x)


def buckets(x):
    distances = torch.arange(SIDE * SIDE, device=x.device).view(x.shape) + 1
    return ((distances.float() / 16).log() / math.log(8) * 16).long()


REALS, NUMBERS, ANY = "f h b", "f h b i l", "f h b i l ?"
REAL_PAIRS, WHOLE_PAIRS = "ff hh bb hb bf bl if", "ii ll il"
PAIRS = f"{REAL_PAIRS} {WHOLE_PAIRS} ?? ?h i?"
DIVISOR = ("first", "divisor")

for name in ("add", "mul", "div", "maximum", "minimum", "eq", "lt", "le"):
    add_cases(name, getattr(torch, name), PAIRS)
for name in ("ne", "gt", "ge", "max", "min", "logical_and", "logical_or", "logical_xor"):
    add_cases(name, getattr(torch, name), "ff bl ??")
for name in ("sub", "rsub", "clamp_min", "clamp_max"):
    add_cases(name, getattr(torch, name), f"{REAL_PAIRS} {WHOLE_PAIRS}")
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    add_cases(name, getattr(torch, name), f"{WHOLE_PAIRS} ?? ?i")
for name in ("floor_divide", "remainder", "fmod"):
    add_cases(name, getattr(torch, name), WHOLE_PAIRS, DIVISOR)
    add_cases(f"{name}_", in_place(f"{name}_"), "ii il", DIVISOR)
    add_cases(f"{name} -7", called(getattr(torch, name), -7), "i l")
for mode in ("floor", "trunc"):
    add_cases(f"div {mode}", called(torch.div, rounding_mode=mode), WHOLE_PAIRS, DIVISOR)
for name in ("add_", "sub_", "mul_", "div_", "lt_", "clamp_min_"):
    add_cases(name, in_place(name), "bf hb bl")
for name in ("add", "sub", "rsub", "mul", "div", "lt", "eq", "clamp_min"):
    add_cases(f"{name} 0.1", called(getattr(torch, name), 0.1), "f h b l")
    add_cases(f"{name} 257", called(getattr(torch, name), 257), "f b i")
for name in ("add", "mul", "div", "lt"):
    function = getattr(torch, name)
    add_cases(f"{name} by a 0-d tensor", function, "bf", ("first", "scalar"))
    add_cases(f"{name} of a 0-d tensor", function, "fb", ("scalar", "first"))
    add_cases(f"{name} by a constant", lambda x, f=function: f(x, torch.full_like(x, 41)), "f b")
    add_cases(f"{name} by a host tensor", lambda x, f=function: f(x, torch.tensor(0.3)), "f b")
for divisor in (0.3, 1e-3, 41):
    add_cases(f"div {divisor}", called(torch.div, divisor), "f")
for alpha in (0.1, -3):
    add_cases(f"add alpha={alpha}", called(torch.add, alpha=alpha), "ff hh bb f?")
    add_cases(f"sub alpha={alpha}", called(torch.sub, alpha=alpha), "ff bb")
for alpha in (False, True):
    add_cases(f"add alpha={alpha}", called(torch.add, alpha=alpha), "??")
add_cases("add alpha=3", called(torch.add, alpha=3), "ii ll")
add_cases("rsub alpha=3", called(torch.rsub, alpha=3), "ff ii")
add_cases("product and sum", lambda x, y, z: x * y + z, "fff hhh bbb iii")
add_cases("difference of products", lambda x, y: x * 0.1 - y * 0.1, "ff bb ll")
add_cases("quotient and sum", lambda x, y: x / 7 + y, "ff")
add_cases("lerp", torch.lerp, "fff hhh bbb")
for weight in (0.1, 0.7, 1):
    add_cases(f"lerp {weight}", called(torch.lerp, weight), "ff bb")
for value in (1, 0.3):
    add_cases(f"addcmul value={value}", called(torch.addcmul, value=value), "fff bbb hfb")
add_cases("addcmul value=3", called(torch.addcmul, value=3), "iil")
add_cases("addcmul_", in_place("addcmul_"), "bff")
add_cases("clamp", torch.clamp, "fff bfl iil")
add_cases("clamp numbers", called(torch.clamp, -0.3, 41), NUMBERS)
add_cases("hardtanh", called(F.hardtanh, -0.3, 2.0), REALS)
add_cases("where", torch.where, "?ff ?hb ?bl ?il ???")
add_cases("masked_fill", called(torch.masked_fill, 0.1), "f? h? b? l? ??")
add_cases("copy_", in_place("copy_"), "bf il ?f f?")
for name in ("abs", "neg", "relu", "reciprocal", "nan_to_num"):
    add_cases(name, getattr(torch, name), NUMBERS)
for name in ("sign", "sgn", "logical_not", "isnan", "isinf", "isposinf", "isneginf", "isfinite"):
    add_cases(name, getattr(torch, name), "f h l ?")
for name in ("floor", "ceil", "round", "trunc"):
    add_cases(name, getattr(torch, name), REALS)
add_cases("nan_to_num numbers", called(torch.nan_to_num, 0.1, 7.0, -1e9), REALS)
add_cases("leaky_relu", called(F.leaky_relu, 0.3), REALS)
add_cases("bitwise_not", torch.bitwise_not, "i l ?")
for name in ("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift"):
    add_cases(name, lambda x, name=name: getattr(x, name)(5), "i l")
for letter, dtype in TYPES.items():
    add_cases(f"to {dtype}", called(torch.Tensor.to, dtype), ANY.replace(letter, ""))
add_cases("NaN is not in range", lambda x: ~(x.clamp(0, 5) <= 5) | ~(x.abs() >= 0), "f b")
add_cases("NaN as an integer", lambda x: x.clamp(1, 5).long() >= 1, "f")
for start, step in ((0, 1), (-3, 0.25)):
    add_cases(f"arange {start} by {step}", called(arange_like, start, step), REALS)
for start, step in ((0, 0.1), (1, 0.3), (2047, 3)):
    add_cases(f"rounded arange {start} by {step}", called(arange_like, start, step), REALS)
add_cases("divided on the host", lambda x: (torch.arange(SIDE * SIDE).view(x.shape) / 41).to(x.device), "f")
add_cases("logarithmic buckets", buckets, "l")
for exponent in (1, 2, -1):
    add_cases(f"pow {exponent}", called(torch.pow, exponent), "f b")
add_cases("pow 3", called(torch.pow, 3), "f i l")
add_cases("pow -2", called(torch.pow, -2), "f")
add_cases("root of a square", lambda x: (x.float().clamp(-2000, 2000).round() ** 2).sqrt(), "f l")

add_inexact = functools.partial(add_cases, is_exact=False)
for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"):
    add_inexact(name, getattr(torch, name), "f b l")
for name in ("sigmoid", "tanh", "atan", "sin", "cos"):
    add_inexact(name, getattr(torch, name), "f h")
add_inexact("erf", torch.erf, "f l")  # for 16 bits, a CPU has a coarser formula
for function in (F.elu, F.selu, F.silu, F.softplus, F.logsigmoid):
    add_inexact(function.__name__, function, "f b")
for exponent in (0, 3, -2, 0.5, -0.5, 0.3):
    add_inexact(f"power {exponent}", called(torch.pow, exponent), REALS)
add_inexact("pow", torch.pow, "ff bb hf")
add_inexact("pow_", in_place("pow_"), "bf hb")
add_inexact("pow by a constant", lambda x: x ** torch.full_like(x, 0.5), "f")
add_inexact("pow of 0.3", lambda x: 0.3**x, "f b")


def _run(number, *args):
    return CASES[number].program(*args)


@functools.cache
def lifted(case, device):
    """The case's expression, whose loads read the slots of `INPUTS`. None if its result is left to torch."""
    graph = fx.Graph()
    graph.output(graph.call_function(_run, (CASES.index(case), *(graph.placeholder(f"x{n}") for n in case.slots))))
    roles = [INPUTS[slot] for slot in case.slots]
    examples = [torch.empty([SIDE] * 2 * (role != "scalar"), dtype=TYPES[x], device=device) for x, role in roles]
    values = probe(fx.GraphModule(torch.nn.Module(), graph), examples).values
    indexer = Indexer(Sizes(None))
    query, key = indexer.axis("query", SIDE), indexer.axis("key", SIDE)
    result = next(value for value in reversed(values) if value.escapes)
    expr = ExprBuilder(indexer, key, query.variables).build(result, (query, key))
    given = dict(zip(case.slots, (value for value in values if value.name == "input"), strict=True))
    slots = Slots([given.get(slot) for slot in range(len(INPUTS))])
    lowered = Lowering(indexer.sizes, Axes((), (), (), query.variables, key.variables, (), ()), slots)(expr)
    return lowered if len(slots.tensors) == len(INPUTS) else None


def lifted_cases(cases, device):
    found = {case: lifted(case, device) for case in cases}
    loaded = [case.name for case, expr in found.items() if expr is None]
    assert all(device == "cpu" and name.startswith("rounded arange") for name in loaded), loaded
    return {case: expr for case, expr in found.items() if expr is not None}


def element(letter, role):
    positions = [] if role == "scalar" else [index("query", SIDE), index("key", SIDE)]
    return load(INPUTS.index((letter, role)), FROM_TORCH[TYPES[letter]], positions)


def evaluated(expr, inputs):
    positions = torch.arange(SIDE, device=inputs[0].device)
    leaves = {"query": positions[:, None], "key": positions[None]}
    return evaluate(expr, leaves, Captured(inputs), positions.device).expand(SIDE, SIDE)


def table_rows():
    """Each row of the table on each kind of number that it takes, with no simplification."""
    found = {}
    for row, number in itertools.product(OPS.values(), "fl"):
        letters = row.takes.translate(str.maketrans({"n": number, "i": "l", "b": "?"}))
        roles = DIVISOR if row.name in ("floor_divide", "remainder") else ROLES
        args = tuple(map(element, letters, roles))
        dtype = DType.BOOL if row.predicate else args[-1].dtype
        if row.name == "cast":
            dtype = DType.INT64 if dtype.is_float else DType.FLOAT32
        slots = tuple(arg.value for arg in args)
        program = called(torch.Tensor.to, TORCH_DTYPES[dtype]) if row.name == "cast" else row.evaluate
        found[node(row.name, dtype, args)] = Case(f"row {row.name}:{letters}", program, slots, not row.costly)
    return {case: expr for expr, case in found.items()}


def mismatch(case, got, inputs, ignored=None):
    """A line about where `got` is not eager's result, if it is not. The sign of a zero does not count."""
    want = case.eager(inputs)
    limits, want = want.dtype.is_floating_point and torch.finfo(want.dtype), want.to(got.dtype)
    same = (got == want) | (got.isnan() & want.isnan())
    if not case.is_exact:
        ulps, flushed = 8 if limits.bits == 32 else 1, torch.finfo(torch.float32).tiny
        same |= torch.isclose(got, want, rtol=ulps * limits.eps, atol=limits.tiny * limits.eps + flushed)
    wrong = (~same if ignored is None else ~same & ~ignored).nonzero().tolist()
    if not wrong:
        return None
    at = tuple(wrong[len(wrong) // 2])
    operands = [inputs[slot].expand(SIDE, SIDE)[at].item() for slot in case.slots]
    return f"{case.name}: {len(wrong)} differ, such as {got[at].item()} for {want[at].item()} from {operands}"


def assert_none(mismatches):
    lines = list(filter(None, mismatches))
    assert not lines, "\n".join(["", *lines])
