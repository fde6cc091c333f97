"""The scales of the quantized operands, as the FP8 kernel reads them. A number is quantized * scale."""

from ...common.walk import key_start
from ..forward.arguments import ScaleSizes
from ..forward.state import Item, Warpgroup
from ..primitives.gluon import aggregate, gl, jit
from ..primitives.matmuls import ROWS, zeros

_ONE_EIGHTH = gl.constexpr(0x20)  # in FP8


@aggregate
class Scaling:
    """What a warpgroup holds in FP8 alone. In place of a pointer, an operand that has no table of scales has 0."""

    q: gl.tensor  # a scale for each query
    k: gl.tensor  # one for each tile of keys
    v: gl.tensor
    sizes: ScaleSizes
    summing_matrix: gl.shared_memory_descriptor


@jit
def summing_matrix(tiles: gl.constexpr) -> gl.shared_memory_descriptor:
    """Eight columns of one eighth, with which the tensor cores sum the weights as they were rounded."""
    eighths = gl.full([8, tiles.keys], _ONE_EIGHTH, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    matrix = gl.allocate_shared_memory(gl.float8e4nv, [1, 8, tiles.keys], gl.NVMMASharedLayout(128, 8, 2))
    matrix.index(0).store(eighths.to(gl.float8e4nv, bitcast=True))
    return matrix


@jit
def query_scales(wg: Warpgroup, item: Item) -> gl.tensor:
    """Those of Q, times the site's own factor for each row."""
    at, sizes = item.at, wg.fp8.sizes
    query = item.first_query + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(wg.tiles.keys, 32).type.layout))
    scales = gl.full([ROWS], 1.0, gl.float32, query.type.layout) * wg.site.row_scale(at, query, wg.captured)
    if wg.fp8.q.dtype.is_ptr():
        owner = (at.batch.to(gl.int64) * sizes.heads + at.head) * sizes.groups + at.group
        scales *= gl.load(wg.fp8.q + owner * sizes.padded_queries + query)
    return scales


@jit
def tile_scales(wg: Warpgroup, item: Item, step: gl.tensor) -> gl.tuple:
    """Of K and of V."""
    first_tile = (item.at.batch * wg.fp8.sizes.heads + item.at.head) * wg.fp8.sizes.key_tiles
    tile = first_tile + key_start(step, item.walk, wg.schedule, wg.tiles) // wg.tiles.keys
    return [gl.load(table + tile) if table.dtype.is_ptr() else gl.to_tensor(1.0) for table in (wg.fp8.k, wg.fp8.v)]
