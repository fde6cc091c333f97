"""Every use of a private torch API, so that a new release breaks one folder at most."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
