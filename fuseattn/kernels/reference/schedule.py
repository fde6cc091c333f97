"""The schedule that needs no kernel: every tile is visited, and masked."""

from __future__ import annotations

import torch

from ..call import Scan


def run(scan: Scan) -> None:
    tiles = scan.table.shape[-1] - 2
    scan.table[..., :2] = tiles
    scan.table[..., 2:] = torch.arange(tiles, device=scan.device)
