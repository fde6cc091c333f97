"""Times the analysis on Llamas of several depths, beside Inductor: python benchmarks/compile_time.py.

The layers are narrow, since compile time follows the size of the graph and not of its tensors.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

from fuseattn.fusion import rewrite
from fuseattn.options import Options


def llama(layers):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=128,
        attn_implementation="eager",
    )
    return transformers.LlamaModel(config).eval()


@torch.no_grad()
def first_call_seconds(layers, backend):
    torch.compiler.reset()
    model, tokens = llama(layers), torch.ones(2, 64, dtype=torch.long)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start = time.perf_counter()
        torch.compile(model, backend=backend)(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        return time.perf_counter() - start


def analysis_only(graph, inputs):
    start = time.perf_counter()
    sites = rewrite(graph, inputs, Options())
    print(f"analysis of {sum(site.fused for site in sites)} fused sites: {time.perf_counter() - start:.1f} s")
    return graph


def in_new_process(layers, backend):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_call_seconds, layers, backend).result()


if __name__ == "__main__":
    for layers in (32, 320):
        in_new_process(layers, analysis_only)
    for backend in ("inductor", "fuseattn"):
        print(f"cold compile of 32 layers with {backend}: {in_new_process(32, backend):.1f} s")
