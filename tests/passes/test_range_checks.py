"""Indices into a table: one that is out of range fails, and checking them builds no matrix."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fuseattn
from support import Recording, assert_gradients_like_eager, assert_like_eager, scores

LENGTH = 300
OUT_OF_RANGE = "index out of range in an attention's mask or bias"
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def buckets(positions):
    return buckets_of((positions[..., None] - positions[..., None, :]).abs())


def buckets_of(d):
    return torch.where(d < 16, d, (16 + (d.float() / 16).log() * 5).long())


def attend(q, bias):
    return (scores(q, q) + bias).softmax(-1) @ q


def by_distance(q, table, _):
    return attend(q, F.embedding(buckets(torch.arange(q.shape[2], device=q.device)), table).permute(2, 0, 1))


def by_position(q, table, positions):
    return attend(q, table[buckets(positions)].permute(0, 3, 1, 2))


def flattened(q, table, positions):
    n = q.shape[2]
    return attend(q, table.index_select(0, buckets(positions[0]).view(-1)).view(n, n, 2).permute(2, 0, 1))


def last_queries_only(q, table, positions):
    bias = table[buckets(positions[0])].permute(2, 0, 1)[:, -4:]
    return (scores(q[:, :, -4:], q) + bias).softmax(-1) @ q


def through_a_vector(q, table, positions):
    at = torch.arange(q.shape[2], device=q.device)
    return attend(q, table[buckets_of(positions[0])[(at[:, None] - at).abs()]].permute(2, 0, 1))


PROGRAMS = [by_distance, by_position, flattened, last_queries_only, through_a_vector]


def arguments(length=LENGTH, rows=32, device="cpu"):
    args = torch.randn(2, 2, length, 16), torch.randn(rows, 2), torch.arange(length).repeat(2, 1)
    return tuple(x.to(device) for x in args)


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, table, positions):
        return self.function(q, table, positions)


def fuse(function, args, **options):
    fused, report = fuseattn.fuse(export(Program(function), args, **options).module(), args)
    assert [site.fused for site in report.sites] == [True]
    return fused


class Largest(TorchDispatchMode):
    """Of the tensors that operators allocate."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        made = [] if op.is_view else [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max(self.elements, 0, *(x.numel() for x in made))
        return result


@each_device
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_matrix_is_built(program, device):
    args = arguments(device=device)
    fused = fuse(program, args)
    with Largest() as seen:
        got = fused(*args)
    assert_like_eager(got, program, args)
    assert seen.elements <= args[0].numel()


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_row_too_few_fails(program):
    needed = int(buckets(torch.arange(LENGTH)).max()) + 1
    assert_like_eager(fuse(program, args := arguments(rows=needed))(*args), program, args)
    args = arguments(rows=needed - 1)
    with pytest.raises(IndexError):
        program(*args)
    with pytest.raises(RuntimeError, match=OUT_OF_RANGE):
        fuse(program, args)(*args)


@pytest.mark.parametrize("program", [by_position, flattened, last_queries_only])
def test_a_single_pair_out_of_range_fails(program):
    """Neither of the two is among the last queries."""
    args = arguments()
    compiled = torch.compile(program, backend=(backend := Recording()))
    args[2][:] = 0
    args[2][0, 7] = 200
    assert_like_eager(compiled(*args), program, args)
    args[2][0, 270] = -200
    with pytest.raises(RuntimeError, match=OUT_OF_RANGE):
        compiled(*args)
    assert [site.fused for site in backend.sites] == [True]


def test_a_dynamic_length_may_outgrow_a_small_example():
    length = Dim("length", max=4096)
    fused = fuse(by_position, arguments(5), dynamic_shapes=({2: length}, None, {1: length}))
    args = arguments()
    with Largest() as seen:
        got = fused(*args)
    assert_like_eager(got, by_position, args)
    assert seen.elements <= args[0].numel()
    with pytest.raises(RuntimeError, match=OUT_OF_RANGE):
        fused(*arguments(500))


@pytest.mark.parametrize("bad", [32, -33])
def test_a_stored_matrix_is_checked_in_place(bad):
    def program(q, table, indices):
        return attend(q, table[indices].permute(2, 0, 1))

    args = *arguments()[:2], torch.randint(-32, 32, (LENGTH, LENGTH))
    fused = fuse(program, args)
    with Largest() as seen:
        got = fused(*args)
    assert_like_eager(got, program, args)
    assert seen.elements <= args[0].numel()
    args[2][5, 9] = bad
    with pytest.raises(RuntimeError, match=OUT_OF_RANGE):
        fused(*args)


def test_checkpointed_layers_share_one_check():
    def program(q, table, positions):
        bias = table[buckets(positions)].permute(0, 3, 1, 2)
        return checkpoint(attend, checkpoint(attend, q / 4, bias, use_reentrant=False), bias, use_reentrant=False)

    backend = Recording()
    assert_gradients_like_eager(torch.compile(program, backend=backend), program, arguments())
    assert (len(backend.calls("trainable_attention")), len(backend.calls("attention"))) == (2, 1)


def test_inductor_keeps_the_check():
    args = arguments()
    compiled = torch.compile(by_position, backend="fuseattn", options={"strict": True})
    assert_like_eager(compiled(*args), by_position, args)
    with pytest.raises(RuntimeError, match=OUT_OF_RANGE):
        compiled(*args[:2], args[2] * 2)
