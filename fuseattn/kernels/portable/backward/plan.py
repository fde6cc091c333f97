"""The launch plan of the portable backward kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ...backward.call import Backward
from ...backward.learned_plan import learned_gradients
from ...backward.plan import BackwardPass, begin, dq_accum_of, narrow, prepare_rows, sum_splits, target_of
from ...launch_plan import Buffer, Constants, LaunchPlan
from .config import PortableBackwardConfig


def launch_plan(config: PortableBackwardConfig, call: Backward, gpu: Gpu) -> LaunchPlan:
    run = begin(call, config)
    dq_accum = dq_accum_of(run, run.heads.key_width) if not config.dq and run.plan.has("d_q") else None
    prepare_rows(run, run.portable_source, max(run.heads.value_width, dq_accum.shape[-1] if dq_accum else 0), dq_accum)
    if (wanted := [name for name in "kv" if run.plan.has(f"d_{name}")]) or dq_accum:
        for names in [wanted] if config.passes == 1 else [[name] for name in wanted]:
            _key_gradients(run, names, dq_accum)
    if dq_accum:
        narrow(run, dq_accum, of_hopper=False)
    query_gradient(run)
    learned_gradients(run, gpu)
    return run.plan.finish()


def _key_gradients(run: BackwardPass, names: Sequence[str], dq_accum: Buffer | None) -> None:
    """`names` holds "k", "v", both or neither."""
    tiling, (batch, heads, _, keys, _) = run.config.dk_dv, run.call.forward.k.shape
    targets = {name: target_of(run, name) for name in names}
    grid = run.grid._replace(tiles=ceil_div(keys, tiling.owned))
    run.plan.launch(
        f"{__package__}.kernel:fuseattn_backward_keys",
        batch * heads * grid.tiles * run.config.splits,
        *run.operands,
        *(run.plan.operand(targets[name]) if name in targets else None for name in "kv"),
        dq_accum,
        run.row_stats,
        run.counters,
        grid,
        run.site.captured,
        run.queries_to_visit,
        run.portable_source,
        Constants(run.walks(tiling)),
        **run.options(tiling),
    )
    sum_splits(run, targets)


def query_gradient(run: BackwardPass) -> None:
    """Adds the step for dQ, if that is wanted and the configuration gives it a kernel of its own."""
    if not (run.plan.has("d_q") and (tiling := run.config.dq)):
        return
    shape = run.call.forward.q.shape
    grid = run.grid._replace(tiles=ceil_div(shape[3], tiling.owned))
    run.plan.launch(
        f"{__package__}.kernel:fuseattn_backward_queries",
        math.prod(shape[:3]) * grid.tiles,
        *run.operands,
        run.plan.operand("d_q"),
        run.row_stats,
        run.counters,
        grid,
        run.site.captured,
        run.keys_to_visit,
        run.portable_source,
        Constants(run.walks(tiling)),
        **run.options(tiling),
    )
