"""Attention whose keys are divided among ranks. Its spec counts queries and keys from the start of the whole sequence.

The operators call the ordinary ones on parts of it, and communicate in between. A kernel that fails to build gives
way inside those, so it changes no exchange.
"""

from . import operators, reshard

__all__ = ["operators", "reshard"]
