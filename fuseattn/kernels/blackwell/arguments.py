"""The constants of the Blackwell kernel. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass

from ..portable.prefill.arguments import PrefillTiles


@dataclass(frozen=True)
class Tiles(PrefillTiles):
    polynomial: bool  # both as in `BlackwellConfig`
    specialised: bool
