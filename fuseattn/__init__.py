"""A torch.compile backend that turns textbook attention into fused Triton kernels.

The names below and the backend's options are the public interface. Every submodule is private.
"""

from .errors import DeclinedError, FallbackWarning
from .fusion import fuse
from .report.explain import explain
from .report.sites import Report, Site

__all__ = ["DeclinedError", "FallbackWarning", "Report", "Site", "explain", "fuse"]
