"""The entry that `torch.compile(model, backend="fuseattn")` finds."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from .errors import logger
from .fusion import rewrite
from .options import OPTION_NAMES, Options
from .passes import torch_private as private
from .passes.shield import Shield
from .report.sites import Site
from .version import source_hash


class Backend:
    """Fuses attention, then hands the graph to Inductor."""

    __name__ = compiler_name = "fuseattn"

    def __call__(
        self,
        graph: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, patches = split_options(mode, options or {})
        sites = rewrite(graph, example_inputs, ours)
        patches = _safeguards(sites, example_inputs) | patches
        earlier = patches.get("joint_custom_pre_pass", private.inductor_setting("joint_custom_pre_pass"))
        patches["joint_custom_pre_pass"] = Shield(earlier, source_hash().encode())
        compiled = private.compile_with_inductor(graph, example_inputs, patches)
        for site in sites:  # only now, since Dynamo may abandon a trace while Inductor is at work
            logger.log(logging.INFO, "%s", site)
        return compiled

    def reset(self) -> None:
        private.reset_cuda_graphs()


def _safeguards(sites: list[Site], inputs: Sequence[Any]) -> dict[str, bool]:
    """Turns off two GPU optimisations of Inductor's where they break eager's results around attention."""
    off = []
    if sites:  # it may view a padded buffer and then lay it out anew, which scrambles a rotary embedding
        off.append("comprehensive_padding")
    trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    if not trains and not all(site.fused for site in sites):  # a padded matmul's strides leak into the result
        off.append("shape_padding")
    return dict.fromkeys(off, False)


def split_options(mode: str | None, options: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Ours, and the patches to Inductor's configuration. torch takes a mode or options, so options may hold a mode."""
    options = {str(name).replace("-", "_"): value for name, value in options.items()}
    mode = options.pop("mode", mode)
    ours = Options(**{name: options.pop(name) for name in OPTION_NAMES if name in options})
    if mode is not None and mode not in (modes := list(private.inductor_mode_options(None))):
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    inductors = sorted(private.inductor_options()) if options else []
    for name in options.keys() - set(inductors):
        close = difflib.get_close_matches(name, ["mode", *OPTION_NAMES, *inductors], n=1)
        raise ValueError(
            f"unknown option {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}. "
            f"fuseattn's options are mode, {', '.join(OPTION_NAMES)}. "
            f"Inductor's are {', '.join(option for option in inductors if not option.startswith('_'))}"
        )
    patches = private.inductor_mode_options(mode) if mode else {}
    patches = {**patches, **(private.validate_inductor_options(options) if options else {})}
    return replace(ours, autotune=bool(patches.get("max_autotune", private.inductor_setting("max_autotune")))), patches


backend = Backend()
