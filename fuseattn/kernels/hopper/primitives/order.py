"""Finds a work item from its position in the order of `order_plan.py`."""

from .gluon import gl, jit
from .order_plan import Ranking


@jit
def head_and_rank(position: gl.tensor, ranking: Ranking) -> gl.tuple:
    tiles, deferred_tiles, early_heads, late_heads, last_heads = ranking
    kept_tiles = tiles - deferred_tiles
    late_start = early_heads * tiles
    last_start, deferred_start = (
        late_start + (late_heads - last_heads) * kept_tiles,
        late_start + late_heads * kept_tiles,
    )
    if position < late_start:
        start, run, first_head, first_rank = 0, tiles, 0, 0
    elif position < last_start:
        start, run, first_head, first_rank = late_start, kept_tiles, early_heads, 0
    elif position < deferred_start:
        start, run, first_head, first_rank = last_start, last_heads, early_heads + late_heads - last_heads, 0
    else:
        start, run, first_head, first_rank = deferred_start, late_heads, early_heads, kept_tiles
    outer, inner = (position - start) // run, (position - start) % run
    is_interleaved = position >= last_start
    return first_head + gl.where(is_interleaved, inner, outer), first_rank + gl.where(is_interleaved, outer, inner)
