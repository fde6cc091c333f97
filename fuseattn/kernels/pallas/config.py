"""How the TPU kernels tile a problem, what that takes of VMEM, and how long it is predicted to take.

No constant here was fitted to a TPU: they are assumptions.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...cost.gpus import Gpu, Tpu
from ...cost.problem import Problem, ceil_div
from ...cost.roofline import ATTAINED_BANDWIDTH, LAUNCH_SECONDS, Estimate, Tile, peak_flops

LANES = 128
SUBLANES = 32  # of the narrowest type that a block holds, which is a mask's byte
_BUFFERS = 2  # the pipeline fetches a step's blocks while the step before it computes
_STEP_SECONDS = 0.35e-6  # of a step of the grid, besides its work
_SOFTMAX_OPERATIONS = 8  # for each score
_LIVE_TILES = {"prefill": 3, "decode": 3, "backward": 5}  # of scores, that the compiler is expected to keep in VMEM
_USUAL_COLUMNS = 2  # a `Problem` does not count the inputs that have a number for each row


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


@dataclass(frozen=True)
class PallasConfig:
    variant: str
    rows: int  # of a tile of scores
    keys: int
    packed: bool = False  # whether the heads of a group share a tile's rows
    splits: int = 1  # of each row's keys

    def vmem_bytes(self, problem: Problem, matrices: int | None = None, columns: int = _USUAL_COLUMNS) -> int:
        """`matrices` and `columns` count the inputs that fill a tile, and those that fill a lane of each row."""
        matrices = problem.score_loads + problem.key_loads * self.packed if matrices is None else matrices
        width = round_up(problem.summed_size, LANES) + round_up(problem.value_size, LANES)
        tile, column = self.rows * self.keys, self.rows * LANES
        # Counted as float32, which float16 operands become.
        blocks = (self.rows + self.keys) * width + matrices * tile + (columns + 1) * column
        sums = (max(self.rows, self.keys) if self.variant == "backward" else self.rows) * width
        results = sums if self.variant == "backward" else 0  # the forward result is as wide as the backward's dO
        return 4 * (_BUFFERS * (blocks + results) + sums + 2 * column + _LIVE_TILES[self.variant] * tile)


def estimate(config: PallasConfig, problem: Problem, tpu: Gpu) -> Estimate:
    assert isinstance(tpu, Tpu)
    packed = problem.group if config.packed else 1
    row_tiles = problem.heads * problem.group // packed * ceil_div(problem.queries * packed, config.rows)
    key_tiles = ceil_div(problem.keys, config.keys)
    edge = (min(config.rows, problem.queries) + config.keys) / 2 * (problem.density < 1)  # a mask's edge crosses tiles
    visited = min(key_tiles, max(1, (problem.keys * problem.density + edge) / config.keys))
    visited = key_tiles if problem.density == 1 else visited

    # A matmul fills the matrix unit in the axis that it sums and in that of its result.
    by_keys, by_values = (round_up(size, tpu.matrix_unit) for size in (problem.summed_size, problem.value_size))
    is_backward = config.variant == "backward"
    passes, depth = (2, 4 * by_keys + 3 * by_values) if is_backward else (1, by_keys + by_values)
    scores = config.rows * config.keys
    matmuls = 2 * scores * depth / peak_flops(problem, tpu)
    vectors = passes * scores * (_SOFTMAX_OPERATIONS + problem.score_operations) / tpu.single_flops
    step_seconds = max(matmuls, vectors) * tpu.multiprocessors + passes * _STEP_SECONDS
    waves = ceil_div(row_tiles * config.splits, tpu.multiprocessors)
    steps = visited if config.splits == 1 else ceil_div(round(visited), config.splits)

    # There is no cache, so each tile of queries reads its keys from HBM, unless they are those of the step before.
    reads = row_tiles / problem.heads * visited / key_tiles if key_tiles > 1 else 1
    hbm_bytes = problem.query_bytes + problem.key_bytes * reads
    if is_backward:  # the kernel for dK and dV reads the queries once for each tile of keys
        hbm_bytes += problem.query_bytes * (visited + 1) + 2 * problem.key_bytes
    if config.splits > 1:
        hbm_bytes += 2 * 4 * row_tiles * config.splits * config.rows * (problem.value_size + LANES)
    # A core has its share of the bandwidth, and the first step's blocks arrive before any work can hide them.
    busy = row_tiles * config.splits / (waves * tpu.multiprocessors)
    first = config.keys * (problem.key_size + problem.value_size) * problem.itemsize * tpu.multiprocessors
    bandwidth = tpu.bandwidth * ATTAINED_BANDWIDTH
    seconds = max(waves * steps * step_seconds, hbm_bytes / bandwidth / busy) + first / bandwidth
    return Estimate(
        config.variant,
        seconds + LAUNCH_SECONDS * (passes + (config.splits > 1)),
        round(hbm_bytes),
        peak_flops(problem, tpu),
        Tile(problem.queries if config.packed else config.rows, config.keys),
        f"tiles of {config.rows} x {config.keys}" + f", {config.splits} splits" * (config.splits > 1),
        sets_schedule_tile=True,
        score_passes=passes,
    )
