"""Every kernel at sizes that fill an H100 for several waves: `pytest -n 16 tests/stress`.

A case is held against eager once. Every further call must then give the same bits, however it is launched.
"""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _pytree as pytree

from support import on_hopper, widened

from .cases import CASES

REPEATS = 100
# Set for compute-sanitizer, which sees no overrun inside a cached block. No graph can then be captured.
CACHES_MEMORY = not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
SLACK = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 1e-5}


def results_of(function, case, args, upstream):
    """The program's results, and if the case trains, the gradients that the first of them gives."""
    if not case.backward:
        with torch.no_grad():
            return pytree.tree_leaves(function(*args))
    learns = [x.is_floating_point() and (n < 3 or case.learns) for n, x in enumerate(args)]
    args = [x.detach().requires_grad_(wanted) for x, wanted in zip(args, learns, strict=True)]
    out = pytree.tree_leaves(function(*args))[0]
    leaves = [x for x in args if x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream[: out.numel()].view(out.shape).to(out.dtype))]


def assert_accurate(case, got, program, args, upstream):
    """As a whole and in the worst row, since a race may spoil only a few."""
    eager = results_of(program, case, args, upstream)
    wide = [widened(x) if getattr(x, "dtype", None) == case.dtype else x for x in args]
    for n, (have, want, truth) in enumerate(zip(got, eager, results_of(program, case, wide, upstream), strict=True)):
        assert have.shape == want.shape and (n > 0 or torch.equal(have.isnan(), want.isnan()))
        finite = want.isfinite() & truth.isfinite()
        ours, eagers, size = (x.where(finite, 0).double().norm(dim=-1) for x in (have - truth, want - truth, truth))
        slack = 0.08 if case.forward == "fp8" else SLACK[case.dtype]
        assert ours.norm() <= 2 * eagers.norm() + slack * size.norm(), f"result {n}"
        assert ours.max() <= 3 * eagers.max() + 2 * slack * size.max(), f"the worst row of result {n}"


def differs(case, got, expected):
    """A flag on the GPU, so that the calls need not wait for it."""
    flags, sums_dq = [], case.gpu or (case.backward == "hopper" and not case.carries)
    for n, (have, want) in enumerate(zip(got, expected, strict=True)):
        adds_in_any_order = not case.deterministic and (n > 3 or (n == 1 and sums_dq))
        if adds_in_any_order:
            typical = want.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float32)
            flags.append((have.isnan() != want.isnan()) | ((have - want).abs() > (want.abs() + typical) / 64))
        else:
            bits = {2: torch.int16, 4: torch.int32}[have.element_size()]
            flags.append(have.view(bits) != want.view(bits))
    return torch.stack([flag.any() for flag in flags]).any()


def poison_free_memory():
    """Fills the allocator's free blocks with bytes that are NaN in every float type, and -1 as an index."""
    stream = torch.cuda.current_stream().cuda_stream
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["stream"] == stream]
    blocks = [block for segment in segments for block in segment["blocks"]]
    sizes = sorted((block["size"] for block in blocks if block["state"] == "inactive"), reverse=True)
    return len([torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in sizes])


def repeated(call):
    return [call(n % 2) for n in range(REPEATS)]


def in_poisoned_memory(call):
    flags = []
    for n in range(4):
        assert poison_free_memory()
        flags.append(call(n % 2))
    return flags


def on_two_streams(call):
    flags, streams = [], [torch.cuda.Stream(), torch.cuda.Stream()]
    for n in range(12):
        with torch.cuda.stream(streams[n % 2]):
            flags.append(call(n % 2))
    return flags


def on_fresh_threads(call):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(call, [0, 1, 0, 1]))


def as_graph_replays(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [call(0), call(1)]
    flags = []
    for _ in range(6):
        graph.replay()
        flags += [flag.clone() for flag in captured]
    return flags


@pytest.fixture
def restores_the_gpu():
    yield
    torch.use_deterministic_algorithms(False)
    try:
        torch.cuda.synchronize()
    except torch.AcceleratorError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # a lost context would fail every later case, so xdist must start another worker
        raise
    torch.cuda.empty_cache()


@on_hopper
@pytest.mark.usefixtures("restores_the_gpu")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_stress(case):
    program, args = case.build("cuda")
    # A second Q with the same strides, so that what a call leaves behind is wrong for the next.
    other = torch.empty_like(args[0] if args[0]._base is None else args[0]._base).fill_(torch.nan)
    other = other.as_strided(args[0].shape, args[0].stride(), args[0].storage_offset()).copy_(args[0].roll(1, 0))
    inputs = [args, (other, *args[1:])]
    upstream = torch.randn(args[0].shape[:3].numel() * case.sizes[1], device="cuda").to(case.dtype)
    backend = case.backend()
    compiled = torch.compile(program, backend=backend, dynamic=False)

    with case.planned():
        torch.use_deterministic_algorithms(case.deterministic)
        expected = [results_of(compiled, case, given, upstream) for given in inputs]
        assert [site.fused for site in backend.sites] == [True]
        torch.use_deterministic_algorithms(False)
        assert_accurate(case, expected[0], program, args, upstream)
        torch.use_deterministic_algorithms(case.deterministic)
        torch.cuda.empty_cache()

        # torch has one level of forward-mode derivatives for all threads.
        turn = threading.Lock() if case.tangents else contextlib.nullcontext()

        def call(which):
            with turn:
                return differs(case, results_of(compiled, case, inputs[which], upstream), expected[which])

        for way in (repeated, in_poisoned_memory, on_two_streams, on_fresh_threads, as_graph_replays) * CACHES_MEMORY:
            torch.cuda.synchronize()
            flags = way(call)
            torch.cuda.synchronize()
            assert not (wrong := int(torch.stack(flags).sum())), f"{wrong} of {len(flags)} calls differ: {way.__name__}"
