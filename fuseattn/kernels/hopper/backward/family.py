"""The Hopper backward family: one persistent, warp-specialised kernel for dK and dV, which also adds to dQ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.problem import Problem, ceil_div
from ....cost.roofline import LAUNCH_SECONDS, Estimate
from ...backward.config import RESERVED_BYTES, Tiling, backward_estimate, with_splits
from ...family import Family
from ...portable.backward.config import dq_tiling
from ..primitives.tma_plan import takes_hopper
from .config import HopperBackwardConfig, hopper_chunks, hopper_widths
from .plan import launch_plan

_ATTAINED_RATE = 0.55
_STRAGGLING = 0.25 / 295  # for each FLOP a byte of the GPU's ridge
_WIDE_BYTES = 208 * 1024  # of the operands and the tiles that the warpgroups exchange, for heads above 128


def candidates(problem: Problem, gpu: Gpu) -> Iterator[HopperBackwardConfig]:
    if not takes_hopper(problem, gpu) or _leaves_tiles_empty(problem, gpu):
        return
    if config := next(_fitting(problem, gpu), None):
        has_own_kernel = problem.deterministic and not config.dq_in_place
        for split in with_splits(replace(config, dq=dq_tiling(problem, gpu)) if has_own_kernel else config, problem):
            yield split
            if _is_triangular(problem) and split.query_splits == 1 and problem.keys > 2 * config.dk_dv.owned:
                yield replace(split, pairs_tiles=True)
        if config.dk_dv.owned == 128 and not config.dq_in_place:
            carrying = next(_fitting(problem, gpu, carries=True))
            yield from (one for one in with_splits(carrying, problem) if _carried_sums_are_cached(one, problem, gpu))


def _leaves_tiles_empty(problem: Problem, gpu: Gpu) -> bool:
    """So empty that the portable kernels, whose tiles shrink to the lengths, were measured to be faster."""
    size, longest = max(problem.key_size, problem.value_size), max(problem.queries, problem.keys)
    if size > 64:
        return longest <= 32
    has_few_keys = (longest if size > 32 else problem.keys) <= 64
    has_few_queries = problem.queries < (16 if size > 32 else 33)
    fills_gpu = problem.heads * problem.group >= gpu.multiprocessors  # as the portable kernel for dQ needs
    return has_few_keys or (has_few_queries and fills_gpu)


def _is_triangular(problem: Problem) -> bool:
    """As under a causal mask, with or without padding."""
    return abs(problem.density - 0.5) < 0.03 and not problem.rows_masked_by_data


def _straggling(config: HopperBackwardConfig, problem: Problem, gpu: Gpu) -> float:
    """Unpaired items start a tile of queries apart. The larger that tile, the sooner it leaves the L2 cache."""
    if not _is_triangular(problem):
        return 0
    width, _ = hopper_widths(problem.key_size, problem.value_size)
    features = width * problem.group // config.group_splits
    return _STRAGGLING * gpu.ridge * min(max((features - 192) / 320, 0), 1)


def _carried_sums_are_cached(config: HopperBackwardConfig, problem: Problem, gpu: Gpu) -> bool:
    """Each program passes over its own, and over as many bytes of Q and dO, once for each tile of keys."""
    programs = min(gpu.multiprocessors, problem.heads * config.splits)
    return programs * _float32_bytes(problem) // (problem.heads * config.splits) <= gpu.l2_bytes * 2 // 5


def _float32_bytes(problem: Problem) -> int:
    """Of dQ, as the kernel pads it."""
    width, _ = hopper_widths(problem.key_size, problem.value_size)
    return 4 * problem.heads * problem.group * ceil_div(problem.queries, 128) * 128 * width


def _fitting(problem: Problem, gpu: Gpu, carries: bool = False) -> Iterator[HopperBackwardConfig]:
    """The ways to divide shared memory, best first.

    The parts of dQ from two tiles of keys can cancel, so they are never added in 16 bits.
    """
    width, _ = hopper_widths(problem.key_size, problem.value_size)
    if width > 128:  # a thread's registers hold dK or dV, but not both
        for stored in (128, 64):
            if _WIDE_BYTES + 2 * 64 * (stored + 4 * problem.row_words) + RESERVED_BYTES <= gpu.shared_bytes:
                yield HopperBackwardConfig(Tiling(64, 64, 8, 2), None, store_bytes=stored)
        return
    rows = 64 * 128 // width
    staged = (2, 1, 0) if problem.staged_itemsize else (0,)
    buffers = ((3, 2), (2, 2), (3, 1), (2, 1))
    held = sum(map(sum, hopper_chunks(problem.key_size, problem.value_size)))
    in_place = carries or problem.keys <= 128
    ways = (False,) if in_place else (True, False)
    for staged_stages, by_tma, (stages, key_stages) in itertools.product(staged, ways, buffers):
        operands = 2 * held * (128 * key_stages + stages * rows)
        stored = 256 if by_tma else 128
        exchanged = 2 * 2 * 128 * rows + 2 * 64 * stored
        fetched = rows * (4 * stages * problem.row_words + staged_stages * 128 * problem.staged_itemsize)
        if operands + exchanged + fetched + RESERVED_BYTES <= gpu.shared_bytes:
            yield HopperBackwardConfig(
                Tiling(128, rows, 8, stages),
                None,
                dq_in_place=in_place,
                carries_dq=carries,
                key_stages=key_stages,
                staged_stages=staged_stages,
                adds_by_tma=by_tma,
                store_bytes=stored,
            )


def estimate(config: HopperBackwardConfig, problem: Problem, gpu: Gpu) -> Estimate:
    """With what dQ takes besides: its sums are zeroed, read back and narrowed, or it has a kernel of its own."""
    found = backward_estimate(config, problem, gpu, _ATTAINED_RATE, straggling=_straggling(config, problem, gpu))
    summing = 0 if config.dq_in_place else 2.5 * _float32_bytes(problem) / gpu.bandwidth + LAUNCH_SECONDS
    seconds = found.seconds + (found.seconds / 2 if config.dq else summing)
    return replace(found, seconds=seconds, correction=_correction(problem))


def _correction(problem: Problem) -> float:
    """Heads above 128 take as long as those of 256. Short items cost less than the estimate says."""
    if max(problem.key_size, problem.value_size) > 128:
        return 512 / (problem.key_size + problem.value_size)
    return 0.5 if min(problem.queries, problem.keys) <= 128 else 1


HOPPER_BACKWARD = Family("hopper", "backward", candidates, estimate, launch_plan)
