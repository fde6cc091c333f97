"""A torch.compile backend that turns textbook attention into fused Triton kernels.

The names below and the backend's options are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from .cli import started_as_command
from .errors import DeclinedError, FallbackWarning
from .report.sites import Report, Site

__all__ = ["DeclinedError", "FallbackWarning", "Report", "Site", "explain", "fuse", "install"]

# Importing the package registers its operators, which takes torch and seconds. Only the command puts that off.
if TYPE_CHECKING or not started_as_command():
    from .fusion import fuse
    from .integration.explain import explain
    from .integration.install import install
else:

    def __getattr__(name: str) -> object:
        homes = {"fuse": ".fusion", "explain": ".integration.explain", "install": ".integration.install"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], __name__), name)
