"""An item's part of dQ = dS K. dS passes through the `Exchange`, and each warpgroup computes a part of the product.

In its turn, warpgroup 1 finds this step's dS complete. Warpgroup 0 is half a step ahead, so it multiplies the dS of
the previous step, and has one product left over when the item ends.

| `tiles.d_q_exit` | A product is |
|---|---|
| "store" | Stored to dQ by TMA, since the keys are one tile |
| "carry" | Added to that of the earlier keys, which the same thread left in `dq_carried`. The last keys store the sum |
| "accumulate" | Added to the float32 `dq_accum` by TMA. Its blocks hold the products in the order of the registers |
| "atomics" | The same, but straight from the registers |
"""

from ...backward.row_stats import number_of
from ...common.coordinates import KV_LEN
from ..primitives.gluon import barrier, fence_async_shared, gl, jit, tma, tma_add, warpgroup_mma
from ..primitives.matmuls import ROWS, opaque_to_compiler, zeros
from .operands import k_and_v
from .results import padded, send_result
from .state import Step, Warpgroup, Work, locate_step

_FLAT = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@jit
def _own_features(wg: Warpgroup, k: gl.tuple) -> gl.shared_memory_descriptor:
    """One of K's two chunks, or half of its only one. Where the features are too few for that, all."""
    own = k[wg.number % len(k)]
    return own.slice(wg.number * own.shape[1] // 2, own.shape[1] // 2, dim=1) if own.shape[1] > ROWS else own


@jit
def start_d_q(wg: Warpgroup, work: Work, count: gl.tensor, carried: gl.tensor) -> gl.base_value:
    """Some of the features, or all of them for half of the queries. `carried` may be None."""
    k = _own_features(wg, k_and_v(wg, work, count)[0])
    d_scores = wg.exchange.buffers.index(opaque_to_compiler((count + (wg.number - 1)) & 1, count))
    if wg.tiles.key_width == ROWS:
        d_scores = d_scores.slice(wg.number * ROWS, ROWS, dim=1)
    total = zeros(k.shape[1]) if carried is None else carried
    return warpgroup_mma(d_scores.permute([1, 0]), k, total, use_acc=carried is not None, is_async=True)


@jit
def place_of(wg: Warpgroup, step: Step, number: gl.tensor) -> gl.tensor:
    """Where the warpgroup's part of a step goes: a block of `dq_accum`, or without that the step's own number."""
    if wg.tiles.d_q_exit == "store" or wg.tiles.d_q_exit == "carry":
        place = number
    else:
        owner = number_of(step.at, wg.grid)
        place = (owner * (wg.grid.padded_queries // wg.tiles.step) + step.first_query // wg.tiles.step) * 2 + wg.number
    return place


@jit
def load_carried(wg: Warpgroup, work: Work, place: gl.tensor) -> gl.tensor:
    """The sum over the earlier tiles of keys."""
    exists = (work.item.first_key > 0) & (place >= 0)
    width: gl.constexpr = _own_features(wg, wg.channels.keys.both_tiles(work.key_slot)[0]).shape[1]
    flat = gl.load(_carried_block(wg, work, place, width), exists, 0.0, cache_modifier=".cg")
    tile = flat.reshape([width // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([ROWS, width])
    return gl.convert_layout(tile, zeros(width).type.layout, assert_trivial=True)


@jit
def send_d_q(wg: Warpgroup, work: Work, d_q: gl.tensor, place: gl.tensor) -> None:
    """A place of -1 drops it."""
    give_up_d_q(wg, work, d_q, place)
    if wg.tiles.d_q_exit == "accumulate":
        fence_async_shared()
        barrier()
    start_adding_d_q(wg, place)


@jit
def give_up_d_q(wg: Warpgroup, work: Work, d_q: gl.tensor, place: gl.tensor) -> None:
    """The first half of `send_d_q`, which frees the registers."""
    if wg.tiles.d_q_exit == "accumulate":
        tma.store_wait(0)
        wg.outputs.buffers.index(wg.number).store(_in_register_order(padded(d_q, ROWS)).reshape([16, 256]))
    elif place >= 0:
        if wg.tiles.d_q_exit == "atomics":
            _add_by_atomics(wg, padded(d_q, ROWS), place)
        elif wg.tiles.d_q_exit == "carry" and work.item.first_key + wg.tiles.owned < wg.captured[KV_LEN]:
            gl.store(_carried_block(wg, work, place, d_q.shape[1]), _flattened(d_q), cache_modifier=".cg")
        else:
            _store(wg, work, padded(d_q, ROWS), place)


@jit
def start_adding_d_q(wg: Warpgroup, place: gl.tensor) -> None:
    """The second half. A proxy fence and a barrier must lie between the two."""
    if wg.tiles.d_q_exit == "accumulate" and place >= 0:
        tma_add(wg.outputs.d_q, [place * 16, 0], wg.outputs.buffers.index(wg.number))


@jit
def _store(wg: Warpgroup, work: Work, d_q: gl.tensor, number: gl.tensor) -> None:
    at, row = locate_step(work.item, number, wg.schedule, wg.tiles)
    if wg.tiles.key_width > ROWS:
        column = gl.to_tensor(wg.number * d_q.shape[1])
    else:
        row, column = row + wg.number * ROWS, gl.to_tensor(0)
    send_result(wg, d_q * wg.site.factor, wg.outputs.d_q, at, row, column)


@jit
def _carried_block(wg: Warpgroup, work: Work, number: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """`dq_carried` is shaped (step, program, warpgroup, element)."""
    block = ((number - work.item.steps.first) * gl.num_programs(0) + gl.program_id(0)) * 2 + wg.number
    return wg.outputs.dq_carried + block.to(gl.int64) * (ROWS * ROWS) + gl.arange(0, ROWS * WIDTH, _FLAT)


@jit
def _in_register_order(d_q: gl.tensor) -> gl.tensor:
    """In this order, each thread gives 16 bytes at once."""
    return d_q.reshape([4, 2, 8, d_q.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])


@jit
def _flattened(d_q: gl.tensor) -> gl.tensor:
    return gl.convert_layout(_in_register_order(d_q).reshape([d_q.numel]), _FLAT, assert_trivial=True)


@jit
def _add_by_atomics(wg: Warpgroup, d_q: gl.tensor, block: gl.tensor) -> None:
    size: gl.constexpr = d_q.numel
    pointers = wg.outputs.d_q + block.to(gl.int64) * size + gl.arange(0, size, _FLAT)
    code: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11}; // $0 $1 $2 $3"
    gl.inline_asm_elementwise(
        code, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [pointers.to(gl.int64), _flattened(d_q)], gl.int32, False, 4
    )
