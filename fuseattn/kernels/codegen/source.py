"""The source of the functions that specialise the kernels to a site."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...cost.problem import power_of_two
from ...ir.analysis.bodies import body_of, hopper_bodies
from ...ir.analysis.masks import Mask, find_mask
from ...ir.analysis.rows import ScaledBlocks, as_scaled_blocks, as_stored, pieces, tile_loads
from ...ir.analysis.scores import (
    is_proportional,
)
from ...ir.analysis.tiles import RowBounds, key_ranges
from ...ir.build import all_of
from ...ir.dtypes import DType
from ...ir.expr import TRUE, Expr, const, joined_by, walk
from ...ir.residual import residual_shift
from ...ir.spec import Spec
from ...ir.training import is_core
from .captured import Signature
from .contract import ForwardFacts, OperandFacts, ScheduleFacts, Source
from .printer import SHARED_KEYS, Printer, held_type

MAX_KEY_VECTORS = 2  # that the Hopper kernel holds in shared memory
_SHARED_KEY_LINES = (
    *(f"{key} = key_bits.shared_key(first_key, captured[1], {n})" for n, key in enumerate(SHARED_KEYS)),
    "tile_key = tl.minimum(first_key, captured[1] - 1)",
)


@dataclass(frozen=True)
class Setting:
    """What the generated code depends on, besides the spec."""

    signature: Signature  # if the score has a `distance_function`, the last tensor is its table
    head_sizes: tuple[int, int]  # of K and of V
    half: bool  # with 16-bit operands, the code may use approximate functions
    needs_bounds_check: bool = False  # whether a tile can reach past the end
    staged: Expr | None = None  # a load that the kernel fetches tile by tile
    hopper: bool = False  # that kernel computes `key_vectors` once for all its rows, and holds ranges of keys as bits
    value_dtype: DType = DType.FLOAT32
    gathers: bool = False  # whether a Hopper kernel's loader takes K and V as addresses and scales
    # The FP8 kernel multiplies the dot products by the first, and the weights by two to the second.
    row_scale: Expr | None = None
    key_ratio: Expr | None = None


class _Part(NamedTuple):
    text: str
    facts: dict[str, Any]  # some fields of `ForwardFacts`


@functools.lru_cache(maxsize=1024)
def site_source(spec: Spec, setting: Setting) -> Source[ForwardFacts]:
    parts = [part(spec, setting) for part in (_scores, _ranges, _operands, _results, _prefetches)]
    facts = {name: fact for part in parts for name, fact in part.facts.items()}
    return Source("\n\n".join(part.text for part in parts if part.text), ForwardFacts(**facts))


def _scores(spec: Spec, setting: Setting) -> _Part:
    signature, half, staged = setting.signature, setting.half, setting.staged
    table_slot = len(signature.ranks) - 1
    if setting.hopper:
        masked, full, decided, found = hopper_bodies(spec, setting.needs_bounds_check, table_slot)
    else:
        masked, full = (body_of(spec, x, half, setting.needs_bounds_check, table_slot) for x in (True, False))
        decided, found = [], []
    bodies = {"masked": masked.score, "unmasked": full.score}
    facts: dict[str, Any] = {"masked_scale": masked.scale, "unmasked_scale": full.scale}
    conditions = [] if spec.dropout_mask is None else [spec.dropout_mask]
    ratios = [] if setting.key_ratio is None else [setting.key_ratio]
    vectors = [*ratios, *found][:MAX_KEY_VECTORS]
    given = {vector: f"tile.key_vectors[{n}]" for n, vector in enumerate(vectors)}
    given |= {staged: "tile.staged"} if staged else {}
    functions = []
    for name, body in bodies.items():
        printer = Printer(
            signature, half, given, in_range=["key"] * (name == "unmasked" or not setting.needs_bounds_check)
        )
        if setting.hopper:
            printer.name_as_bits(body, decided if name == "masked" else [])
        result = printer.name(body)
        if "score" not in body.reads:
            result = f"tl.where(tile.dots == tile.dots, {result}, {result})"
        functions.append(printer.function(name, "tile, at, query, key", result))
    functions += [dropout_function(condition, setting, given) for condition in conditions]
    functions += words_functions(decided, signature) if decided else []
    functions += [vectors_function("key", vectors, signature)] if vectors else []
    functions += [staged_offset_function(staged, signature)] if staged else []
    unmasked = walk(bodies["unmasked"], *conditions, *ratios)
    if setting.row_scale is not None:
        printer = Printer(signature)
        functions.append(printer.function("row_scale", "at, query", printer.name(setting.row_scale)))
        is_positive = setting.row_scale.is_const and 2**-8 < setting.row_scale.number < 2**8
        facts |= {f"{name}_proportional": is_positive and is_proportional(body) for name, body in bodies.items()}
        facts["scales_weights"] = bool(ratios)
    facts |= {
        "has_dropout": bool(conditions),
        "has_words": bool(decided),
        "vector_count": len(vectors),
        "vectors_read_group": any("group" in vector.reads for vector in vectors),
        "vector_types": tuple(map(type_name, vectors)),
        "unmasked_reads_vectors": any(vector in unmasked for vector in vectors),
        "unmasked_reads_staged": staged in walk(bodies["unmasked"]),
        "half": half,
        "has_softmax": spec.has_softmax,
    }
    return _Part("\n\n".join(functions), facts)


def words_functions(conditions: list[Expr], signature: Signature) -> list[str]:
    """`word_loads` and `words`. They are apart so that a kernel need not wait for the loads."""

    def printed(given: dict[Expr, str]) -> tuple[Printer, str]:
        printer = Printer(signature, given=given)
        printer.lines += _SHARED_KEY_LINES
        words = "".join(f"query * 0 | {printer.word(x, 'key_bits.own_first_key(first_key)')}, " for x in conditions)
        return printer, f"({words})"

    loads, loading = printed({})[0].loads(), Printer(signature)
    loading.lines += _SHARED_KEY_LINES
    loaded = "".join(f"{loading.name(load)}, " for load in loads)
    deciding, words = printed({load: f"loaded[{n}]" for n, load in enumerate(loads)})
    return [
        loading.function("word_loads", "at, query, first_key", f"({loaded})"),
        deciding.function("words", "at, query, first_key, loaded", words),
    ]


def dropout_function(condition: Expr, setting: Setting, given: dict[Expr, str]) -> str:
    vectors = {expr: text for expr, text in given.items() if expr is not setting.staged}
    printer = Printer(setting.signature, given=vectors, in_range=["key"] * (not setting.needs_bounds_check))
    return printer.function("dropout_mask", "tile, at, query, key", printer.name(condition))


def vectors_function(axis: str, vectors: list[Expr], signature: Signature) -> str:
    printer = Printer(signature, in_range=["key"])
    results = "".join(f"{printer.name(vector)}.to({held_type(vector)}), " for vector in vectors)
    return printer.function(f"{axis}_vectors", f"at, {axis}", f"({results})")


def staged_offset_function(staged: Expr, signature: Signature) -> str:
    printer = Printer(signature)
    offsets = printer.offsets(staged, lambda at: not at.reads & {"query", "key"})
    return printer.function("staged_offset", "at", " + ".join(["at.batch.to(tl.int64) * 0", *offsets]))


def type_name(expr: Expr) -> str:
    return "fp32" if expr.dtype.is_float else "int64" if expr.dtype is DType.INT64 else "int32"


def _ranges(spec: Spec, setting: Setting) -> _Part:
    return _Part(ranges_function(spec.score, setting.signature), {})


def ranges_function(score: Expr, signature: Signature) -> str:
    ranges, printer = key_ranges(find_mask(score)), Printer(signature)
    ends = ", ".join(f"(zero + {printer.name(end)}).to(tl.int32)" for end in (*ranges.visit, *ranges.full))
    printer.lines.append("zero = first_query * 0")
    return printer.function("key_ranges", "at, first_query, last_query", ends)


def _operands(spec: Spec, setting: Setting) -> _Part:
    """A function for each operand that the kernel computes. It gives the row in pieces, whose width is a fact."""
    functions, facts = [], dict[str, Any](latent=spec.latent)
    key_size, value_size = setting.head_sizes
    for name, row, size in zip("qkv", spec.operands, (key_size, key_size, value_size), strict=True):
        if row is None:
            continue
        printer = Printer(setting.signature, setting.half, in_range=["key", "feature"])
        if name != "q" and setting.gathers and spec.latent and (blocks := as_scaled_blocks(row, size)):
            functions += _scaled_blocks(name, blocks, setting.signature)
            continue
        if name != "q" and setting.gathers and (stored := as_stored(row)):
            scaling = Printer(setting.signature, in_range=["key"])
            functions.append(printer.function(name, "at, key, feature", printer.pointer(stored[0])))
            functions.append(scaling.function(f"{name}_scale", "at, key", scaling.name(stored[1])))
            continue
        if name != "q" and not spec.latent and (quantized := _quantized(row, size, setting, is_values=name == "v")):
            (load, scale), scaling = quantized, Printer(setting.signature, in_range=["key"])
            functions.append(scaling.function(f"{name}_scale", "at, key", scaling.name(scale)))
            facts[f"{name}_scaled"] = "each key" if "key" in scale.reads else "once"
            # The tensor cores take float16 at a quarter of the conversions, where its range is enough.
            facts[f"{name}_in_float16"] = load.dtype.is_float and (name == "k" or "key" not in scale.reads)
            is_direct = facts[f"{name}_in_float16"] or load.dtype.is_int  # FP8 reaches bfloat16 faster as float32
            facts[f"{name}_piece"] = size
            results = [f"tl.load({printer.pointer(load)})" if is_direct else printer.name(load)]
        else:
            facts[f"{name}_piece"], results = _in_pieces(printer, row, size)
        position = "query" if name == "q" else "key"
        functions.append(printer.function(name, f"at, {position}, feature", f"({', '.join(results)},)"))
    return _Part("\n\n".join(functions), facts)


def _scaled_blocks(name: str, blocks: ScaledBlocks, signature: Signature) -> list[str]:
    """For the latent kernel's loaders."""
    locating, scaling, warming = (Printer(signature, in_range=["key", "feature"]) for _ in range(3))
    for lookup in _direct_loads(*blocks.load.args):
        if "key" in lookup.reads and "feature" not in lookup.reads:
            warming.lines.append(f"helpers.prefetch({warming.pointer(lookup)}, 2)")
    scales = "".join(f"{scaling.name(scale)}, " for scale in blocks.scales)
    return [
        locating.function(name, "at, key, feature", locating.pointer(blocks.load)),
        scaling.function(f"{name}_scales", "at, key", f"({scales})"),
        warming.function(f"prefetch_{name}_lookups", "at, key", "key"),
    ]


def _direct_loads(*roots: Expr) -> list[Expr]:
    """Those whose position needs no other load."""
    return [expr for expr in walk(*roots) if expr.op == "load" and not any("load" in at.reads for at in expr.args)]


def _in_pieces(printer: Printer, row: Expr, size: int) -> tuple[int, list[str]]:
    if found := pieces(row, size):
        return size // len(found), list(map(printer.name, found))
    printer.lines += [f"in_head = feature < {size}", f"feature = tl.minimum(feature, {size - 1})"]
    return power_of_two(size), [f"tl.where(in_head, {printer.name(row)}, 0.0)"]


@functools.lru_cache(maxsize=1024)
def operand_source(
    row: Expr | None, scale: Expr | None, which: int, size: int, signature: Signature
) -> Source[OperandFacts]:
    """For a kernel that reads one operand alone, and perhaps a scale for each of its keys."""
    functions, piece = [], 0
    if row is not None:
        printer = Printer(signature, True, in_range=["query", "key", "feature"])
        piece, results = _in_pieces(printer, row, size)
        position = "key" if which else "query"
        functions.append(printer.function("row", f"at, {position}, feature", f"({', '.join(results)},)"))
    if scale is not None:
        printer = Printer(signature, in_range=["key"])
        functions.append(printer.function("scale", "at, key", printer.name(scale)))
    return Source("\n\n".join(functions), OperandFacts(piece, is_scaled=scale is not None))


def _quantized(row: Expr, size: int, setting: Setting, is_values: bool) -> tuple[Expr, Expr] | None:
    """8-bit numbers that can enter the matmul as they are, and the scale to apply on its other side."""
    found = as_stored(row) if setting.half and size == power_of_two(size) else None
    if not found or not found[0].dtype.is_byte:
        return None
    # In float16, a weight times a small scale would underflow.
    fits = setting.value_dtype is DType.BFLOAT16 or (setting.value_dtype.is_half and "key" not in found[1].reads)
    return found if fits or not is_values else None


def _results(spec: Spec, setting: Setting) -> _Part:
    printer = Printer(setting.signature, approximate=setting.half and spec.dtype.is_half)
    output = printer.function("output", "weighted, row_max, row_sum, at, query, feature", printer.name(spec.output))
    printer = Printer(setting.signature)
    results = "".join(f"{printer.name(expr)}, " for expr in spec.row_outputs) or "row_sum,"
    rows = printer.function("row_outputs", "row_max, row_sum, at, query", f"({results})")
    facts = {"has_row_outputs": bool(spec.row_outputs), "residual_shift": residual_shift(spec), "trains": is_core(spec)}
    return _Part(f"{output}\n\n{rows}", facts)


def _prefetches(spec: Spec, setting: Setting) -> _Part:
    """For a kernel that knows its next queries ahead of time. Each function asks for what they will load."""
    direct = _direct_loads(spec.score, spec.dropout_mask or spec.score)
    wanted = {
        "rows": [load for load in direct if load.reads & {"query", "key"} == {"query"}],
        "queries": tile_loads(spec.operands[0]) if spec.operands[0] else [],
        "results": tile_loads(spec.output),
    }
    functions = []
    for name, loads in wanted.items():
        printer = Printer(setting.signature)
        for load in loads:
            printer.lines.append(f"helpers.prefetch({printer.pointer(load)}, {1 + ('feature' in load.reads)})")
        functions += [printer.function(f"prefetch_{name}", "at, query, feature", "query")] * bool(loads)
    return _Part("\n\n".join(functions), {f"prefetches_{name}": bool(loads) for name, loads in wanted.items()})


@functools.lru_cache(maxsize=1024)
def schedule_source(mask: Mask, signature: Signature) -> Source[ScheduleFacts]:
    bounds = RowBounds(scan=True)
    printer = Printer(signature)
    ever, always, all_visible = bounds.of(mask.keep)[1], bounds.of(mask.full)[0], bounds.of(mask.keep)[0]
    results = ", ".join(f"(key >= 0) & {printer.name(condition)}" for condition in (ever, always, all_visible))
    columns = printer.function("classify", "at, first_query, last_query, query, key", results)
    printer = Printer(signature)
    anchor = f"(key >= 0) & {printer.name(mask.anchor or const(True))}"
    functions = [columns, printer.function("anchor", "at, query, key", anchor)]
    scans = _scans_tiles(ever, always, all_visible)
    cheap = all_of(*(part for part in joined_by("logical_and", ever) if not _scans_tiles(part))) if scans else TRUE
    if cheap is not TRUE:
        printer = Printer(signature)
        result = f"(key >= 0) & {printer.name(cheap)}"
        functions.append(printer.function("may_see", "at, first_query, last_query, query, key", result))
    return Source("\n\n".join(functions), ScheduleFacts(mask.anchor is not None, scans, screens=cheap is not TRUE))


def _scans_tiles(*bounds: Expr) -> bool:
    return any(expr.op.startswith("tile_") and "key" in expr.reads for expr in walk(*bounds))


@functools.lru_cache(maxsize=1024)
def table_source(function: Expr, signature: Signature) -> Source[None]:
    """`entry(at, query, key)` gives a function of their distance."""
    printer = Printer(signature, in_range=["key"])
    return Source(printer.function("entry", "at, query, key", printer.name(function)), None)
