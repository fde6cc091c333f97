"""Times each rank's share of causal attention over a sharded sequence, one rank at a time on one GPU.

The process group is torch's fake one, so a time holds the rank's kernels, copies and merges, and no transfer.
"""

import argparse
import functools
import math
from unittest import mock

import timing
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from fuseattn.ops.sharded import reshard, shares

HEADS, KV_HEADS, SIZE = 32, 8, 128


def attention(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, HEADS // KV_HEADS, -1, -1).flatten(1, 2) for x in (k, v))
    at = torch.arange(q.shape[2], device=q.device)
    future = at > at[:, None]
    future = DTensor.from_local(future, q.device_mesh) if isinstance(q, DTensor) else future
    return (q @ k.mT / math.sqrt(SIZE)).masked_fill(future, -math.inf).softmax(-1) @ v


def scanning_for_every_rank():
    """The fake group would give each rank its own share of the mask as the others', and so another exchange."""
    own = shares._own_shares

    def of_all(site, q, ranks):
        return torch.cat([own(site, q, ranks._replace(rank=n)) for n in range(ranks.size)])

    return mock.patch.multiple(shares, _own_shares=of_all, all_gather=lambda x, *_: x)


def receiving_what_it_sends():
    """The fake group would give it uninitialised memory, on which kernels take other paths and draw other power."""
    return mock.patch.multiple(reshard, all_to_all=lambda flat, *_: flat, awaited=lambda x: x)


def milliseconds(tokens, wrap):
    """Of the forward pass, and of both."""
    torch.compiler.reset()
    shapes = [(1, heads, tokens, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    args = [wrap(torch.randn(shape, device=timing.DEVICE, dtype=torch.bfloat16)).requires_grad_() for shape in shapes]
    compiled = torch.compile(attention, backend="fuseattn", dynamic=False, options={"strict": True})

    def both():
        out = compiled(*args)
        torch.autograd.grad(out, args, out.detach())

    both()
    return [timing.by_the_wall_clock(call, 2) / 1000 for call in (lambda: compiled(*args), both)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=262_144)
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    timing.print_heading(
        "milliseconds", ["Runs", "Forward", "Both passes", "Forward, over an even share", "Both, over it"]
    )
    whole = milliseconds(args.tokens, lambda x: x)
    timing.print_row("Unsharded", *(f"{time:.1f}" for time in whole), "", "")
    for rank in range(args.ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=args.ranks)
        mesh = init_device_mesh(timing.DEVICE, (args.ranks,))
        wrap = functools.partial(DTensor.from_local, device_mesh=mesh, placements=[Shard(2)])
        with scanning_for_every_rank(), receiving_what_it_sends():
            times = milliseconds(args.tokens // args.ranks, wrap)
        over_a_share = (f"{time * args.ranks / total:.2f}" for time, total in zip(times, whole, strict=True))
        timing.print_row(f"Rank {rank}", *(f"{time:.1f}" for time in times), *over_a_share)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
