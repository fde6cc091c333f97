"""The time that the Hopper prefill kernel computes for. The constants are fitted to timings on an H100."""

from __future__ import annotations

import math

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ....cost.roofline import ASSUMED_DENSITY, DOCUMENTS_DENSITY, Execution
from ....cost.steps import overlapped, prologue_and_epilogue_seconds
from .config import HopperConfig

_ATTAINED_FLOPS = 0.86  # at the clock that the power limit then leaves
_TMA_SPEEDUP = 3.0  # from the L2 cache, over HBM
# That a warpgroup takes the time of, for each score:
LAZY_FLOPS, EXACT_FLOPS, _MASKED_FLOPS = 33, 48, 56
_VOTING_FLOPS = {2: 2100, 3: 3200}  # for each row of a tile, to compare documents' labels. Three warpgroups spill
_LOADER_SLOWDOWN = {"tma": 1.0, "copy": 1.15, "compute": 1.55}
_EXPOSED = {"softmax": 0.66, "first": 0.66, "none": 1.46}  # how much of its matmuls' time a warpgroup waits, by overlap
_DRAINING_SECONDS = 0.2e-6  # between items that do not overlap


def execution(config: HopperConfig, problem: Problem, gpu: Gpu, softmax_flops: float) -> Execution:
    step = _step_seconds(config, problem, gpu, softmax_flops)
    packed, edge_keys = _packed_heads(config, problem), _edge_keys(config, problem)
    masked_steps = 1 if problem.keys % config.keys or problem.masked_by_data else 0.25  # a first step seeks the maxima
    masked_steps = min(2 * edge_keys, problem.keys) / config.keys if edge_keys else masked_steps
    voting = _VOTING_FLOPS[config.warpgroups] / config.keys * problem.packs_documents
    masked_step = _step_seconds(config, problem, gpu, max(_MASKED_FLOPS, softmax_flops) + voting)
    item = masked_steps * (masked_step - step) + _DRAINING_SECONDS * (not config.overlap_items) / config.resident
    item += 41 * config.rows * problem.value_size * gpu.multiprocessors / gpu.single_flops / config.resident
    return Execution(
        "prefill",
        config.rows,
        config.keys,
        step_seconds=step,
        item_seconds=item + prologue_and_epilogue_seconds(problem, config.rows, gpu, config.resident),
        tiles_in_flight=config.stages,
        occupancy=config.resident,
        packed=packed,
        packed_queries=64,
        persistent=config.resident,
        edge_keys=edge_keys,
        assumed_density=DOCUMENTS_DENSITY if problem.packs_documents else ASSUMED_DENSITY,
        l2_speedup=_TMA_SPEEDUP,
        key_itemsize=config.itemsize,
    )


def _step_seconds(config: HopperConfig, problem: Problem, gpu: Gpu, softmax_flops: float) -> float:
    """The warpgroups share the tensor cores and the ordinary ones, and each must also get through its own chain."""
    scores, speedup = 64 * config.keys, 2 // config.itemsize
    value_chunks = config.chunks(problem.value_size)
    width = sum(config.chunks(problem.key_size) + value_chunks) + 8 * (len(value_chunks) > 1)
    matmuls = 2 * scores * width / (gpu.half_flops * speedup * _ATTAINED_FLOPS)
    matmuls *= 1.09 if config.keys < 128 else 1  # shared memory can barely feed so narrow a product
    of_the_site = 7.3 * speedup * problem.score_operations + 20 * problem.score_loads - 13 * bool(config.staged_stages)
    others = (scores * (softmax_flops + of_the_site) + 64 * 1350) / gpu.single_flops
    warpgroups = config.warpgroups * config.resident
    chain = others + matmuls * _EXPOSED[config.overlap]
    seconds = overlapped(7, chain, warpgroups * matmuls, warpgroups * others / 2) * _LOADER_SLOWDOWN[config.loader]
    return seconds * gpu.multiprocessors / config.resident


def _packed_heads(config: HopperConfig, problem: Problem) -> int:
    """The plan decides, from the code of the score. This misses only key vectors that differ by head."""
    has_index_mask = problem.density < 1 and not problem.masked_by_data
    return problem.group if has_index_mask and problem.packable and config.keys < config.rows else 1


def _edge_keys(config: HopperConfig, problem: Problem) -> float | None:
    """Half of those in an item's masked tiles."""
    if problem.density == 1 and not problem.packs_documents:
        return None
    packed = _packed_heads(config, problem)
    spanned = min(config.spanned_queries(packed), problem.queries + 63)
    if problem.packs_documents:  # their edges lie anywhere
        return spanned + config.keys
    alignment = math.gcd(config.keys, 64 if packed > 1 else config.rows)
    return (spanned + config.keys - alignment) * problem.mask_edges / 2
