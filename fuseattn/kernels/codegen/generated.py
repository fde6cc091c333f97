"""Turns generated source into Triton functions, bundled so that a kernel takes them as one constexpr."""

from __future__ import annotations

import functools
import hashlib
import linecache
import types
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from ..devices import INTERPRETING
from . import helpers, key_bits
from .contract import Source

math: Any
if INTERPRETING:
    from .interpreted_math import Math

    math = Math()
else:
    from triton.language.extra.cuda import libdevice

    math = libdevice


class Generated:
    """A namespace of device functions and constants. Triton keys its caches on the `repr`."""

    q = k = v = tl.constexpr(0)  # in place of the function, for an operand that is read as it is

    def __init__(self, given: Source[Any]) -> None:
        source, facts = given.text, vars(given.facts) if given.facts else {}
        name = f"fuseattn_generated_{_digest(source)}"
        filename = f"<{name}_{_digest(repr(facts))}>"
        # Triton reads a function's source back. With no modification time, the entry survives checkcache().
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        weakref.finalize(self, linecache.cache.pop, filename, None)
        scope: dict[str, Any] = {"__name__": name, "tl": tl, "helpers": helpers, "key_bits": key_bits, "math": math}
        exec(compile(source, filename, "exec"), scope)
        functions = {key: triton.jit(value) for key, value in scope.items() if isinstance(value, types.FunctionType)}
        vars(self).update(functions, **{k: tl.constexpr(v) if type(v) is int else v for k, v in facts.items()})
        keys = [] if INTERPRETING else [function.cache_key for function in functions.values()]
        self._name = f"site_{_digest(repr((source, keys, facts)))}"

    def __repr__(self) -> str:
        return self._name

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class _Constants:
    def __init__(self, fields: Any) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(fields).items()})
        self._name = repr(fields)

    def __repr__(self) -> str:
        return self._name


@functools.lru_cache(maxsize=1024)
def constants(fields: Hashable) -> Any:
    """A frozen dataclass as one constexpr argument, whose attributes are constexpr too."""
    return _Constants(fields)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


_alive: weakref.WeakValueDictionary[Hashable, Generated] = weakref.WeakValueDictionary()


def from_source(source: Source[Any]) -> Generated:
    """Specs that differ only in their static sizes often print alike, and then share their functions."""
    return _alive.get(source) or _alive.setdefault(source, Generated(source))


@functools.lru_cache(maxsize=1024)
def jitted(source: Source[Any]) -> Generated:
    """What a kernel takes for the source. The latest ones stay alive, whether or not a launch holds them."""
    return from_source(source)
