"""FlashAttention-3 and -4 as peers, where they are installed and their arguments can say what a workload does."""

import importlib
import importlib.util

import torch
import torch.nn.functional as F

# FlashAttention-3's own build, then a build of its forward pass alone.
_MODULES = {"FlashAttention-3": ("flash_attn_interface", "fa3_fwd_interface"), "FlashAttention-4": ("flash_attn.cute",)}


def _found(name):
    return next((module for module in _MODULES[name] if importlib.util.find_spec(module.partition(".")[0])), None)


INSTALLED = tuple(filter(_found, _MODULES))
_BIASED = "alibi", "bias", "evoformer"


def _options(work, extras):
    return {
        "dense": {},
        "causal": {"causal": True},
        "softcap": {"causal": True, "softcap": 50.0},
        "window": {"causal": True, "window_size": (work.window - 1, 0)},
        "local": {"window_size": (64, 64)},
        "sinks": {"causal": True, "window_size": (127, 0), "learnable_sink": extras.get("sink")},
        "documents": {"causal": True},
        "padding": {"seqused_k": extras.get("length")},
        "static_cache": {"seqused_k": extras["last"].int() + 1 if "last" in extras else None},
    }[work.form]


def flash(name, work, extras):
    module, is_third = importlib.import_module(_found(name)), name.endswith("3")
    takes_score_mod = work.form in _BIASED and not (is_third or work.trains)  # it gives a bias no gradient
    options = (importlib.import_module("flash_biases").options if takes_score_mod else _options)(work, extras)
    if work.dropout:
        raise NotImplementedError("neither has dropout")
    if work.n_q <= 32 and is_third:
        options["num_splits"] = 0  # its own choice. FlashAttention-4 does not split keys on Hopper
    if work.form == "documents":
        lengths = torch.cat([row.bincount() for row in extras["doc"]])
        starts, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
        options |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}

    def call(q, k, v, extras):
        operands = [x.transpose(1, 2) for x in (q, k, v)]
        if work.form == "documents":
            out = module.flash_attn_varlen_func(*(x.flatten(0, 1) for x in operands), **options)
        elif "seqused_k" not in options:
            out = module.flash_attn_func(*operands, **options)
        elif is_third:
            splits = options.get("num_splits", 1)
            out = module.flash_attn_with_kvcache(*operands, cache_seqlens=options["seqused_k"], num_splits=splits)
        else:
            out = module.flash_attn_varlen_func(*operands, **options)
        out = out[0] if isinstance(out, tuple) else out
        out = out.view(work.batch, work.n_q, work.heads, -1).transpose(1, 2)
        return out * extras["gate"].sigmoid() if "gate" in extras else out

    return call
