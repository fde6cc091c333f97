"""How a site may be run. Nothing here changes what it means."""

from __future__ import annotations

from dataclasses import dataclass

from .spec import SpecError

STEP_QUERIES = 8  # the most in a step of generation
VARIANTS = ("prefill", "decode")


@dataclass(frozen=True)
class Policy:
    variant: str | None = None  # None leaves it to the cost model
    autotune: bool = False  # whether to time the cost model's best plans
    batch_invariant: bool = False  # whether a sequence's result must not depend on the rest of its batch
    dynamic_kv_len: bool = False  # whether the number of keys changes from call to call, as a dynamic cache's does
    fp8: bool = False  # whether prefill may round the operands and the weights to FP8
    uncalibrated: bool = False  # whether to trust the cost model even on a GPU that it was not fitted to

    def __post_init__(self) -> None:
        if self.variant not in (None, *VARIANTS):
            raise SpecError(f"unknown variant {self.variant[:60]!r}")


DEFAULT_POLICY = Policy()
