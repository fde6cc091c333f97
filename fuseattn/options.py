"""fuseattn's own options. All others belong to Inductor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase

from .ir.policy import VARIANTS


@dataclass(frozen=True)
class Options:
    variant: str | None = None  # "prefill" or "decode", in place of the cost model's choice
    strict: bool = False  # whether a declined attention is an error
    take_over_sdpa: bool = True  # whether to fuse SDPA, flex_attention and torch's other attentions too
    batch_invariant: bool = False  # whether a sequence's attention must give the same bits in any batch
    fp8_prefill: bool = False  # whether prefill may round to FP8 where that is faster
    exclude: str | Sequence[str] = ()  # names of modules, or patterns, whose attention is left alone
    link_bandwidth: float = 450e9  # between ranks that share a sequence, in bytes a second each way: an H100's NVLink
    calibrate: bool = True  # whether a site's first call checks and times the kernels, on a GPU that is not measured
    # The backend sets these:
    autotune: bool = False  # whether to time the best plans, as Inductor's max_autotune asks
    is_for_inductor: bool = False  # if so, on a device with no kernels of ours, Inductor keeps all that it does well

    def __post_init__(self) -> None:
        if self.variant is not None and self.variant not in VARIANTS:
            raise ValueError(f"unknown variant {self.variant!r}; the variants are {' and '.join(map(repr, VARIANTS))}")
        for name in ("strict", "take_over_sdpa", "batch_invariant", "fp8_prefill", "calibrate"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"the option {name!r} takes True or False, not {value!r}")
        if not (isinstance(self.exclude, Collection) and all(isinstance(name, str) for name in self.exclude)):
            raise TypeError(f"the option 'exclude' takes a module's name or a list of names, not {self.exclude!r}")
        if type(self.link_bandwidth) not in (int, float) or not 0 < self.link_bandwidth < math.inf:
            raise ValueError(f"the option 'link_bandwidth' takes bytes a second, not {self.link_bandwidth!r}")
        if self.fp8_prefill and self.batch_invariant:
            raise ValueError("fp8_prefill and batch_invariant exclude each other: FP8's scales depend on the padding")

    def excluding(self, module: str) -> str | None:
        """The first pattern that names this module, or one that holds it."""
        names = [*itertools.accumulate(module.split("."), "{}.{}".format)]
        patterns = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        return next((x for x in patterns if any(name == x or fnmatchcase(name, x) for name in names)), None)


BACKEND_DEFAULTS = Options(is_for_inductor=True)
OPTION_NAMES = tuple(field.name for field in fields(Options) if field.name not in ("autotune", "is_for_inductor"))
