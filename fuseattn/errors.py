"""What fuseattn raises and warns of."""

from __future__ import annotations

import logging
import warnings

logger = logging.getLogger("fuseattn")


class FallbackWarning(UserWarning):
    """Something failed, so a slower path computed the same result."""


class DeclinedError(RuntimeError):
    """An attention was left unfused under the `strict` option."""


def warn_of_fallback(what: str, error: BaseException | None = None) -> None:
    if error is not None:
        logger.debug(what, exc_info=error)
        while error.__cause__ is not None:
            error = error.__cause__
        what += f" ({type(error).__name__}: {' '.join(str(error).split())[-300:]})"
    warnings.warn(f"fuseattn: {what}", FallbackWarning, stacklevel=2)
