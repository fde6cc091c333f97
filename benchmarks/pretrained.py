"""Holds pretrained models' greedy tokens against eager's, in float32 and from a left-padded batch.

It downloads the models, and fails unless every attention call is fused and few graphs are compiled.
"""

import argparse
import itertools
import sys
import time

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer

from fuseattn.integration.backend import backend

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ATTENTIONS, CACHES = ["eager", "sdpa"], ["dynamic", "static"]
PROMPTS = ["The capital of France is", "Once upon a time, in a village at the foot of a mountain, there lived", "A GPU"]
TOKENS, MOST_GRAPHS = 32, 6


def check(name, attention, cache, device):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, dtype=torch.float32).to(device)
    settings = {
        **tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device),
        "do_sample": False,
        "min_new_tokens": TOKENS,
        "max_new_tokens": TOKENS,
        "pad_token_id": tokenizer.pad_token_id,
        "cache_implementation": cache,
        "disable_compile": True,  # on a GPU, transformers would compile a static cache's steps itself
    }
    expected, graphs = model.generate(**settings), []

    def counting(graph, inputs):
        compiled = backend(graph, inputs)
        graphs.append(graph)
        return compiled

    torch.compiler.reset()
    model.compile(backend=counting)
    start = time.perf_counter()
    first = model.generate(**settings)
    seconds = time.perf_counter() - start
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        second = model.generate(**settings)
    fused = sum(event.name == "fuseattn::attention" for event in profiler.events())
    calls = TOKENS * model.config.num_hidden_layers
    same = torch.equal(first, expected) and torch.equal(second, expected)
    print(
        f"{name}, {attention} attention, {cache} cache: {'the same' if same else 'OTHER'} tokens, "
        f"{fused} of {calls} calls fused, {len(graphs)} graphs, first run {seconds:.0f} s",
        flush=True,
    )
    return same and fused == calls and len(graphs) <= MOST_GRAPHS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--attentions", nargs="+", default=ATTENTIONS, choices=ATTENTIONS)
    parser.add_argument("--caches", nargs="+", default=CACHES, choices=CACHES)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    passed = [check(*case, args.device) for case in itertools.product(args.models, args.attentions, args.caches)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
