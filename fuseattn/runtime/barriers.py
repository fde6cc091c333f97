"""Removes barriers that a warpgroup does not need from a kernel's PTX.

Triton takes each operation on an mbarrier for a write to shared memory, and has one thread arrive for a whole
warpgroup. So it makes the four warps meet several times in each step. Two changes let them run on:

1. Where a kernel asks through `primitives/barriers.py`, each warp arrives for itself.
2. A barrier goes if, on every path from the barrier before it to the one after it, no access on one side conflicts with
   one on the other. Addresses are ignored: any write conflicts with any access.

The kernel is as correct without these changes, so whatever is not recognised stays as it is.
"""

from __future__ import annotations

import re
from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple


class _Access(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class _Effect(NamedTuple):
    before_barrier: _Access
    after_barrier: _Access


_NO_EFFECT = _Effect(_Access.NONE, _Access.NONE)
_PUBLISHES = _Effect(_Access.WRITE, _Access.NONE)  # other warps may wait for it, but it waits for none of them
_EFFECTS = {  # the first that matches counts
    r"(ld|st)\.param|mbarrier\.arrive\.release\.cta": _NO_EFFECT,  # the latter is a warp's own arrival
    r"ld\.(?!\S*acquire)|ldmatrix|wgmma|mbarrier\.try_wait": _Effect(_Access.READ, _Access.READ),
    r"fence|cp\.async\.bulk\.wait_group": _PUBLISHES,
    # One thread does these for all, so the others must have finished.
    r"mbarrier\.arrive\.shared|cp\.(reduce\.)?async\.bulk\.(tensor\.\dd\.global|commit)": _Effect(
        _Access.NONE, _Access.WRITE
    ),
    r"ld\.|st\.|stmatrix|atom|red\.|cp\.|mbarrier|membar|tensormap|call": _Effect(_Access.WRITE, _Access.WRITE),
}
_STATEMENT = re.compile(
    r"(?P<comment>//.*|\.file.*)|(?P<label>\$L__BB\w+):|\.branchtargets(?P<table>[^;]*);"
    r"|(?P<guard>@!?%?\w+\s+)?(?<![\w.%$])(?P<text>(?:ld|st|wgmma|mbarrier|fence|cp|atom|red|membar|tensormap|call"
    r"|bar|bra|brx|ret)(?:matrix|rier)?\b[^;]*;)"
)
_BARRIER_OF_A_WARPGROUP = re.compile(r"bar\.sync\s+\d+, 128;")
_BARRIER_OF_THE_PROGRAM = re.compile(r"barrier\.sync\s+\d+;")
_OWN_STORES = "// stores up to the fence wait for no other warp"
_ARRIVAL = re.compile(
    r"// each warp arrives if (?P<condition>\S+)(?P<between>(?:(?!\$L__BB|mbarrier).)*?)"
    r"@%p\d+ mbarrier\.arrive\.shared::cta\.b64 _, (?P<address>\[[^]]+\]), 4;",
    re.DOTALL,
)


def with_fewer_barriers(ptx: str) -> str:
    """Unchanged if no warp asks to arrive for itself."""
    ptx, arrivals = _ARRIVAL.subn(_arrival_of_each_warp, ptx)
    if not arrivals:
        return ptx
    for barrier in reversed(_Flow(ptx).needless_barriers()):
        ptx = ptx[: barrier.start()] + ptx[barrier.end() :]
    return ptx


def _arrival_of_each_warp(found: re.Match[str]) -> str:
    """`elect.sync` orders no accesses, so the warp's barrier puts the other lanes' before the arrival."""
    return (
        f"{found['between']}{{ .reg .pred %arrives; bar.warp.sync -1; elect.sync _|%arrives, -1; "
        f"setp.ne.and.b32 %arrives, {found['condition']}, 0, %arrives; "
        f"@%arrives mbarrier.arrive.release.cta.shared::cta.b64 _, {found['address']}; }}"
    )


class _Flow:
    """The statements that touch memory or branch, by their numbers. Branches within inline assembly skip no barrier."""

    def __init__(self, ptx: str) -> None:
        self.statements = [x for x in _STATEMENT.finditer(ptx) if x["comment"] in (None, _OWN_STORES)]
        texts = [statement["text"] or "" for statement in self.statements]
        self.effects = [next((x for pattern, x in _EFFECTS.items() if re.match(pattern, t)), _NO_EFFECT) for t in texts]
        unguarded = {n: text for n, text in enumerate(texts) if not self.statements[n]["guard"]}
        self.of_warpgroups = [n for n, text in unguarded.items() if _BARRIER_OF_A_WARPGROUP.match(text)]
        self.barriers = {*self.of_warpgroups, *(n for n, t in unguarded.items() if _BARRIER_OF_THE_PROGRAM.match(t))}
        self._note_own_stores(texts)
        self.following, self.preceding = self._edges(texts)

    def needless_barriers(self) -> list[re.Match[str]]:
        """Each is judged without those that went before it."""
        for n in self.of_warpgroups:
            before = max((x.before_barrier for x in self._reached(n, self.preceding)), default=_Access.NONE)
            after = max((x.after_barrier for x in self._reached(n, self.following)), default=_Access.NONE)
            if not (before and after and _Access.WRITE in (before, after)):
                self.barriers.remove(n)
        return [self.statements[n] for n in self.of_warpgroups if n not in self.barriers]

    def _reached(self, start: int, edges: dict[int, list[int]]) -> list[_Effect]:
        seen, pending = set(), list(edges[start])
        while pending:
            if (n := pending.pop()) not in seen and (n == start or n not in self.barriers):
                seen.add(n)
                pending += edges[n]
        return [self.effects[n] for n in seen]

    def _note_own_stores(self, texts: list[str]) -> None:
        for mark in (n for n, statement in enumerate(self.statements) if statement["comment"]):
            end = next(n for n in range(mark + 1, len(texts)) if not texts[n].startswith(("stmatrix", "st.shared")))
            if texts[end].startswith("fence"):
                self.effects[mark:end] = [_PUBLISHES] * (end - mark)

    def _edges(self, texts: list[str]) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        labels = {statement["label"]: n for n, statement in enumerate(self.statements) if statement["label"]}
        following, preceding = defaultdict(list), defaultdict(list)
        for n, (statement, text) in enumerate(zip(self.statements, texts, strict=True)):
            targets = [labels[name] for name in re.findall(r"\$L__BB\w+", statement["table"] or text)]
            leaves = text.startswith(("ret", "brx")) or (text.startswith("bra") and targets)
            if (statement["guard"] or not leaves) and n + 1 < len(texts):
                targets.append(n + 1)
            following[n] = targets
            for target in targets:
                preceding[target].append(n)
        return following, preceding
