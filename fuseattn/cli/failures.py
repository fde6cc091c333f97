"""Failures as one line that names the cause."""

from __future__ import annotations

import contextlib
import importlib.util
import textwrap
from collections.abc import Iterator

_LONGEST_CAUSE = 300


class BadInput(Exception):
    """Its text is the line that the user sees."""


def cause(error: BaseException) -> str:
    # Dynamo wraps what a backend or a traced operator raised in pages of its own.
    while type(error).__module__.startswith("torch._dynamo") and (inner := error.__cause__ or error.__context__):
        error = inner
    if type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException"):
        return f"it reads a tensor's values ({error}), and has no weights here; build it in a factory"
    if "_apply(): Couldn't swap" in str(error):
        return "it converts its weights as it runs, and has none here; build it in a factory"
    paragraph = textwrap.shorten(str(error).strip().split("\n\n")[0], _LONGEST_CAUSE, placeholder=" ...")
    return f"{type(error).__name__}: {paragraph}" if paragraph else type(error).__name__


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Around the user's code, which may raise anything or exit."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{what}: {cause(error)}") from error


def require(package: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise BadInput(f"{purpose} needs {package}: pip install 'fuseattn[{extra}]'")
