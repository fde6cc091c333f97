"""A pass of ours in one of Inductor's hooks, which runs after whatever the user put there."""

from __future__ import annotations

import abc
from typing import Any

from torch import fx

from ..torch_private.inductor import custom_pass_base


class InductorPass(custom_pass_base()):  # type: ignore[misc]
    def __init__(self, earlier: Any, version: bytes) -> None:
        """`earlier` is what the user set for the same hook: nothing, a pass or a list of them."""
        self._earlier = list(earlier) if isinstance(earlier, (list, tuple)) else [earlier] if earlier else []
        self._version = version

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        self.run(graph)

    @abc.abstractmethod
    def run(self, graph: fx.Graph) -> None: ...

    def uuid(self) -> Any:
        """None, which turns the caches off, if the user's pass cannot be identified."""
        others = [getattr(earlier, "uuid", lambda: None)() for earlier in self._earlier]
        return None if None in others else (self._version, *others)
