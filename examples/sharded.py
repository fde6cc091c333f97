"""Plain attention over a sequence that no rank holds in full. It runs on GPUs or on CPUs:

torchrun --nproc-per-node 4 examples/sharded.py
"""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

WINDOW = 200


def attention(q, k, v, position):
    distance = position[:, None] - position
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill((distance < 0) | (distance > WINDOW), -math.inf).softmax(-1) @ v


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    whole = *torch.randn(3, 1, 8, 1024, 64).to(device), torch.arange(1024, device=device)
    shards = [distribute_tensor(x, mesh, [Shard(2) if x.dim() == 4 else Replicate()]) for x in whole]

    out = torch.compile(attention, backend="fuseattn", options={"strict": True})(*shards)
    torch.testing.assert_close(out.full_tensor(), attention(*whole), atol=1e-4, rtol=1e-4)
    if dist.get_rank() == 0:
        print("Matches eager.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
