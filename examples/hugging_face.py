"""Fuses a transformers model's own attention, on a padded batch: python examples/hugging_face.py [NAME_OR_FOLDER].

Without a name it builds a small Llama with random weights, and so downloads nothing.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fuseattn


def load(name):
    # "eager" is transformers' textbook attention. Its "sdpa" fuses too.
    settings = {"attn_implementation": "eager", "dtype": torch.float32}
    if name:
        return AutoModelForCausalLM.from_pretrained(name, **settings)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes), **settings)


@torch.no_grad()
def main(name=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load(name).to(device).eval()
    tokens = torch.randint(model.config.vocab_size, (2, 256), device=device)
    is_token = torch.ones_like(tokens)
    is_token[0, :100] = 0  # the first prompt is shorter, and padded on the left
    inputs = {"input_ids": tokens, "attention_mask": is_token, "use_cache": False}

    print(fuseattn.explain(model, **inputs), end="\n\n")

    compiled = torch.compile(model, backend="fuseattn", options={"strict": True})
    torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits, atol=1e-3, rtol=1e-3)
    print("Matches eager.")


if __name__ == "__main__":
    main(*sys.argv[1:])
