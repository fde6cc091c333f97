"""Predicts a forward kernel's time from what its family says of it.

The constants are shares of a GPU's nominal rates, fitted to timings on an H100.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .gpus import Gpu
from .problem import Problem, ceil_div
from .steps import L2_SPEEDUP, MEMORY_LATENCY

LAUNCH_SECONDS = 2e-6
ATTAINED_BANDWIDTH = 0.92
ASSUMED_DENSITY = 0.6  # of a mask that depends on data, though one row may still visit every key
DOCUMENTS_DENSITY = 0.2  # only the Hopper kernel is planned for it, since on long documents the others would lose most


class Tile(NamedTuple):
    queries: int
    keys: int


@dataclass(frozen=True)
class Estimate:
    """All that the pass and the report learn of a family's configuration."""

    variant: str  # "prefill", "decode" or "backward"
    seconds: float
    hbm_bytes: int
    peak_flops: float  # the GPU's nominal rate for the instructions that it uses
    tile: Tile  # of one head's scores
    summary: str  # of the configuration, for the report
    sets_schedule_tile: bool = False  # whether a schedule should have its very tile, which may not divide the usual one
    repeats_key_work: bool = False  # whether it would compute K and V anew for each tile of queries
    has_plain_softmax: bool = True  # whether it makes no lazy walk, and takes no cubic for an exponential
    score_passes: int = 1  # how often its kernels compute each score
    score_crossings: int = 0  # how often they write or read one in HBM
    correction: float = 1.0  # the measured time of the pass's arithmetic over `seconds`, which need only rank plans


@dataclass(frozen=True)
class Execution:
    """How a forward kernel divides a problem, and how long the parts take on one multiprocessor."""

    variant: str
    rows: int  # of a tile of scores: queries, times `packed` heads
    keys: int
    step_seconds: float  # of arithmetic, for a tile of scores
    item_seconds: float  # besides, for a tile of queries: to start, to apply its mask and to store its result
    tiles_in_flight: int  # of K and V, for each program
    occupancy: int  # the programs that a multiprocessor can hold
    packed: int = 1
    packed_queries: int = 1  # of one head, that lie together in a tile
    splits: int = 1  # of each row's keys
    stream_k: bool = False  # whether the sequences share the programs, by their lengths
    persistent: int = 0  # if programs go from tile to tile, their number on each multiprocessor
    edge_keys: float | None = None  # that a row visits under a mask's edges but does not see, where that is known
    assumed_density: float = ASSUMED_DENSITY
    l2_speedup: float = L2_SPEEDUP  # that its loads attain
    key_itemsize: int | None = None  # of K and V as the kernel reads them, if not the problem's


def roofline(run: Execution, problem: Problem, gpu: Gpu) -> Estimate:
    queries = ceil_div(problem.queries, run.packed_queries) * run.packed_queries
    row_tiles = problem.heads * (problem.group // run.packed) * ceil_div(queries * run.packed, run.rows)
    programs, resident = row_tiles * run.splits, max(1, run.persistent)
    longest = ceil_div(ceil_div(problem.keys, run.keys), run.splits)
    steps = float(longest)
    density = problem.density * (run.assumed_density if problem.masked_by_data else 1)
    if density < 1:  # a mask's edge crosses tiles, the more so the larger they are
        edge_keys = run.edge_keys or (min(run.rows / run.packed, problem.queries) + run.keys) / 2
        visited = problem.keys * density + edge_keys
        steps = min(steps, max(1, visited / run.keys / run.splits))
    if run.stream_k:
        longest = round(steps)
    elif not problem.masked_by_data:
        longest = min(longest, round(2 * steps))

    # The busiest multiprocessor sets the time. With equal programs, a last partial wave costs as much as a full one.
    waves = max(1, programs / gpu.multiprocessors) if density < 1 else ceil_div(programs, gpu.multiprocessors)
    waves = max(waves, resident)
    busiest = max(waves * steps, longest * resident)
    arithmetic = busiest * run.step_seconds + waves * run.item_seconds

    bandwidth = gpu.bandwidth * ATTAINED_BANDWIDTH
    tile_bytes = run.keys * (problem.key_size + problem.value_size) * (run.key_itemsize or problem.itemsize)
    partial_bytes = programs * min(run.rows, problem.queries * run.packed) * problem.value_size * 4 * (run.splits > 1)
    key_bytes = _key_traffic(run, problem, gpu)
    from_hbm = (problem.query_bytes + key_bytes * (density if run.variant == "decode" else 1)) / bandwidth
    from_l2 = (busiest + waves * (not run.persistent)) * tile_bytes / (bandwidth * run.l2_speedup / gpu.multiprocessors)
    # With few programs resident, the loads in flight and their latency set the rate.
    rounds = max(1, programs / gpu.multiprocessors / run.occupancy)
    memory = max(from_hbm, from_l2, rounds * (steps / run.tiles_in_flight + 1) * MEMORY_LATENCY)

    seconds = LAUNCH_SECONDS + max(arithmetic, memory) + 0.02 * min(arithmetic, memory)
    if run.splits > 1 or run.stream_k:
        seconds += LAUNCH_SECONDS + 2 * partial_bytes / bandwidth
    spilled = 2 * partial_bytes if partial_bytes > gpu.l2_bytes // 2 else 0
    seen = min(1, problem.density + (problem.queries - 1) / problem.keys)  # as by a window that slides with the queries
    return Estimate(
        run.variant,
        seconds,
        hbm_bytes=problem.query_bytes + round(key_bytes * seen) + spilled,
        peak_flops=peak_flops(problem, gpu),
        tile=Tile(max(1, run.rows // run.packed), run.keys),
        summary=f"tiles of {run.rows} x {run.keys}",
        repeats_key_work=run.variant == "prefill",
    )


def peak_flops(problem: Problem, gpu: Gpu) -> float:
    """A float32 matmul takes six passes over bfloat16 pieces."""
    return gpu.half_flops if problem.itemsize == 2 else gpu.half_flops / 6


def _key_traffic(run: Execution, problem: Problem, gpu: Gpu) -> int:
    """Keys are read once if they stay in the L2 cache, and otherwise once by each wave that passes over them."""
    if problem.key_bytes // problem.heads <= gpu.l2_bytes // 2:
        return problem.key_bytes
    passes = ceil_div(problem.group * problem.queries, run.rows * gpu.multiprocessors)
    return round(problem.key_bytes * max(1, passes * problem.density))
