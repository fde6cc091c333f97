"""Device functions for a mask as bits, in the Hopper kernels. In the backward one, read queries for keys.

Four threads share a row of scores, and each holds two of every eight keys. A thread has a word for each of its two
rows, in which its nth key has the nth bit. Where a mask loads something for each key, the warp loads that only once:
lane `4 g + t` takes four `shared_keys`, which are the keys `4 g` to `4 g + 3` of every thread in place `t`.
"""

import triton
import triton.language as tl

_BALLOT = tl.constexpr("vote.sync.ballot.b32 $0, $1, 0xffffffff;")


@triton.jit
def lane() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)


@triton.jit
def own_first_key(first_key: tl.tensor) -> tl.tensor:
    return first_key + (lane() & 3) * 2


@triton.jit
def shared_key(first_key: tl.tensor, keys: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.minimum(own_first_key(first_key) + (lane() >> 2) * 16 + (N // 2 * 8 + N % 2), keys - 1)


@triton.jit
def _keys_below(limit: tl.tensor, own_first: tl.tensor) -> tl.tensor:
    span = tl.minimum(tl.maximum(tl.cast(limit, tl.int32) - own_first, 0), 128)
    return (span >> 3) * 2 + tl.minimum(span & 7, 2)


@triton.jit
def up_to(last: tl.tensor, own_first: tl.tensor) -> tl.tensor:
    count = _keys_below(last + 1, own_first)
    return tl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], tl.int32, True, 1)


@triton.jit
def from_on(least: tl.tensor, own_first: tl.tensor) -> tl.tensor:
    count = _keys_below(least, own_first)
    return tl.inline_asm_elementwise("shl.b32 $0, 0xffffffff, $1;", "=r,r", [count], tl.int32, True, 1)


@triton.constexpr_function
def _ones_apart(distance: int) -> int:
    return sum(1 << n for n in range(0, 63, distance))


@triton.jit
def in_each_period(last: tl.tensor, own_first: tl.tensor, PERIOD: tl.constexpr) -> tl.tensor:
    """Where `key % PERIOD <= last`."""
    last = tl.minimum(tl.cast(last, tl.int32), PERIOD - 1)
    if PERIOD % 8 == 0 and PERIOD <= 128:  # the bits repeat too, so each tile only shifts the same pattern
        pattern = up_to(last, own_first_key(0)).to(tl.uint32).to(tl.uint64) * _ones_apart(PERIOD // 4)
        word = (pattern >> (own_first % PERIOD // 8 * 2).to(tl.uint64)).to(tl.int32)
    else:
        start, word = own_first - own_first % PERIOD, 0
        for n in tl.static_range((PERIOD + 126) // PERIOD + 1):
            word |= from_on(start + n * PERIOD, own_first) & up_to(start + n * PERIOD + last, own_first)
    return word


@triton.jit
def voted(conditions: tl.tuple) -> tl.tensor:
    """From a condition for each of the `shared_keys`."""
    word = 0
    for n in tl.static_range(4):
        ballot = tl.inline_asm_elementwise(_BALLOT, "=r,b", [conditions[n]], tl.int32, False, 1)
        word |= (ballot >> (lane() & 3) & 0x11111111) << n
    return word


def _label_of(row: str, lane: int | str) -> str:
    return f"""mov.b64 {{low, high}}, {row}; shfl.sync.idx.b32 low, low, {lane}, 31, 0xffffffff;
    shfl.sync.idx.b32 high, high, {lane}, 31, 0xffffffff; mov.b64 label, {{low, high}};"""


def _votes_into(word: str) -> str:
    """For the keys that have the `label`."""
    return f"mov.b32 {word}, 0;" + "".join(
        f"""setp.eq.b64 same, label, ${4 + 2 * n}; vote.sync.ballot.b32 bits, same, 0xffffffff;
        shr.u32 bits, bits, place; and.b32 bits, bits, 0x11111111; shl.b32 bits, bits, {n};
        or.b32 {word}, {word}, bits;"""
        for n in range(4)
    )


# The operands come in pairs, one for each row: the words, the rows' labels, and the labels of the four shared keys.
_EQUAL = tl.constexpr(
    """{ .reg .b32 place, low, high, bits, other; .reg .b64 label; .reg .pred same, upper, lower;
    mov.u32 place, %laneid; and.b32 place, place, 3;"""
    + _label_of("$2", 0)
    + _votes_into("$0")
    + """mov.b32 $1, $0; setp.eq.b64 upper, label, $2; setp.eq.b64 lower, label, $3; and.pred same, upper, lower;
    vote.sync.all.pred same, same, 0xffffffff; @same bra.uni DONE;"""
    + _label_of("$3", 31)
    + _votes_into("other")
    + """selp.b32 $0, $0, other, upper; selp.b32 $1, $1, other, lower;
    setp.eq.or.b64 upper, label, $2, upper; setp.eq.or.b64 lower, label, $3, lower; and.pred same, upper, lower;
    vote.sync.all.pred same, same, 0xffffffff; @same bra.uni DONE;
    mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 bits, 1; NEXT_KEYS: .pragma "nounroll";"""
    + "".join(
        _label_of(f"${4 + 2 * n}", "place")
        + """setp.eq.b64 same, label, $2; @same or.b32 $0, $0, bits;
        setp.eq.b64 same, label, $3; @same or.b32 $1, $1, bits; shl.b32 bits, bits, 1;"""
        for n in range(4)
    )
    + "add.u32 place, place, 4; setp.ne.b32 same, bits, 0; @same bra.uni NEXT_KEYS; DONE: }"
)


@triton.jit
def equal(of_rows: tl.tensor, of_keys: tl.tuple) -> tl.tensor:
    """Where a key has its row's label. Mostly a warp's rows have only one or two, and four votes decide each."""
    labels = [of_rows.to(tl.int64)] + [label.to(tl.int64) for label in of_keys]
    return tl.inline_asm_elementwise(_EQUAL, "=&r,=&r" + ",l" * 10, labels, tl.int32, False, 2)


# Sixteen scores of a thread alternate in pairs between two rows. Row by row, ptxas tests a byte at once.
_SELECT = tl.constexpr(
    "{ .reg .b32 both; .reg .pred kept;"
    + "".join(
        f"and.b32 both, ${16 + n}, ${32 + n}; setp.ne.b32 kept, both, 0; selp.f32 ${n}, ${48 + n}, ${64 + n}, kept;"
        for n in sorted(range(16), key=lambda n: n & 2)
    )
    + "}"
)
_SELECT_OPERANDS = tl.constexpr(",".join(["=&f"] * 16 + ["r"] * 32 + ["f"] * 32))


@triton.jit
def select(word: tl.tensor, bit: tl.tensor, chosen: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_SELECT, _SELECT_OPERANDS, [word, bit, chosen, other], tl.float32, True, 16)
