"""The entry that `torch.compile(model, backend="fuseattn")` finds."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..errors import logger, warn_of_fallback
from ..fusion import findings_of, hazards_in
from ..options import OPTION_NAMES, Options
from ..passes.listing.causes import may_hold_attention
from ..report.findings import Finding
from ..report.sites import Site
from ..torch_private.autograd import is_in_dual_level
from ..torch_private.inductor import (
    Inductor,
    compile_with_inductor,
    inductor_error,
    inductor_mode_options,
    inductor_options,
    inductor_setting,
    reset_cuda_graphs,
    validate_inductor_options,
)
from ..torch_private.precompile import is_in_aot_compile, keep_out_of_precompile_cache, serializable
from ..version import source_hash
from . import checkpoint_policy, direct_calls, wrappers
from .disable_inductor_sdpa import DisableInductorSdpa
from .inductor_pass import InductorPass
from .keep_draws import KeepDraws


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
        return compile_graph(graph, example_inputs, *split_options(mode, options or {}), compile_with_inductor)

    def reset(self) -> None:
        reset_cuda_graphs()


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], ours: Options, patches: dict[str, Any], inductor: Inductor
) -> Callable[..., Any]:
    """The work of both the backend and `install`, which reach Inductor in different ways."""

    def lowered(graph: fx.GraphModule, findings: list[Finding]) -> tuple[Callable[..., Any], wrappers.Checks]:
        checks = wrappers.Checks(wrappers.trains_attention(graph), hazards_in(findings))
        if checks.are_needed:
            keep_out_of_precompile_cache(graph)
        checkpoint_policy.save_sites_like_sdpa(graph)
        if is_in_dual_level():  # Dynamo guards the level, and Inductor would drop the tangents of the inputs
            return graph, checks
        return inductor(graph, inputs, _all_patches(inputs, findings, patches)), checks

    original = wrappers.snapshot(graph) if may_hold_attention(graph) else graph
    findings = findings_of(graph, inputs, ours)
    try:
        compiled, checks = lowered(graph, findings)
    except inductor_error() as error:
        if not any(finding.site.runs_as == "sdpa" for finding in findings):
            raise
        # On a CPU, Inductor 2.11 writes invalid C++ for a padding mask of dynamic length, which a site absorbs.
        graph = wrappers.snapshot(original)
        findings = findings_of(graph, inputs, replace(ours, is_for_inductor=False))
        compiled, checks = lowered(graph, findings)
        warn_of_fallback("Inductor failed on a graph whose SDPA was left to torch; taking that over", error)
    for finding in findings:  # only now, since Dynamo may abandon a trace while Inductor is at work
        logger.log(logging.INFO, "%s", finding.site)
    checked = checks.around(compiled, original)
    return serializable(checked, compiled, checks.once_loaded) if is_in_aot_compile() else checked


def _all_patches(inputs: Sequence[Any], findings: list[Finding], patches: dict[str, Any]) -> dict[str, Any]:
    patches = _safeguards([finding.site for finding in findings if not finding.is_excluded], inputs) | patches
    hooks: dict[str, type[InductorPass]] = {"joint_custom_post_pass": KeepDraws}
    # An excluded site gets all that Inductor would do for it, unless that could spoil a declined one.
    if {finding.is_excluded for finding in findings if not finding.site.fused} != {True}:
        hooks["joint_custom_pre_pass"] = DisableInductorSdpa
    for hook, kind in hooks.items():
        patches[hook] = kind(patches.get(hook, inductor_setting(hook)), source_hash().encode())
    return patches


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
    if mode is not None and mode not in (modes := list(inductor_mode_options(None))):
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    inductors = sorted(inductor_options()) if options else []
    for name in options.keys() - set(inductors):
        close = difflib.get_close_matches(name, ["mode", *OPTION_NAMES, *inductors], n=1)
        raise ValueError(
            f"unknown option {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}. "
            f"fuseattn's options are mode, {', '.join(OPTION_NAMES)}. "
            f"Inductor's are {', '.join(option for option in inductors if not option.startswith('_'))}"
        )
    patches = inductor_mode_options(mode) if mode else {}
    patches = {**patches, **(validate_inductor_options(options) if options else {})}
    tunes, repeats = (patches.get(name, inductor_setting(name)) for name in ("max_autotune", "deterministic"))
    ours = replace(ours, autotune=bool(tunes and not repeats), calibrate=ours.calibrate and not repeats)
    return replace(ours, is_for_inductor=True), patches


backend = Backend()
direct_calls.register()
