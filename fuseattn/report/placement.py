"""What runs a fused site on the device where its tensors are."""

from __future__ import annotations

from ..ir.training import core
from ..kernels.reference.fused import may_take
from ..passes.findings import Fusion
from ..runtime import dispatch


def runs_as(fusion: Fusion) -> str | None:
    """A key of `sites.RUNS_AS`, or "kernels". Nothing runs on the meta device."""
    attention = fusion.attention
    if attention.device.type == "meta":
        return None
    if dispatch.current().runs_kernels(attention.device):
        return "kernels"
    if fusion.is_left_to_torch:
        return "sdpa" if attention.spec.has_softmax else "as_written"
    sizes = {fusion.problem.summed_size, fusion.problem.value_size}
    is_alike = len(sizes) == len(set(attention.dtypes)) == 1
    spec = core(attention.spec) if attention.trains else attention.spec
    takes = is_alike and may_take(spec, fusion.choice.policy, attention.device)
    return "torch_kernel" if takes else "blocks"
