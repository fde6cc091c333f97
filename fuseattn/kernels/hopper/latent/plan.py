"""The launch plan of the latent kernel."""

from __future__ import annotations

from dataclasses import replace

from ....cost.describe import unequal_sequences
from ....cost.gpus import Gpu
from ...call import Call
from ...common.layouts import readable_by_tma
from ...common.tma_plan import descriptor, fetchable
from ...launch_plan import LaunchPlan, TensorRef
from ...plan_builder import PlanBuilder
from ...portable.decode.plan import split_keys
from ...portable.prefill.plan import tiles_of
from .arguments import LatentTiles
from .config import LatentConfig, latent_widths


def launch_plan(config: LatentConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan = PlanBuilder(call.bindings())
    key_width, value_width = latent_widths(call.k.shape[4], call.v.shape[4])
    tiles = LatentTiles(
        **vars(replace(tiles_of(config, call), key_width=key_width, value_width=value_width)),
        key_loader=config.key_loader,
        value_loader=config.value_loader,
        gathers=config.gathers,
        shares_prefetches=config.packed % (2 * config.rows) == 0 and not config.widens,
        aligned_queries=readable_by_tma(call.q) and call.k.shape[4] % 8 == call.v.shape[4] % 8 == 0,
        aligned_result=readable_by_tma(call.out) and call.out.shape[4] % 8 == 0,
        registers=(config.registers.follower, *config.registers.loaders),
    )
    split = split_keys(plan, config, call, tiles, config.gathers)
    k, v = _fetched(plan, call, "k", config.key_loader), _fetched(plan, call, "v", config.value_loader)
    # A program that stays fetches its next piece's keys while it stores a result. Unequal pieces are left to the GPU.
    takes_turns = split.programs > gpu.multiprocessors and unequal_sequences(call.spec, *call.q.shape[:2]) <= 1
    plan.launch(
        f"{__package__}.kernel:fuseattn_hopper_latent",
        gpu.multiprocessors if takes_turns else split.programs,
        plan.operand("q"),
        plan.operand(v),
        descriptor(k, config.keys, key_width),
        descriptor(v, config.keys, value_width // 2),
        split.programs if takes_turns else None,
        *split.arguments(),
        num_warps=4,
        maxnreg=config.registers.at_launch,
    )
    split.merge()
    return plan.finish()


def _fetched(plan: PlanBuilder, call: Call, name: str, loader: str) -> TensorRef:
    """Where TMA fetches nothing, any tensor stands in, since its descriptor gives only the tiles' type and layout."""
    if loader == "tma":
        return fetchable(plan, name)
    return plan.given("q") if readable_by_tma(call.q) else plan.buffer(f"no_{name}", (1, 1, 1, 1, 8), call.q.dtype)
