"""What fuseattn raises and warns of."""

from __future__ import annotations

import logging
import re
import warnings

logger = logging.getLogger("fuseattn")


class FallbackWarning(UserWarning):
    """Something failed, so a slower path computed the same result."""


class DeclinedError(RuntimeError):
    """An attention was left unfused under the `strict` option."""


def cause_of(error: BaseException) -> str:
    """The first error of a chain, on one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    # A C++ compiler's output buries its first error among warnings.
    text = found[0] if (found := re.search(r"(?<=\d: )error: .*", str(error))) else str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[-300:]}"


def warn_of_fallback(what: str, error: BaseException | None = None) -> None:
    if error is not None:
        logger.debug(what, exc_info=error)
        what += f" ({cause_of(error)})"
    warnings.warn(f"fuseattn: {what}", FallbackWarning, stacklevel=2)
