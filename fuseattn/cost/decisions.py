"""Choices that rest on the cost model, and belong to no family."""

from __future__ import annotations

from dataclasses import replace

from .gpus import Gpu
from .problem import Problem, ceil_div
from .roofline import ATTAINED_BANDWIDTH, LAUNCH_SECONDS, Estimate

FEW_QUERIES = 32
_TOLERATED_TRAFFIC, _LAUNCHES_SAVED = 2, 2  # repeated reads often come from the L2 cache
_BOTH_PASSES = 4  # in the time of the forward pass
_RESIDUAL_COST, _RESIDUAL_SHARE = 9, 0.03  # its measured time as bytes an element, and the most that it may add
_AVERAGING_SHARE = 1 / 8  # the most that it may add. With padding on the left, it saves about half


def may_gain_from_decode(problem: Problem, gpu: Gpu) -> bool:
    """Whether a head's queries leave a tile, or all tiles leave the GPU, mostly empty. Only then can split-K help."""
    tiles = problem.heads * problem.group * ceil_div(problem.queries, 64)
    return (
        problem.latent
        or problem.queries <= FEW_QUERIES
        or (2 * tiles <= gpu.multiprocessors and problem.keys >= 4 * problem.queries)
    )


def regardless_of_batch(problem: Problem) -> Problem:
    """What decides the plan where the batch must not, nor how far it is padded.

    The lazy softmax is out, since there one row can make its neighbours rescale.
    """
    queries = problem.queries if problem.queries <= FEW_QUERIES else 4096
    sized = replace(problem, heads=32, queries=queries, keys=4096, density=1.0, unequal_sequences=0)
    return replace(sized, exact_softmax=True, batch_invariant=False)


def pays_to_absorb(problem: Problem, absorbed: Estimate, plain: Estimate, stored_bytes: int, gpu: Gpu) -> bool:
    """Whether elementwise work is faster inside the attention than in a kernel of its own that stores so many bytes."""
    if absorbed.repeats_key_work and (problem.on_keys or problem.on_values):
        return False
    return absorbed.seconds < plain.seconds + LAUNCH_SECONDS + 2 * stored_bytes / (gpu.bandwidth * ATTAINED_BANDWIDTH)


def pays_to_read_in_place(problem: Problem, in_place: Estimate, gathered: Estimate, gpu: Gpu) -> bool:
    """Whether a kernel that reads a paged or quantized cache beats one that is given plain copies of K and V."""
    copying = 2 * LAUNCH_SECONDS + 2 * problem.key_bytes / (gpu.bandwidth * ATTAINED_BANDWIDTH)
    return not in_place.repeats_key_work or in_place.seconds < gathered.seconds + copying


def pays_to_fuse(problem: Problem, eager_bytes: int, gpu: Gpu) -> bool:
    """False where the operands, as a kernel must lay them out, outweigh all that eager moves.

    A kernel pairs each K with one V, so values that differ for each query repeat K and V for every head.
    """
    excess = problem.query_bytes + problem.key_bytes - _TOLERATED_TRAFFIC * eager_bytes
    return excess / gpu.bandwidth < _LAUNCHES_SAVED * LAUNCH_SECONDS


def pays_to_keep_residual(problem: Problem, forward_seconds: float, gpu: Gpu) -> bool:
    """Whether a further byte for each element of the result, written and read, is a small part of both passes."""
    elements = problem.heads * problem.group * problem.queries * problem.value_size
    return _RESIDUAL_COST * elements / gpu.bandwidth < _RESIDUAL_SHARE * _BOTH_PASSES * forward_seconds


def pays_to_average_values(problem: Problem, estimate: Estimate, gpu: Gpu) -> bool:
    """Whether a pass over V is a small part of a padded site's time."""
    seconds = 2 * LAUNCH_SECONDS + problem.value_bytes / (gpu.bandwidth * ATTAINED_BANDWIDTH)
    return estimate.variant == "prefill" and seconds < _AVERAGING_SHARE * estimate.seconds
