"""Generates from a pretrained model, with a left-padded batch: python examples/generate.py [NAME_OR_FOLDER]."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

PROMPTS = ["The capital of France is", "Once upon a time, in a village at the foot of a mountain, there lived"]


def main(name="openai-community/gpt2"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    settings = {"max_new_tokens": 32, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    expected = model.generate(**inputs, **settings)

    if device == "cuda":  # with a static cache, one CUDA graph serves every step after the prompt
        config = CompileConfig(backend="fuseattn", mode="reduce-overhead")
        tokens = model.generate(**inputs, **settings, cache_implementation="static", compile_config=config)
    else:
        model.compile(backend="fuseattn")
        tokens = model.generate(**inputs, **settings)

    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n\n", end="\n\n")
    torch.testing.assert_close(tokens, expected)
    print("Matches eager.")


if __name__ == "__main__":
    main(*sys.argv[1:])
