"""The Pallas kernels against eager in the TPU interpreter, and their lowering for a TPU."""

import logging
import random

import pytest
import torch

import caches
import forms
import tpu
from dispatchers import as_for_a_gpu
from support import positions, qkv, scores

BACKWARD = {"prefill", "backward_dq", "backward_dk_dv"}
ALL = forms.FORMS | forms.LEARNED | forms.NO_SOFTMAX
IN_BLOCKS = {"gathered_for_each_query", "indexed_table", "listed_blocks"}


def sampling(names, seed):
    """CI has time for one of them."""
    chosen = random.Random(seed).choice(sorted(names))
    return [pytest.param(name, marks=[pytest.mark.sampled] * (name == chosen)) for name in names]


def program_of(form, queries, keys, dtype=torch.float32, batch=2):
    q, k, v = qkv(queries, keys, batch=batch, heads=2, kv_heads=1, dtype=dtype)
    program, extras = form(q, k)
    return program, (q, k, v, *extras)


@pytest.mark.parametrize("name", ALL)
def test_training(name):
    with tpu.in_small_tiles():
        kernels, points = tpu.assert_runs(*program_of(ALL[name], 150, 270), trains=True)
    if name in IN_BLOCKS:
        assert not kernels and not points
    else:
        assert kernels >= BACKWARD and points


@pytest.mark.parametrize("name", sampling(forms.FORMS, seed=0))
def test_decode_in_two_splits(name):
    with tpu.in_small_tiles(splits=2):
        kernels, points = tpu.assert_runs(*program_of(ALL[name], 3, 400, torch.bfloat16), variant="decode")
    assert kernels == {"decode"} and {split for *_, split, _ in points} == {0, 1}


@pytest.mark.sampled
def test_a_bias_learns_beside_grouped_heads_and_a_mask():
    with tpu.in_small_tiles():
        program, args = program_of(forms.bias_for_each_sequence, 140, 140, torch.bfloat16, batch=1)
        kernels, points = tpu.assert_runs(program, args, trains=True)
    assert kernels == BACKWARD | {"backward_learned"} and len(points) == 4 * 2 * 2 * 2  # kernels, heads, tiles, tiles


@pytest.mark.parametrize("hides_by", ["position", pytest.param("data", marks=pytest.mark.sampled)])
def test_hidden_tiles_are_skipped(hides_by):
    q, k, v = qkv(384, batch=1, heads=1)
    if hides_by == "data":
        program = forms.attention(lambda s, i, j, ids: s.masked_fill(ids[:, None] != ids, -torch.inf))
        args = q, k, v, torch.arange(384) // 128
    else:
        program, args = forms.attention(lambda s, i, j: s.masked_fill(j // 128 != i // 128, -torch.inf)), (q, k, v)
    with tpu.in_small_tiles():
        kernels, points = tpu.assert_runs(program, args)
    assert kernels == {"prefill"} and len(points) == 3  # of nine tiles


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_planned_tiles(dtype):
    kernels, points = tpu.assert_runs(*program_of(forms.causal, 1100, 1100, dtype, batch=1), trains=True)
    assert kernels == BACKWARD and points


@pytest.mark.parametrize("trains", [pytest.param(False, marks=pytest.mark.sampled), True])
def test_a_gather_by_query_and_key_is_evaluated_in_blocks(trains, caplog):
    with caplog.at_level(logging.INFO, "fuseattn"):
        assert tpu.assert_runs(*program_of(forms.gathered_for_each_query, 141, 50), trains) == (set(), [])
    assert "in blocks, since it gathers" in caplog.text


@pytest.mark.parametrize("name", forms.READOUTS)
def test_readouts(name):
    def program(q, k, v):
        i, j = positions(q, k)
        weights = scores(q, k).masked_fill(j > i, -torch.inf).softmax(-1)
        return forms.READOUTS[name](weights), weights @ v

    with tpu.in_small_tiles():
        kernels, points = tpu.assert_runs(program, qkv(140, batch=1, heads=2, kv_heads=1), trains=True)
    assert kernels >= BACKWARD and points


@pytest.mark.parametrize("name", forms.ABSORBED)
def test_work_that_was_absorbed_for_a_gpu(name):
    with as_for_a_gpu():
        kernels, points = tpu.assert_runs(*program_of(forms.ABSORBED[name], 3, 140))
    assert kernels and points


@pytest.mark.parametrize("name", caches.CACHES)
def test_caches(name, caches_in_place):
    q, k, v = qkv(1, 192, heads=4, kv_heads=2, size=32)
    read, stored = caches.CACHES[name](k, v)
    with as_for_a_gpu():
        kernels, points = tpu.assert_runs(caches.over_cache(read), (q, torch.tensor([192, 70]), *stored))
    assert kernels and points


@pytest.mark.parametrize("name", caches.LATENT)
def test_latent_caches(name):
    program, store = caches.LATENT[name]
    args = torch.randn(2, 4, 1, 576), torch.tensor([192, 70]), 512, *store(torch.randn(2, 192, 576), 512)
    with as_for_a_gpu():
        kernels, points = tpu.assert_runs(program, args)
    assert kernels and points
