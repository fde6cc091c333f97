"""The launch plan of the latent kernel."""

from __future__ import annotations

from dataclasses import replace

from ....cost.gpus import Gpu
from ...call import Call
from ...common.tma_plan import descriptor, fetchable
from ...launch_plan import LaunchPlan
from ...plan_builder import PlanBuilder
from ...portable.decode.plan import split_keys
from ...portable.prefill.plan import tiles_of
from .config import LatentConfig, latent_widths


def launch_plan(config: LatentConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan = PlanBuilder(call.bindings())
    key_width, value_width = latent_widths(call.k.shape[4], call.v.shape[4])
    tiles = replace(tiles_of(config, call), key_width=key_width, value_width=value_width, loader=config.loader)
    split = split_keys(plan, config, call, tiles)
    # Where nothing is fetched from K and V, their descriptors give only the tiles' type and layout.
    k, v = (fetchable(plan, name) for name in ("k", "v")) if config.loader == "tma" else [fetchable(plan, "q")] * 2
    plan.launch(
        f"{__package__}.kernel:fuseattn_hopper_latent",
        split.programs,
        plan.operand("q"),
        descriptor(k, config.keys, key_width),
        descriptor(v, config.keys, value_width),
        *split.arguments(),
        num_warps=4,
        maxnreg=168,
    )
    split.merge()
    return plan.finish()
