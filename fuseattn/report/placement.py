"""What runs a fused site on the device where its tensors are."""

from __future__ import annotations

from ..ir.analysis.affine import affine_form, suits_sdpa_on_a_gpu
from ..ir.training import core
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
    spec, policy = core(attention.spec) if attention.trains else attention.spec, fusion.choice.policy
    on_a_cpu = attention.device.type == "cpu" and is_alike and affine_form(spec, policy)
    on_a_gpu = (
        attention.device.type == "cuda" and is_alike and not attention.trains and suits_sdpa_on_a_gpu(spec, policy)
    )
    return "torch_kernel" if on_a_cpu or on_a_gpu else "blocks"
