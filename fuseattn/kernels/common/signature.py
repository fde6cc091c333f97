"""The arguments that several kernels share. Like each folder's `arguments.py`, it needs no Triton.

A kernel's arguments are of five kinds:

| Kind | A launch plan holds | The kernel |
|---|---|---|
| A `NamedTuple` | itself, and the kernel gets `plain(value)` | names the fields again, as in `Operand(*q)` |
| A frozen dataclass of constants | `Constants(value)` | reads constexpr attributes, as in `tiles.keys` |
| A `Source` | itself | calls its functions and reads its facts, as in `site.masked(...)` |
| `captured` | `CapturedRefs.argument(...)` | hands it to the generated functions |
| A tensor, a descriptor, a number or None | a binding: see `launch_plan.py` | |

In a `NamedTuple`, a tensor becomes a pointer, and one that the kernel's constants leave unused is given as 0.
"""

from __future__ import annotations

from typing import Any, NamedTuple

DISTANCE_BLOCK = 256  # entries of a distance table for each program of `fuseattn_tabulate`


def plain(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """A `NamedTuple` as kernels take it. Its optional fields come last, and cost no parameter where they are None."""
    return tuple(field for field in fields if field is not None)


class Operand(NamedTuple):
    """A tensor shaped (batch, head, group, row, feature), with its strides in elements. A row is a query or a key."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    group_stride: Any
    row_stride: Any
    feature_stride: Any
    in_eights: Any = 0  # one if its rows' size and strides are multiples of 8. Triton sees only multiples of 16


class ScheduleTable(NamedTuple):
    """A tile schedule shaped (batch, head, group, tile, entry), or `ScheduleTable(0)` where there is none.

    The stride of an axis that the mask ignores is zero. `schedule.py` describes the entries.
    """

    pointer: Any
    batch_stride: Any = None
    head_stride: Any = None
    group_stride: Any = None
    tile_stride: Any = None


class Grid(NamedTuple):
    """The sizes by which a program's number splits into (batch, head, group, tile), the last varying fastest."""

    heads: Any  # of K and V
    groups: Any  # heads of Q for each of those
    tiles: Any  # of queries, or the blocks of a distance table
