"""Tiny models whose attention has wide heads or a relative shift."""

import pytest
import torch
from torch.testing import assert_close

from dispatchers import after_each
from fuseattn.kernels.call import Call
from support import Recording

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "attn_implementation": "eager"}


def from_transformers(name, **config):
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**SMALL, **config))


def gemma4():
    sizes = {"intermediate_size": 32, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    return from_transformers("Gemma4TextModel", num_key_value_heads=1, **sizes, **layers), torch.randint(3, 50, (2, 40))


def deepseek_v4():
    ranks = {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "index_n_heads": 2, "index_topk": 4}
    experts = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    layers = {"num_hidden_layers": 3, "layer_types": kinds, "sliding_window": 8, "hc_sinkhorn_iters": 2}
    return from_transformers("DeepseekV4Model", **ranks, **experts, **layers), torch.randint(3, 50, (2, 130))


def conformer():
    features = {"conv_dim": (16,), "conv_stride": (4,), "conv_kernel": (4,), "num_conv_pos_embeddings": 16}
    layers = {"num_hidden_layers": 2, "intermediate_size": 32, "position_embeddings_type": "relative"}
    return from_transformers("Wav2Vec2ConformerModel", **features, **layers), torch.randn(2, 160)


def vae():
    model = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(512,), layers_per_block=1)
    return model, torch.randn(1, 3, 6, 6)


@pytest.mark.parametrize(
    "build, sites, widest", [(gemma4, 2, 512), (deepseek_v4, 3, 512), (conformer, 2, 16), (vae, 2, 512)]
)
@torch.no_grad()
def test_every_site_fuses(build, sites, widest):
    (model, inputs), backend, head_sizes = build(), Recording(), []
    with after_each(Call, lambda call: head_sizes.append(call.v.shape[4])):
        got = torch.compile(model.eval(), backend=backend)(inputs)[0]
    assert_close(got, model(inputs)[0], atol=1e-4, rtol=1e-4)
    assert len(head_sizes) == sites and max(head_sizes) == widest
    # DeepSeek-V4 also has softmaxes that are no attention: they mix its residual streams, and pool its indexer's keys.
    assert all(site.fused or site.module.endswith(("_hc", "indexer")) for site in backend.sites)
