"""Tiny transformers models, on a left-padded batch."""

import copy

import pytest
import torch
from torch.testing import assert_close

from support import Recording

transformers = pytest.importorskip("transformers")

LENGTH, LAYERS = 13, 2
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "Llama": GROUPED,
    "Gemma2": GROUPED | {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "GPT2": {"bos_token_id": 1, "eos_token_id": 2},
    "Bert": {"intermediate_size": 32},
}


def build(name, attention):
    kind = getattr(transformers, f"{name}Model")
    return kind(kind.config_class(**SMALL, **MODELS[name], initializer_range=0.2, attn_implementation=attention)).eval()


def prompt(length=LENGTH, batch=3):
    mask = torch.arange(length) >= torch.arange(batch)[:, None] * 2
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask.long()}


class Watching(Recording):
    """Also notes the shape of every tensor that a graph computes."""

    def __call__(self, graph, inputs):
        super().__call__(graph, inputs)
        self.shapes = shapes = []

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node):
                if isinstance(result := super().run_node(node), torch.Tensor):
                    shapes.append(result.shape)
                return result

        return lambda *args: Interpreter(graph).run(*args)


@pytest.mark.parametrize(
    ("name", "attention"), [*((name, "eager") for name in MODELS), ("Llama", "sdpa"), ("Bert", "sdpa")]
)
@torch.no_grad()
def test_neither_the_mask_nor_repeated_heads_are_built(name, attention):
    model, backend, inputs = build(name, attention), Watching(), prompt()
    assert_close(torch.compile(model, backend=backend)(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert [site.reason for site in backend.sites] == [None] * LAYERS
    assert not [shape for shape in backend.shapes if shape.count(LENGTH) > 1]
    if "num_key_value_heads" in MODELS[name]:
        assert (3, 2, 1, LENGTH, 8) in backend.shapes


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_a_growing_cache_needs_no_graph_for_each_length(attention):
    model, backend, inputs = build("Llama", attention), Recording(), prompt()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    caches = [model(**inputs).past_key_values for _ in range(2)]
    for step in range(1, 5):
        inputs = prompt(LENGTH + step) | {"input_ids": torch.randint(3, 50, (3, 1))}
        got, want = (call(**inputs, past_key_values=c)[0] for call, c in zip((compiled, model), caches, strict=True))
        assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert [site.reason for site in backend.sites] == [None] * LAYERS


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_a_step_builds_no_mask_and_its_layers_share_a_schedule(planned_for_a_gpu, attention):
    model, backend = build("Llama", attention), Watching()
    cache = model(**prompt(600)).past_key_values
    inputs = prompt(601) | {"input_ids": torch.randint(3, 50, (3, 1))}
    got = torch.compile(model, backend=backend)(**inputs, past_key_values=copy.deepcopy(cache))[0]
    assert_close(got, model(**inputs, past_key_values=cache)[0], atol=1e-4, rtol=1e-4)
    assert [site.reason for site in backend.sites] == [None] * LAYERS
    assert len(backend.calls("tile_schedule")) == 1
    assert (3, 1, 1, 601) not in backend.shapes
