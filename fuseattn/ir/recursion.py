"""Recursion over graphs that share their parts: each call is made once, and no depth overflows Python's stack."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_DEPTH = 12  # of one function's calls to itself


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Hashable, ...]
    keywords: tuple[tuple[str, Hashable], ...]


class _Outcome(NamedTuple):
    result: Any = None
    error: Exception | None = None


class _TooDeep(BaseException):
    """Unwinds to the function's outermost call, which makes this call first and then starts over."""

    def __init__(self, call: _Call) -> None:
        self.call = call


class _State(threading.local):
    def __init__(self) -> None:
        self.outcomes: dict[_Call, _Outcome] = {}
        self.depths: Counter[Callable[..., Any]] = Counter()
        self.scopes = 0


_state = _State()


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Keeps the results of recursive functions until the outermost such block, or call, ends."""
    _state.scopes += 1
    try:
        yield
    finally:
        _state.scopes -= 1
        if not _state.scopes:
            _state.outcomes.clear()


def recursive(function: _Function) -> _Function:
    """Memoises the function and bounds its stack depth.

    A deep call unwinds and is retried, so the function must be safe to interrupt. Its results are shared, so callers
    must not mutate them.
    """

    @functools.wraps(function)
    def wrapper(*args: Hashable, **keywords: Hashable) -> Any:
        call = _Call(function, args, tuple(keywords.items()))
        if (outcome := _state.outcomes.get(call)) is None:
            depth = _state.depths[function]
            if depth >= _MAX_DEPTH:
                raise _TooDeep(call)
            outcome = _run(call) if depth else _run_outermost(call)
        if outcome.error:
            raise outcome.error
        return outcome.result

    return cast(_Function, wrapper)


def _run_outermost(call: _Call) -> _Outcome:
    pending = [call]
    with remembering():
        while pending:
            try:
                _run(pending[-1])
                pending.pop()
            except _TooDeep as deep:
                if deep.call.function is not call.function:
                    raise
                pending.append(deep.call)
        return _state.outcomes[call]


def _run(call: _Call) -> _Outcome:
    _state.depths[call.function] += 1
    try:
        outcome = _Outcome(call.function(*call.args, **dict(call.keywords)))
    except Exception as error:  # the caller that would catch it may have been unwound
        outcome = _Outcome(error=error)
    finally:
        _state.depths[call.function] -= 1
    _state.outcomes[call] = outcome
    return outcome
