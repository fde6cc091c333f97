"""Whether the kernels beat Inductor, which stores the scores between library matmuls.

That is the faster way where a score's matmuls take longer than its trips to memory: with wide heads, in TF32, or with
fewer keys or queries than features. The constants are fitted to timings on an H200.
"""

from __future__ import annotations

from dataclasses import replace

from .gpus import Gpu
from .problem import Problem, ceil_div
from .roofline import ASSUMED_DENSITY, DOCUMENTS_DENSITY, Estimate
from .steps import overlapped

_GIB = 2**30
_MOST_TRANSIENT, _MOST_SAVED = 4 * _GIB, 16 * _GIB  # bytes of scores: at one site, and at all of a model's
_LEAST_SITES = 32  # of a model, since a graph may be only one of its layers
_TOLERATED_LOSS = 1.04  # since fusing still saves memory
_HOST_SECONDS = 30e-6  # that Inductor takes to launch two matmuls and a softmax
_OVERLAP = 1.5
_PADDED_DENSITY = 0.8
# Traffic is counted as the time of so many transfers at the nominal bandwidth.
_OURS_FORWARD, _OURS_BACKWARD = 0.8, 4.0  # of the operands and the result
_MATMULS, _MISALIGNED_MATMULS = 1.2, 2.6  # of those, and of the scores written and read
_SOFTMAX, _SOFTMAX_IN_TRAINING = 2.3, 5.9  # of the scores
_HALF_RATE, _TF32_RATE, _SINGLE_RATE = 0.82, 0.37, 0.7  # cuBLAS's shares: of the 16-bit rate twice, then of float32's
_LEAST_HEAD_SECONDS = 0.7e-6  # of a multiprocessor, for the two matmuls of one head, however small
_LAUNCHES_SECONDS = 6e-6  # of two matmuls and what lies between them


def most_stored_scores(problem: Problem, trains: bool, sites: int) -> int:
    """Beyond so many at one site of a graph, the memory counts for more than the time."""
    return (_MOST_SAVED // max(sites, _LEAST_SITES) if trains else _MOST_TRANSIENT) // problem.itemsize


def with_likely_density(problem: Problem) -> Problem:
    """The backward families take a mask that depends on data to hide nothing."""
    if not problem.masked_by_data:
        return problem
    by_rows = DOCUMENTS_DENSITY if problem.packs_documents else ASSUMED_DENSITY
    share = by_rows if problem.rows_masked_by_data else _PADDED_DENSITY
    return replace(problem, density=problem.density * share, masked_by_data=False)


def fused_seconds(problem: Problem, forward: Estimate, backward: Estimate | None, gpu: Gpu) -> float:
    transfer = (problem.query_bytes + problem.key_bytes) / gpu.bandwidth
    # A forward kernel that stores no scores has all of its traffic in its estimate.
    passes = [(forward, _OURS_FORWARD * bool(forward.score_crossings)), (backward, _OURS_BACKWARD)]
    return sum(overlapped(_OVERLAP, x.seconds * x.correction, count * transfer) for x, count in passes if x)


def unfused_seconds(problem: Problem, trains: bool, further_bytes: int, gpu: Gpu) -> float:
    """`further_bytes` are those of the copies and other operands that only the matmuls need in memory."""
    heads, is_single = problem.heads * problem.group, problem.itemsize == 4 and not problem.tf32
    rate = (
        gpu.single_flops * _SINGLE_RATE if is_single else gpu.half_flops * (_TF32_RATE if problem.tf32 else _HALF_RATE)
    )
    tile = 16 if is_single else 64
    features = _padded(problem.summed_size, tile) + _padded(problem.value_size, tile)
    arithmetic = 2 * heads * _padded(problem.queries, tile) * _padded(problem.keys, 64) * features / rate
    arithmetic = max(arithmetic, heads * _LEAST_HEAD_SECONDS / gpu.multiprocessors)
    score_bytes = heads * problem.queries * problem.keys * problem.itemsize
    moved = problem.query_bytes + problem.key_bytes * (1 if problem.latent else problem.group) + 2 * score_bytes
    transfers = _MISALIGNED_MATMULS if problem.keys * problem.itemsize % 16 else _MATMULS
    matmuls = overlapped(_OVERLAP, arithmetic, transfers * moved / gpu.bandwidth) + _LAUNCHES_SECONDS
    if trains:
        return 3 * matmuls + (_SOFTMAX_IN_TRAINING * score_bytes + 4 * further_bytes) / gpu.bandwidth
    return matmuls + (_SOFTMAX * score_bytes + 2 * further_bytes) / gpu.bandwidth


def loses(fused: float, unfused: float, trains: bool) -> bool:
    return fused > max(_TOLERATED_LOSS * unfused, _HOST_SECONDS * (3 if trains else 1))


def _padded(size: int, tile: int) -> int:
    return ceil_div(size, tile) * tile
