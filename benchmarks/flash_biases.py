"""The workloads' biases as FlashAttention-4's `score_mod`. It gives them each score and index as a vector of one."""

import cutlass
from cutlass import cute
from flash_attn.cute.utils import scalar_to_ssa


@cute.jit
def _alibi(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    slope = scalar_to_ssa(aux_tensors[0][head[0]], cutlass.Float32)
    return score + slope * (kv_idx - q_idx).to(cutlass.Float32)


@cute.jit
def _bias(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    return score + scalar_to_ssa(cutlass.Float32(aux_tensors[0][0, head[0], q_idx[0], kv_idx[0]]), cutlass.Float32)


@cute.jit
def _two_biases(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    of_keys = scalar_to_ssa(cutlass.Float32(aux_tensors[1][batch[0], 0, 0, kv_idx[0]]), cutlass.Float32)
    return _bias(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors) + of_keys


def options(work, extras):
    if work.form == "alibi":
        return {"causal": True, "score_mod": _alibi, "aux_tensors": [extras["slope"]]}
    biases = [extras[name] for name in ("bias", "row_bias") if name in extras]
    return {"score_mod": _bias if len(biases) == 1 else _two_biases, "aux_tensors": biases}
