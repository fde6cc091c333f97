"""Times two layers of real models at their real widths, under Inductor and fuseattn, and prints a Markdown table.

Each is compiled with transformers' textbook attention and with its SDPA. Weights are random, in bfloat16, and calls
are CUDA graph replays. Results must agree with the uncompiled textbook model on the tokens that are not padding.
A step of training is the forward and the backward pass, timed between CUDA events with no graph.
"""

import argparse
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import timing
import torch
import transformers

CONTENDERS = {
    "Inductor": ("eager", "inductor"),
    "Inductor, SDPA": ("sdpa", "inductor"),
    "fuseattn": ("eager", "fuseattn"),
    "fuseattn, SDPA": ("sdpa", "fuseattn"),
}
TOLERANCE = 5e-2


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    config: dict
    batch: int
    length: int
    padded: bool = False  # to between half and all of the length
    sdpa: bool = True  # False where transformers' SDPA drops a term
    group: str = "prefill"
    dtype: torch.dtype = torch.bfloat16

    def build(self, attention, backend=None):
        """A function that runs one step, and the mask of the real tokens."""
        torch.manual_seed(0)
        cls = getattr(transformers, self.architecture)
        with torch.device(timing.DEVICE):
            model = cls(cls.config_class(**self.config, attn_implementation=attention)).to(self.dtype).eval()
            inputs = {"input_ids": torch.randint(4, 1024, (self.batch, self.length))}
            if self.padded:
                lengths = torch.linspace(self.length // 2, self.length, self.batch)
                inputs["attention_mask"] = (torch.arange(self.length) < lengths[:, None]).long()
            if model.main_input_name == "pixel_values":
                side = model.config.image_size
                inputs = {"pixel_values": torch.randn(self.batch, 3, side, side).to(self.dtype)}
        step = functools.partial(_prefill, model)
        if self.group == "decode":
            cache = transformers.StaticCache(config=model.config, max_cache_len=8 * self.length)
            model(**inputs, past_key_values=cache)
            step, inputs = functools.partial(_decode, model, cache), {"input_ids": inputs["input_ids"][:, :1]}
        step = torch.compile(step, backend=backend, dynamic=False) if backend else step
        step = functools.partial(_train, model, step) if self.group == "train" else step
        return functools.partial(step, inputs), inputs["attention_mask"].bool() if self.padded else ...


def _prefill(model, inputs):
    return model(**inputs, **({"use_cache": False} if getattr(model.config, "use_cache", False) else {}))[0]


def _train(model, forward, inputs):
    with torch.enable_grad():
        out = forward(inputs)
    torch.autograd.grad(out, list(model.parameters()), out.detach())
    return out.detach()


def _decode(model, cache, inputs):
    out = model(**inputs, past_key_values=cache)[0]
    for layer in cache.layers:  # so that every call is the same step
        layer.cumulative_length.sub_(1)
    return out


TWO = {"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA_8B = TWO | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192}
GEMMA_9B = LLAMA_8B | {"hidden_size": 3584, "num_attention_heads": 16}
T5_BASE = {"num_layers": 2, "d_model": 768, "d_ff": 3072, "num_heads": 12}
VIT_LARGE = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
MODELS = [
    Model("llama-8b", "LlamaModel", LLAMA_8B, 1, 8192),
    Model("llama-1b-padded", "LlamaModel", LLAMA_1B, 4, 4096, padded=True),
    Model("mistral-window", "MistralModel", LLAMA_8B | {"sliding_window": 4096}, 1, 8192),
    Model("gemma2-9b", "Gemma2Model", GEMMA_9B, 1, 8192, sdpa=False),
    Model("t5-base", "T5EncoderModel", T5_BASE, 16, 1024, padded=True),
    Model("bert-base", "BertModel", TWO, 64, 512, padded=True),
    Model("vit-large", "ViTModel", VIT_LARGE | {"image_size": 384}, 32, 577),
    Model("llama-8b-decode", "LlamaModel", LLAMA_8B, 8, 1024, group="decode"),
    Model("llama-1b-train", "LlamaModel", LLAMA_1B, 2, 4096, padded=True, group="train"),
]


def contenders(model):
    return {name: way for name, way in CONTENDERS.items() if model.sdpa or way[0] != "sdpa"}


@torch.no_grad()
def run_once(model, way):
    model.build(*way)[0]()


@torch.no_grad()
def measure(model):
    torch.compiler.reset()
    step, real = model.build("eager")
    expected = step()[real].float()
    steps, graphs = {}, {}
    for name, way in contenders(model).items():
        steps[name] = model.build(*way)[0]  # kept alive: a graph replays into its weights
        if not (error := (steps[name]()[real] - expected).norm() / expected.norm()) < TOLERANCE:
            raise ValueError(f"{name} is off by {error:.3g} on {model.name}")
        torch.cuda.empty_cache()
        trains = model.group == "train"
        graphs[name] = SimpleNamespace(replay=steps[name]) if trains else timing.captured(steps[name], [()])
    return {name: round(time / 1e3, 3) for name, time in timing.race(graphs).items()}


def main():
    args, models = timing.parse(argparse.ArgumentParser(description=__doc__), MODELS)
    timing.compile_ahead(args.jobs, run_once, [(model, way) for model in models for way in contenders(model).values()])
    timing.print_heading("milliseconds a step", ["Model", *CONTENDERS, "Best Inductor / fuseattn"])
    for model in models:
        times = measure(model)
        ratio = min(time for name, time in times.items() if name.startswith("Inductor")) / times["fuseattn"]
        timing.print_row(model.name, *(f"{times[n]:.2f}" if n in times else "n/a" for n in CONTENDERS), f"{ratio:.2f}")
        timing.save(args.results / "models.json", model.name, {"milliseconds": times})


if __name__ == "__main__":
    main()
