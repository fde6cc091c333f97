from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatchers import after_each
from fuseattn.cost.gpus import GPUS
from fuseattn.cost.problem import Problem
from fuseattn.kernels.call import Call
from fuseattn.kernels.hopper.forward.config import head_chunks
from fuseattn.kernels.problems import problem_of
from fuseattn.runtime.families import of_families, ranked
from support import Recording, positions, qkv, scores

H100 = GPUS["H100"]
PREFILL = Problem(heads=16, group=4, queries=4096, keys=4096, key_size=128, value_size=128, itemsize=2)
DECODE = replace(PREFILL, heads=8, queries=1, keys=65536)


def choose(problem, gpu):
    return ranked(problem, gpu)[0].estimate


def test_the_ridge():
    assert round(H100.ridge) == 295


@pytest.mark.parametrize(
    "problem, gpu, kernel",
    [
        (PREFILL, "H100", "hopper"),
        (PREFILL, "H200", "hopper"),
        (PREFILL, "A100", "portable"),
        (PREFILL, "B200", "blackwell"),
        (PREFILL, "RTX 5090", "blackwell"),
        (replace(PREFILL, tma=False), "B200", "portable"),
        (replace(PREFILL, itemsize=4), "H100", "portable"),
        (replace(PREFILL, tma=False), "H100", "portable"),
        (DECODE, "H100", "decode"),
        (replace(DECODE, queries=8), "L4", "decode"),
    ],
)
def test_the_kernel_follows_shape_and_gpu(problem, gpu, kernel):
    assert ranked(problem, GPUS[gpu])[0].family.name == kernel


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_decode_packs_a_group_and_splits_only_to_fill_the_gpu(gpu):
    plan = ranked(DECODE, gpu)[0].config
    assert plan.packed == 4 and 1 < plan.splits * DECODE.heads <= 4 * gpu.multiprocessors and plan.splits > 1
    assert ranked(replace(DECODE, heads=2048, keys=2048), gpu)[0].config.splits == 1


def test_an_h100_runs_the_blackwell_family_only_if_it_is_forced():
    assert "blackwell" not in {plan.family.name for plan in ranked(PREFILL, H100)}
    assert {plan.family.name for plan in ranked(PREFILL, H100, select=of_families(["blackwell"]))} == {"blackwell"}


def test_the_cubic_is_for_gpus_that_their_exponentials_bind():
    problem, b200 = replace(PREFILL, key_size=64, value_size=64, has_headroom=True), GPUS["B200"]
    assert (best := ranked(problem, b200)[0].config).lazy and best.polynomial
    assert not ranked(problem, replace(b200, capability=(10, 3)))[0].config.polynomial
    assert not ranked(replace(problem, score_operations=2), b200)[0].config.lazy


def test_predictions_respect_the_roofline():
    flops = 4 * 64 * 4096**2 * 128
    assert 1 < choose(PREFILL, H100).seconds / (flops / H100.half_flops) < 2
    assert 1 < choose(DECODE, H100).seconds / (DECODE.key_bytes / H100.bandwidth) < 1.3
    assert choose(DECODE, H100).hbm_bytes == DECODE.key_bytes + DECODE.query_bytes
    assert choose(replace(PREFILL, density=0.5), H100).seconds < 0.6 * choose(PREFILL, H100).seconds


def test_one_tile_past_a_wave_costs_a_wave():
    wave = replace(PREFILL, heads=1, group=H100.multiprocessors, queries=128)
    assert choose(replace(wave, group=wave.group + 1), H100).seconds > 1.3 * choose(wave, H100).seconds


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Problem,
        heads=st.integers(1, 70_000),
        group=st.integers(1, 128),
        queries=st.integers(1, 40) | st.integers(1, 200_000),
        keys=st.integers(1, 200_000),
        key_size=st.integers(1, 256),
        value_size=st.integers(1, 256),
        itemsize=st.sampled_from([2, 4]),
        packable=st.booleans(),
        score_loads=st.integers(1, 2) | st.just(0),
        schedule_tile=st.sampled_from([None, (128, 128), (192, 64)]),
    ),
    st.sampled_from(list(GPUS.values())),
    st.sampled_from([None, "prefill", "decode"]),
)
def test_every_problem_has_a_plan_that_fits(problem, gpu, variant):
    plan = ranked(problem, gpu, variant)[0]
    assert variant in (None, plan.family.variant) and plan.estimate.variant == plan.family.variant
    assert plan.estimate.seconds > 0
    if plan.family.name == "wide":
        assert plan.config.scores.fits(problem, gpu) and plan.config.values.fits(problem, gpu)
    else:
        assert plan.config.shared_bytes(problem, *[gpu] * (plan.family.name == "blackwell")) <= gpu.shared_bytes


def test_the_backward_pass_pairs_causal_tiles_of_grouped_heads_where_the_pairs_fill_their_rounds():
    def pairs(**changes):
        return ranked(replace(PREFILL, **{"density": 0.5} | changes), H100, "backward")[0].config.pairs_tiles

    assert pairs() and pairs(masked_by_data=True)
    assert not (pairs(group=1) or pairs(heads=10) or pairs(density=0.2) or pairs(density=1.0))
    assert not pairs(masked_by_data=True, rows_masked_by_data=True)


def test_a_window_whose_items_just_pass_a_round_is_split():
    window = replace(PREFILL, heads=5, density=0.117)
    assert ranked(window, H100, "backward")[0].config.splits > 1
    assert ranked(replace(window, heads=4), H100, "backward")[0].config.splits == 1


@pytest.mark.parametrize("queries, group", [(8, 16), (16, 8), (32, 4)])
def test_a_few_causal_queries_of_grouped_heads_cost_prefill_a_whole_part_each(queries, group):
    problem = replace(PREFILL, heads=256, group=group, queries=queries, density=0.99)
    assert ranked(problem, H100)[0].family.name == "decode"
    hopper, full = (ranked(replace(problem, queries=n), H100, select=of_families(["hopper"])) for n in (queries, 64))
    assert hopper[0].estimate.seconds > 0.95 * full[0].estimate.seconds


@pytest.mark.parametrize("join, packs", [(torch.logical_and, True), (torch.logical_or, False)])
def test_labels_make_documents_only_where_they_narrow_the_mask(join, packs):
    def program(q, k, v, ids):
        i, j = positions(q, k)
        return scores(q, k).where(join(j <= i, ids[:, None] == ids), -torch.inf).softmax(-1) @ v

    problems = []
    with after_each(Call, lambda call: problems.append(problem_of(call))):
        torch.compile(program, backend=Recording())(*qkv(), torch.arange(37) // 9)
    assert [problem.packs_documents for problem in problems] == [packs]


@pytest.mark.parametrize("length, size, operations", [(1024, 64, 1), (1024, 128, 6), (4096, 64, 6), (4096, 128, 6)])
def test_documents_take_the_hopper_kernel_since_they_may_be_long(length, size, operations):
    problem = Problem(64, 1, length, length, size, size, 2, 0.5, masked_by_data=True, packs_documents=True)
    assert ranked(replace(problem, score_operations=operations), H100)[0].family.name == "hopper"


def test_head_chunks():
    assert [head_chunks(n) for n in (8, 40, 64, 72, 96, 104, 192)] == [
        (16,), (32, 16), (64,), (64, 16), (64, 32), (128,), (128, 64),
    ]  # fmt: skip


def test_a_window_in_decode_reads_only_its_keys():
    windowed = replace(DECODE, density=256 / DECODE.keys)
    assert choose(windowed, H100).hbm_bytes == DECODE.query_bytes + 8 * 256 * 2 * 128 * 2
    assert choose(replace(PREFILL, density=0.5), H100).hbm_bytes == PREFILL.query_bytes + PREFILL.key_bytes


@pytest.mark.parametrize(
    "heads, queries, keys, size, itemsize, family",
    [
        (32, 1024, 1024, 256, 4, "wide"),
        (32, 1024, 1024, 128, 4, "portable"),
        (1, 65536, 64, 256, 4, "portable"),  # the wide kernels would leave the GPU idle
        (4096, 8, 8, 256, 4, "portable"),
        (2048, 64, 64, 128, 2, "hopper"),
        (8, 24, 65536, 32, 2, "hopper"),  # the portable kernel for dQ would have eight programs
        (2048, 1, 197, 64, 2, "portable"),
        (4096, 16, 16, 256, 2, "portable"),
    ],
)
def test_the_backward_family(heads, queries, keys, size, itemsize, family):
    problem = Problem(heads, 1, queries, keys, size, size, itemsize)
    assert ranked(problem, H100, "backward")[0].family.name == family
