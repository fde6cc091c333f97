"""Writes in place, aliases and gradient modes around a site."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuseattn
from support import Recording, qkv, scores


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def run_on_copies(program, args):
    """Holds the results and the inputs afterwards against eager's, and gives each site's reason."""
    backend = Recording()
    ours, theirs = ([x.clone() for x in args] for _ in range(2))
    got, want = torch.compile(program, backend=backend)(*ours), program(*theirs)
    assert_close((got, ours), (want, theirs), equal_nan=True, check_stride=True, atol=2e-5, rtol=1e-4)
    return [site.reason for site in backend.sites]


def query_written_after_its_use(q, k, v):
    s = scores(q, k)
    q.zero_()
    return s.softmax(-1) @ v


def key_written_through_an_alias(q, k, v):
    row = k[:, :, 2]
    s = scores(q, k)
    row += 5
    return s.softmax(-1) @ v


def value_written_before_the_last_copy(q, k, v):
    out = attend(q, k, v).transpose(1, 2)
    v.neg_()
    return out.contiguous()


def mask_written_after_its_use(q, k, v):
    hide = k[..., 0] > 1
    s = scores(q, k).masked_fill(hide[:, :, None], -inf)
    hide.logical_not_()
    return s.softmax(-1) @ v, hide


def mask_built_by_parts(q, k, v):
    bias = torch.zeros(8, 8)
    corner = bias[:4, 4:]
    bias += 1
    corner.fill_(-inf)
    return (scores(q, k) + bias).softmax(-1) @ v


def scores_written_through_a_view(q, k, v):
    s = scores(q, k)
    s.view(6, 8, 8).mul_(3)
    return s.softmax(-1) @ v


def scores_filled_by_slices(q, k, v):
    s = scores(q, k)
    s[..., :3] = -inf
    s[0, :, -1] = 2
    return s.softmax(-1) @ v


def bias_added_to_a_corner(q, k, v):
    s = scores(q, k)
    s[:, :, 1:, 2:] += q[0, :, 1:, :6].flatten(1).roll(5, 1).view(3, 7, 6)
    return s.softmax(-1) @ v


def last_keys_masked_in_place(q, k, v):
    s = scores(q, k)
    s[..., -4:].masked_fill_(q[..., :4] > 0, -inf)
    return s.softmax(-1) @ v


def mask_filled_block_by_block(q, k, v):
    bias = torch.zeros(8, 8)
    for n in range(40):
        bias[n % 7 : n % 7 + 2, n % 5 :] += n / 10
    return (scores(q, k) + bias).softmax(-1) @ v


def key_transposed_in_place(q, k, v):
    k = k.clone()
    k.transpose_(2, 3)
    s = q @ k
    k.transpose_(2, 3)
    return s.softmax(-1) @ v + k


def written_then_transposed_in_place(q, k, v):
    square = k[..., :8].clone()
    turned = square.mT
    turned += torch.arange(8)
    turned.transpose_(2, 3)
    return (scores(q, k) + square).softmax(-1) @ v


def result_written_through_a_view(q, k, v):
    out = attend(q, k, v)
    flat = out.view(6, -1)
    flat[:, ::2] = 0
    return out, flat


def cache_written_by_slice(q, k, v):
    k[:, :, 5:6], v[:, :, 5:6] = q[:, :, :1], q[:, :, 1:2]
    return attend(q[:, :, :1], k[:, :, :6], v[:, :, :6])


def cache_written_by_index(q, k, v):
    at = torch.tensor([5])
    k.index_copy_(2, at, q[:, :, :1])
    v[:, :, at] = q[:, :, 1:2]
    return scores(q[:, :, :1], k).masked_fill(torch.arange(8) > at, -inf).softmax(-1) @ v


def result_stored_in_an_input(q, k, v):
    q.copy_(attend(q, k, v))
    return k + 1


def unrelated_writes(q, k, v):
    total = torch.zeros_like(q)
    first = total[0]
    first += attend(q, k, v)[1]
    total.mul_(2)
    return first


@pytest.mark.parametrize(
    "program",
    [
        query_written_after_its_use,
        key_written_through_an_alias,
        value_written_before_the_last_copy,
        mask_written_after_its_use,
        mask_built_by_parts,
        scores_written_through_a_view,
        scores_filled_by_slices,
        bias_added_to_a_corner,
        last_keys_masked_in_place,
        mask_filled_block_by_block,
        key_transposed_in_place,
        written_then_transposed_in_place,
        result_written_through_a_view,
        cache_written_by_slice,
        cache_written_by_index,
        result_stored_in_an_input,
        unrelated_writes,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_that_fuse(program, mode):
    with mode():
        assert run_on_copies(program, qkv(8)) == [None]


def test_a_result_that_is_written_before_the_next_site_reads_it():
    def program(q, k, v):
        out = attend(q, k, v)
        out[:, :, 0] = 1
        return attend(out, k, out)

    assert run_on_copies(program, qkv(8)) == [None, None]


def weights_stored_in_an_input(q, k, v):
    weights = scores(q, k).softmax(-1)
    q[..., :8] = weights
    return weights @ v


def part_of_the_scores_written(q, k, v):
    s = scores(q, k)
    s[:, :, 1:3, ::2] = s[:, :, 4:6, 1::2]
    return s.softmax(-1) @ v


def statistic_added_to_an_input(q, k, v):
    s = scores(q, k)
    q.add_(s.logsumexp(-1, keepdim=True))
    out = s.softmax(-1) @ v
    q.mul_(2)
    return out


@pytest.mark.parametrize(
    ("program", "because"),
    [
        (weights_stored_in_an_input, "written in place"),
        (part_of_the_scores_written, "written in place"),
        (statistic_added_to_an_input, "in place"),
    ],
)
def test_writes_that_are_declined(program, because):
    (reason,) = run_on_copies(program, qkv(8))
    assert because in reason


def train(program):
    """Holds the gradients against eager's, and gives each site's reason."""
    backend, args = Recording(), [x.requires_grad_() for x in qkv(8)]
    got, want = torch.compile(program, backend=backend)(*args), program(*args)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(out.square().sum(), args, materialize_grads=True) for out in (got, want)))
    return [site.reason for site in backend.sites]


def detached(q, k, v):
    return attend(q.detach(), k.detach(), v.detach()) * q


def teacher(q, k, v):
    with torch.no_grad():
        out = attend(q, k, v)
    return out.transpose(1, 2).contiguous().transpose(1, 2) * q


@pytest.mark.parametrize("program", [detached, teacher])
@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
def test_a_frozen_site_fuses_inside_a_training_graph(program):
    assert train(program) == [None]


def test_a_checkpointed_site_fuses_without_gradients():
    assert run_on_copies(lambda *args: checkpoint(attend, *args, use_reentrant=False), qkv(8)) == [None]


def test_autocast_that_ends_inside_the_site():
    def program(q, k, v):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            s = scores(q, k)
        return s.float().softmax(-1) @ v

    backend, args = Recording(), qkv(8)
    assert_close(torch.compile(program, backend=backend)(*args), program(*args), atol=0.03, rtol=0)
    assert [site.fused for site in backend.sites] == [True]


def assign_data(x, other):
    x.data = other


def assign_data_of_another_shape(x, other):
    x.data = other[:, :, :3]


def free_storage(x, _):
    x.untyped_storage().resize_(0)


def changing_the_keys(change):
    def program(q, k, v):
        s = scores(q, k)
        change(k, q * 2)
        return s.softmax(-1) @ v

    return program


@pytest.mark.parametrize("change", [assign_data, assign_data_of_another_shape])
def test_keys_that_are_rebound_after_their_use(change):
    assert run_on_copies(changing_the_keys(change), qkv(8)) == [None]


def test_keys_that_are_rebound_to_another_input_under_inductor():
    def program(q, k, v):
        s = scores(q, k)
        k.data = v
        return s.softmax(-1) @ v

    q, k, v = qkv(8)
    got = torch.compile(program, backend="fuseattn", options={"strict": True})(q, k.clone(), v)
    assert_close(got, attend(q, k, v))


def test_keys_that_are_freed_after_their_use():
    backend, (q, k, v) = Recording(), qkv(8)
    assert_close(torch.compile(changing_the_keys(free_storage), backend=backend)(q, k.clone(), v), attend(q, k, v))
    assert [site.fused for site in backend.sites] == [True]


def with_an_opaque_call(change):
    def changed(x, other):
        change(x, other)

    def program(q, k, v):
        s = q @ k.transpose(2, 3)
        k.tracer.create_proxy("call_function", changed, (k, q * 2), {})
        return s.softmax(-1) @ v

    return fx.symbolic_trace(program)


CHANGES = {
    "data": assign_data,
    "set_": lambda x, other: x.set_(other),
    "as_strided_": lambda x, _: x.as_strided_(x.shape, (0, 0, 1, 1)),
    "resize_": lambda x, _: x.resize_(5000),
    "requires_grad_": lambda x, _: x.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_keys_that_an_opaque_function_changes(change):
    q, k, v = qkv(8)
    fused, report = fuseattn.fuse(with_an_opaque_call(change), (q, k.clone(), v))
    got = fused(q, k.clone(), v)
    assert [site.fused for site in report.sites] == [True] and not got.requires_grad
    assert_close(got, (q @ k.mT).softmax(-1) @ v)


def test_keys_that_are_swapped_leave_the_graph_as_it_is():
    q, k, v = qkv(8)
    with pytest.warns(fuseattn.FallbackWarning, match="Cannot swap"):
        fused, _ = fuseattn.fuse(with_an_opaque_call(torch.utils.swap_tensors), (q, k.clone(), v))
    assert_close(fused(q, k.clone(), v), (q @ k.mT).softmax(-1) @ v)


def test_a_write_through_the_new_data_is_seen():
    def program(q, k, v, bias):
        fresh = torch.ones(8, 8).tril()
        bias.data = fresh
        fresh[1] += torch.arange(8)
        return (scores(q, k) + bias).softmax(-1) @ v

    assert run_on_copies(program, (*qkv(8), torch.randn(8, 8))) == [None]


def test_weights_that_become_the_data_of_an_input():
    def program(q, k, v, kept):
        weights = scores(q, k).softmax(-1)
        kept.data = weights
        return weights @ v

    (reason,) = run_on_copies(program, (*qkv(8), torch.zeros(2, 3, 8, 8)))
    assert "written in place" in reason


def test_a_running_mean_that_is_updated_after_its_use():
    def program(q, k, v, mean, variance):
        s = scores(q, k) + mean
        return s.softmax(-1) @ F.batch_norm(v.transpose(1, 2) + 9, mean, variance, training=True).transpose(1, 2)

    assert run_on_copies(program, (*qkv(8), 9 * torch.randn(8), torch.ones(8))) == [None]
