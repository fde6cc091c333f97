"""Numbers and names as a person reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

WIDTH = 80
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def printable(text: str) -> str:
    """A name may hold escape codes, which must not reach a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def tallied(names: Sequence[str]) -> str:
    """Such as `mul x2, add`."""
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def in_bytes(count: float) -> str:
    return _scaled(count, [f"{prefix}B" for prefix in _PREFIXES])


def in_flops(count: float) -> str:
    return _scaled(count, [f"{prefix}FLOP" for prefix in _PREFIXES])


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def in_percent(share: float) -> str:
    """Rounded down, so that a lower bound stays one and only all is 100%."""
    return f"{int(100 * share + 1e-9)}%"


def rounded(number: float) -> str:
    """To three figures, but with every digit before the point."""
    return f"{number:,.0f}" if number >= 999.5 else f"{number:.3g}"


def _scaled(number: float, units: Sequence[str]) -> str:
    """Each unit is a thousand of the one before."""
    power = next((n for n in range(len(units)) if number < 999.5 * 1000**n), len(units) - 1)
    return f"{rounded(number / 1000**power)} {units[power]}"
