"""A torch.compile backend that turns textbook attention into fused Triton kernels.

The names below and the backend's options are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from .cli import started_as_command
from .errors import DeclinedError, FallbackWarning
from .report.sites import Report, Site

__all__ = [
    "DeclinedError",
    "FallbackWarning",
    "Report",
    "Site",
    "aoti_compile_and_package",
    "explain",
    "fuse",
    "install",
]

# Importing the package registers its operators, which takes torch and seconds. Only the command puts that off.
if TYPE_CHECKING or not started_as_command():
    from .fusion import fuse
    from .integration.explain import explain
    from .integration.install import install
    from .integration.packaging import aoti_compile_and_package
else:

    def __getattr__(name: str) -> object:
        homes = {
            "aoti_compile_and_package": ".integration.packaging",
            "explain": ".integration.explain",
            "fuse": ".fusion",
            "install": ".integration.install",
        }
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], __name__), name)
