"""The sizes of one attention, and what its site asks of a kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.spec import NARROW_FLOAT32_SIZE, NARROW_HEAD_SIZE


def ceil_div(top: int, bottom: int) -> int:
    return (top + bottom - 1) // bottom


def power_of_two(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class RowWork:
    """Elementwise work that the kernel does on an operand or on its result, for each element."""

    operations: int = 0
    loaded_bytes: int = 0
    scattered: bool = False  # whether a load cannot take adjacent features at once
    stored: bool = False  # whether it only loads the rows, gathered or quantised, and scales them
    gathers: bool = False
    aligned: bool = False  # whether it can load those rows eight elements at a time
    stored_itemsize: int = 0  # of aligned rows that it only loads, and perhaps scales by blocks of features
    is_e4m3: bool = False  # whether the rows that it loads are quantised as the FP8 kernel takes them


@dataclass(frozen=True)
class Problem:
    heads: int  # of keys and values, over the whole batch
    group: int  # query heads that share each of them
    queries: int
    keys: int
    key_size: int
    value_size: int
    itemsize: int
    density: float = 1.0  # the share of the scores that the mask leaves to compute
    masked_by_data: bool = False  # if so, `density` is only a bound
    rows_masked_by_data: bool = False  # whether that data differs from query to query
    packs_documents: bool = False  # whether the mask of a self-attention asks for keys with their query's label
    unequal_sequences: int = 0  # their number, where each may have another number of keys to visit
    packable: bool = True  # whether a group's heads share a mask, and so can share a tile
    tma: bool = True  # whether the operands' layouts suit the copy engine
    is_interpreted: bool = False  # whether Triton's interpreter will run it, which has no Gluon
    score_operations: int = 1  # for each score in a tile that the mask leaves whole
    score_loads: int = 0  # loads that differ from score to score, in any tile
    key_loads: int = 0  # loads that differ from key to key, in any tile
    key_vectors: int = 0  # parts of the score that a Hopper kernel would hold in shared memory
    row_words: int = 2  # of 32 bits, that the backward pass fetches for each query
    staged_itemsize: int = 0  # of a matrix of biases or a mask that TMA can fetch, if there is one
    schedule_tile: tuple[int, int] | None = None  # a schedule's (queries, keys), which the kernel's tile must divide
    has_softmax: bool = True  # if not, the scores are the weights
    exact_softmax: bool = False  # whether the lazy softmax is ruled out, by a use of the true maximum or by dropout
    has_headroom: bool = False  # whether a weight may grow far past one: it is bfloat16, and takes no gradient
    latent: bool = False  # whether the values are part of the keys, and `key_size` counts only the rest
    batch_invariant: bool = False
    deterministic: bool = False  # whether gradients must be summed in a fixed order
    tf32: bool = False  # whether float32 operands are multiplied in TF32, and not in bfloat16 pieces
    fp8: bool = False  # whether the FP8 kernel is allowed
    on_queries: RowWork | None = None
    on_keys: RowWork | None = None
    on_values: RowWork | None = None
    on_result: RowWork | None = None

    @property
    def is_wide(self) -> bool:
        return not self.latent and max(self.key_size, self.value_size) > NARROW_HEAD_SIZE

    @property
    def crowds_registers(self) -> bool:
        """Whether a kernel that holds whole rows of float32 queries spills them."""
        return self.itemsize == 4 and self.summed_size > NARROW_FLOAT32_SIZE

    @property
    def mask_edges(self) -> int:
        """A guess at those that a row crosses: a sparse mask is a window, and any other is causal."""
        return 2 if self.density < 0.4 else 1

    @property
    def suits_lazy_walk(self) -> bool:
        """A bias may rise without limit along the keys, and padding may hide whole rows. Such walks are made twice."""
        is_only_scaled = self.score_operations <= 1 and not (self.score_loads or self.key_loads or self.on_values)
        may_grow = self.has_headroom and self.itemsize == 2 and not self.exact_softmax
        return may_grow and is_only_scaled and not self.masked_by_data

    @property
    def summed_size(self) -> int:
        """The length of a dot product."""
        return self.key_size + self.value_size * self.latent

    @property
    def query_bytes(self) -> int:
        """Of the queries and the result."""
        return self.heads * self.group * self.queries * (self.summed_size + self.value_size) * self.itemsize

    @property
    def value_bytes(self) -> int:
        return self.heads * self.keys * self.value_size * self.itemsize

    @property
    def key_bytes(self) -> int:
        """Of the keys and the values."""
        return self.heads * self.keys * (self.key_size + self.value_size) * self.itemsize
