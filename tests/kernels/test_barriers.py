"""Which barriers leave a kernel's PTX."""

import random

import pytest

from fuseattn.runtime.barriers import with_fewer_barriers

BARRIER = "bar.sync 0, 128;"
MARK, ARRIVAL = "mov.u32 %r1, 0; // each warp arrives if %r2", "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r3], 4;"
LINES = {
    "|": BARRIER,
    "load": "ld.shared.b32 %r4, [%r5];",
    "acquire": "@%p1 ld.global.gpu.acquire.b32 %r4, [%rd5];",
    "matmul": "wgmma.wait_group.sync.aligned 0;",
    "wait": "{ waitLoop: mbarrier.try_wait.parity.shared.b64 complete, [%r3], %r6; @!complete bra.uni waitLoop; }",
    "store": "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r5], {%r4};",
    "global": "@%p2 st.global.b32 [%rd5], %r4;",
    "fence": "fence.proxy.async.shared::cta;",
    "signal": "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r3];",
    "send": "@%p1 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {%r7, %r8}], [%r5];",
    "sent": "cp.async.bulk.wait_group.read 0;",
    "own": "mov.u32 %r1, 0; // stores up to the fence wait for no other warp",
    "comment": "// st.shared.b32 [%r5], %r4;",
    "here": "$L__BB0_1:",
    "maybe": "@%p3 bra $L__BB0_1;",
    "jump": "bra.uni $L__BB0_1;",
    "table": "$L_brx_0: .branchtargets\n$L__BB0_1;\nbrx.idx %r9, $L_brx_0;",
}


def thinned(words):
    """The same words, less the barriers that go."""
    lines = [f"{LINES[word]}\n// {word}" if word != "|" else BARRIER for word in words.split()]
    text = with_fewer_barriers("\n".join([MARK, ARRIVAL, *lines, "ret;"]))
    kept = ("|" if line == BARRIER else line[3:] for line in text.splitlines() if line == BARRIER or line[3:] in LINES)
    return " ".join(kept)


@pytest.mark.parametrize(
    "words",
    [
        "store | load",
        "load | store",
        "global | load",
        "acquire | load",
        "matmul | signal",
        "wait | signal",
        "fence | send",
        "sent | store",
        "here load | matmul store fence maybe",
        "here | load store maybe",
        "store maybe | load here | load",
        "store jump load here | load",
        "store table load here | load",
        "load | own store",
        "load | own store fence store",
        "own store fence | matmul",
    ],
)
def test_a_barrier_between_accesses_that_may_conflict_stays(words):
    assert thinned(words) == words


@pytest.mark.parametrize(
    "words, left",
    [
        ("load | wait matmul", "load wait matmul"),
        ("load | comment", "load comment"),
        ("store fence | | signal | matmul", "store fence | signal matmul"),
        ("matmul | sent | store", "matmul sent | store"),
        ("here | wait matmul | load maybe", "here wait matmul load maybe"),
        ("load | own store fence | signal", "load own store fence | signal"),
    ],
)
def test_the_others_go(words, left):
    assert thinned(words) == left


@pytest.mark.parametrize("seed", range(5))
def test_conflicting_accesses_stay_apart_round_a_loop(seed):
    def meeting(words):
        """The pairs with a store that no barrier parts, over two laps."""
        runs = [run.split() for run in f"{words} {words}".split("|")]
        accesses = [(n, word) for n, run in enumerate(runs) for word in run]
        return {
            (i, j)
            for i, (run, word) in enumerate(accesses)
            for j, (other_run, other) in enumerate(accesses)
            if run == other_run and "store" in (word, other)
        }

    rng = random.Random(seed)
    for _ in range(100):
        body = " ".join(rng.choices(["|", "load", "matmul", "store"], [4, 2, 2, 1], k=10))
        assert meeting(thinned(f"here {body} maybe").removeprefix("here").removesuffix("maybe")) == meeting(body)


def test_each_warp_arrives_for_itself_and_a_second_pass_changes_nothing():
    text = with_fewer_barriers("\n".join([LINES["matmul"], MARK, BARRIER, ARRIVAL]))
    assert "bar.warp.sync -1; elect.sync" in text and "%r2, 0" in text and "_, [%r3]; }" in text and BARRIER not in text
    assert with_fewer_barriers(text) == text


@pytest.mark.parametrize("lines", [[BARRIER, ARRIVAL], [MARK, LINES["here"], BARRIER, ARRIVAL]])
def test_an_arrival_that_no_mark_leads_to_is_left_to_one_thread(lines):
    text = "\n".join([LINES["matmul"], *lines])
    assert with_fewer_barriers(text) == text
