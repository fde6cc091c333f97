"""What a command works on: a model and the inputs of one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..failures import BadInput, require


@dataclass(frozen=True)
class Request:
    """A target's name, and the flags that shape it."""

    name: str
    batch: int | None
    seq: int | None
    decode: bool
    dtype: str | None
    train: bool

    @property
    def flags(self) -> dict[str, Any]:
        """Those that were given, and that a target must be built for."""
        return {name: value for name in ("batch", "seq", "decode", "dtype") if (value := getattr(self, name))}


@dataclass(frozen=True)
class Target:
    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    note: str = ""  # what was chosen for the user
    exported: bool = False


def load(request: Request, device: str | None) -> Target:
    """Without a device to run on, the target need only be traceable, and may have no weights."""
    if request.name.startswith("hf:"):
        require("transformers", "hf", "an hf: target")
        from .hugging_face import load
    elif request.name.lower().endswith(".pt2"):
        from .archive import load
    elif request.name.lower().endswith(".py"):
        raise BadInput(f"name the function that builds the model, as in {request.name}:factory")
    elif ":" in request.name:
        from .factory import load
    else:
        raise BadInput(f"'{request.name}' is not file.py:factory, module:factory, hf:NAME_OR_FOLDER or a .pt2 file")
    return load(request, device)
