"""The contract between a kernel's skeleton and the code that is generated for a site. Needs no Triton.

A skeleton takes a `Source` as one constexpr, usually called `site`. It calls the functions of the text, and branches
at compile time on the facts. Every function takes `captured` last: see `captured.py`. `at` is a `Head`, `tile` is a
`ScoreInputs`, and `query`, `key` and `feature` are tensors of indices that broadcast against each other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar


class Head(NamedTuple):
    """Which head of Q a tile belongs to."""

    batch: Any
    head: Any  # of K and V
    group: Any  # which of the heads of Q that share it


class KeyBits(NamedTuple):
    """A Hopper thread's keys as the bits of one word, so that a mask takes no comparison for each score."""

    own_first_key: Any
    bit: Any  # for each key of the tile
    offset: Any  # of each key from `own_first_key`, as a float
    words: Any  # the results of `words`, as columns


class ScoreInputs(NamedTuple):
    """What a kernel has fetched or computed for a tile of scores. The generated code loads all else itself."""

    dots: Any  # Q K^T, or its transpose
    key_bits: Any = None  # a `KeyBits`, in the Hopper kernels
    key_vectors: Any = None  # the results of `key_vectors`, in the Hopper kernels
    query_vectors: Any = None  # those of `query_vectors`, in the Hopper backward kernel
    staged: Any = None  # the tile of a bias or mask that came by TMA
    source: Any = None  # the result of `source`, in the kernel of a learned tensor; or the tangent of `dots`


@dataclass(frozen=True)
class ForwardFacts:
    """The functions of the text are:

    | Function | Gives |
    |---|---|
    | `masked`, `unmasked(tile, at, query, key)` | the scores of a partly masked tile, and of a full one |
    | `key_ranges(at, first_query, last_query)` | start and stop of the keys to visit, then of the unmasked ones |
    | `output(weighted, row_max, row_sum, at, query, feature)` | the result |
    | `row_outputs(row_max, row_sum, at, query)` | a tuple of numbers for each row |
    | `dropout_mask(tile, at, query, key)` | which weights stay |
    | `q`, `k`, `v(at, position, feature)` | a computed operand in pieces, or for a gathering loader its addresses |
    | `k_scale`, `v_scale(at, key)` | the scales of a quantized operand |
    | `k_scales`, `v_scales(at, key)` | in the latent kernel, its scales for equal blocks of the features |
    | `prefetch_k_lookups`, `prefetch_v_lookups(at, key)` | there, nothing: they warm the caches for a page table |
    | `word_loads(at, query, first_key)` | what a tile's separable conditions load |
    | `words(at, query, first_key, loaded)` | their bits: see `key_bits.py` |
    | `key_vectors(at, key)` | the parts of the score that do not depend on the query |
    | `staged_offset(at)` | where a head's matrix begins in the staged tensor |
    | `row_scale(at, query)` | in FP8, a factor of the dot products |
    | `prefetch_rows`, `prefetch_queries`, `prefetch_results(at, query, feature)` | nothing: they warm the caches |

    All but the first five exist only where the facts or the setting call for them.
    """

    half: bool  # whether the operands have 16 bits, which allows approximations
    has_softmax: bool  # if not, `masked` and `unmasked` give the weights themselves
    masked_scale: float | None  # a positive factor that `masked` leaves to the softmax, or None if it gives the score
    unmasked_scale: float | None
    has_dropout: bool
    has_words: bool
    vector_count: int  # of `key_vectors`
    vectors_read_group: bool
    vector_types: tuple[str, ...]
    unmasked_reads_vectors: bool
    unmasked_reads_staged: bool
    latent: bool  # whether a key begins with its value
    has_row_outputs: bool
    residual_shift: int  # see `ir/residual.py`; zero for no residual
    trains: bool  # whether a backward pass will use the row outputs
    prefetches_rows: bool
    prefetches_queries: bool
    prefetches_results: bool
    q_piece: int = 0  # features in each piece that `q` gives, or zero if the operand is read as it is
    k_piece: int = 0
    v_piece: int = 0
    k_scaled: str = ""  # "once" or "each key", if the pieces are quantized and the skeleton applies `k_scale`
    v_scaled: str = ""
    k_in_float16: bool = False  # whether quantized pieces enter the matmul as float16
    v_in_float16: bool = False
    masked_proportional: bool = False  # in FP8: whether `masked` only scales and hides, so scales may follow it
    unmasked_proportional: bool = False
    scales_weights: bool = False  # in FP8: whether the first key vector is log2 of a scale for each value


@dataclass(frozen=True)
class BackwardFacts:
    """The functions of the text are:

    | Function | Gives |
    |---|---|
    | `masked`, `unmasked(tile, at, query, key)` | the scores, and their derivative over `factor` |
    | `row_factor(row_max, row_sum, at, query)` | what turns a row's exponentials into its weights |
    | `key_ranges`, `dropout_mask`, `key_vectors`, `staged_offset` | as in the forward pass |
    | `word_loads`, `words` | as there, but with the queries and the keys exchanged, in `captured` too |
    | `query_vectors(at, query)` | the parts of the score that do not depend on the key |
    | `source(at, query, key)` | the tile of a learned matrix |

    The derivative is by the dot products, or by the load whose gradient is wanted.
    """

    half: bool
    has_softmax: bool
    factor: float  # the constant part of the derivative, which a kernel applies once, at the end
    masked_scale: float | None  # as in `ForwardFacts`
    unmasked_scale: float | None
    masked_derivative_varies: bool  # whether it is other than one
    unmasked_derivative_varies: bool
    masked_is_light: bool  # whether the function needs no registers for a second tile
    unmasked_is_light: bool
    has_dropout: bool
    has_words: bool
    key_vector_count: int
    query_vector_count: int
    query_vector_kinds: str  # a letter each: f float32, i int32, l int64
    unmasked_reads_staged: bool
    hidden_below: float  # a row whose maximum is lower has all its keys behind a finite mask
    fetches_origin: bool  # whether ordinary rows have an origin: see `backward/row_stats.py`
    residual_shift: int


@dataclass(frozen=True)
class ScheduleFacts:
    """The functions of the text are:

    | Function | Gives for each key |
    |---|---|
    | `classify(at, first_query, last_query, query, key)` | whether any query sees it, none masks it, and all see it |
    | `may_see`, with the same arguments | whether any query may see it, by the parts of the mask that need no scan |
    | `anchor(at, query, key)` | whether it keeps the row from being hidden altogether |
    """

    needs_anchor: bool  # whether the mask is a finite constant, so that a hidden row must visit every key
    scans_tiles: bool  # whether `classify` evaluates whole tiles, and not their edges alone
    screens: bool  # whether there is a `may_see`, to spare it most of those


@dataclass(frozen=True)
class OperandFacts:
    """The functions are `row(at, position, feature)`, which gives the operand in pieces, and `scale(at, key)`."""

    piece: int  # features in each piece, or zero if there is no `row`
    is_scaled: bool  # whether there is a `scale`


Facts = TypeVar("Facts", covariant=True)


@dataclass(frozen=True)
class Source(Generic[Facts]):
    text: str  # plain functions, which `generated.py` decorates
    facts: Facts  # one of the dataclasses above, or None
