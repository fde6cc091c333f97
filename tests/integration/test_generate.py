"""transformers' `generate` on tiny models, from left-padded batches."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from dispatchers import after_each
from fuseattn.kernels.call import Call
from support import Recording

transformers = pytest.importorskip("transformers")

STEPS = 6
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 4, "pad_token_id": 0, "eos_token_id": None}
DECODER = {"num_hidden_layers": 1, "bos_token_id": 1, "initializer_range": 0.2}
GROUPED = DECODER | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "Llama": ("LlamaForCausalLM", GROUPED),
    "Mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": 10}),
    "GPT2": ("GPT2LMHeadModel", DECODER),
    "T5": ("T5ForConditionalGeneration", {"num_layers": 1, "d_kv": 8, "d_ff": 32, "decoder_start_token_id": 0}),
}


def twins(name, attention, device="cpu"):
    """A model to compile, and one to leave alone."""
    kind = getattr(transformers, MODELS[name][0])
    model = kind(kind.config_class(**SMALL, **MODELS[name][1], attn_implementation=attention)).to(device).eval()
    return model, copy.deepcopy(model)


def prompt(length=7, batch=3, device="cpu"):
    mask = torch.arange(length) >= torch.arange(batch)[:, None] * (length // batch)
    return {"input_ids": torch.randint(3, 50, (batch, length)).to(device), "attention_mask": mask.long().to(device)}


def fused_calls(model, eager, inputs, steps=STEPS, compiled=None, **settings):
    """Holds each step's logits and token against eager's, and counts the calls of the operator."""
    settings |= {"max_new_tokens": steps, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    want = eager.generate(**inputs, **settings, disable_compile=True)
    calls = []
    with after_each(Call, lambda call: calls.append(call.spec)):  # no tensor may outlive a CUDA graph's run
        got = model.generate(**inputs, **settings, **compiled or {})
    assert_close(got.sequences, want.sequences)
    assert_close(got.logits, want.logits, atol=1e-4, rtol=1e-4)
    return len(calls)


def compile_config(**settings):
    config = transformers.CompileConfig(**settings)
    config._compile_all_devices = True  # transformers otherwise ignores it on a CPU
    return config


@pytest.fixture
def backend(planned_for_a_gpu):
    recording = Recording()
    yield recording
    assert {site.reason for site in recording.sites} == {None}


def test_after_a_second_prompt_no_length_or_batch_needs_a_graph(backend):
    model, eager = twins("Llama", "eager")
    model.forward = torch.compile(model.forward, backend=backend)
    for length, batch, graphs in [(7, 3, 3), (10, 2, 5), (509, 2, 5), (1021, 4, 5)]:
        assert fused_calls(model, eager, prompt(length, batch)) == STEPS
        assert len(backend.graphs) <= graphs
    assert backend.calls("tile_schedule")


def test_beam_search(backend):
    model, eager = twins("GPT2", "sdpa")
    model.compile(backend=backend)
    assert fused_calls(model, eager, prompt(), num_beams=2, cache_implementation="static") == STEPS
    assert len(backend.graphs) <= 2


def test_a_sliding_window_that_fills_up(backend):
    model, eager = twins("Mistral", "sdpa")
    model.compile(backend=backend)
    assert fused_calls(model, eager, prompt(), cache_implementation="static") == STEPS
    assert len(backend.graphs) <= 3


def test_an_encoder_and_a_decoder(backend):
    model, eager = twins("T5", "eager")
    model.compile(backend=backend)
    model.encoder.compile(backend=backend)  # `generate` calls it directly
    assert fused_calls(model, eager, prompt(), cache_implementation="static") == 1 + 2 * STEPS


def test_a_compile_config_gives_one_graph_for_every_step_after_the_prompt(backend):
    model, eager = twins("Llama", "sdpa")
    config = compile_config(backend=lambda graph, inputs, mode: backend(graph, inputs), fullgraph=True)
    cache = transformers.StaticCache(model.config, max_cache_len=600)
    for length in (7, 510):
        compiled = {"past_key_values": cache, "compile_config": config}
        assert fused_calls(model, eager, prompt(length), compiled=compiled) == STEPS - 1
        cache.reset()
    assert len(backend.graphs) == 1


@contextlib.contextmanager
def cuda_graph_recordings():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager as Manager

    counters.clear()
    with mock.patch.object(Manager, "record_function", autospec=True, side_effect=Manager.record_function) as record:
        yield record
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [200, 1100])  # without a schedule, and with one
@pytest.mark.parametrize(("name", "attention"), [("Llama", "eager"), ("Llama", "sdpa"), ("GPT2", "sdpa")])
def test_one_cuda_graph_serves_every_length(name, attention, capacity):
    model, eager = twins(name, attention, "cuda")
    cache = transformers.StaticCache(model.config, max_cache_len=capacity)
    config = compile_config(backend="fuseattn", mode="reduce-overhead", fullgraph=True)
    compiled, calls = {"past_key_values": cache, "compile_config": config}, []
    with cuda_graph_recordings() as recordings:
        for length in (7, 120, min(capacity - 24, 500)):
            calls.append(fused_calls(model, eager, prompt(length, device="cuda"), 24, compiled))
            cache.reset()
    assert counters["stats"]["unique_graphs"] == 1
    assert recordings.call_count == 1
    assert calls == [2, 0, 0]  # one to warm up and one to record. A replay runs no Python


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_the_kernels_follow_a_dynamic_cache(name):
    model, eager = twins(name, "eager", "cuda")
    model.compile(backend="fuseattn")
    counters.clear()
    assert fused_calls(model, eager, prompt(20, device="cuda"), 280) == 280 * (2 if name == "T5" else 1)
    assert counters["stats"]["unique_graphs"] <= 3
