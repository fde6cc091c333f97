"""Times programs as most people run them: with default options and no CUDA graph, by the wall clock.

Inductor and fuseattn are given the same program, which calls SDPA unless its name says "textbook". Results must agree
with eager's. Where there is no GPU, the rows are those for a CPU.
"""

import argparse
import functools
import statistics
from dataclasses import dataclass

import timing
import torch
import torch.nn.functional as F
import transformers
from models import LLAMA_1B, TOLERANCE, TWO, Model

BACKENDS = {"Inductor": "inductor", "fuseattn": "fuseattn"}
BF16, F32 = torch.bfloat16, torch.float32


def _sdpa(q, k, v, mask, is_causal):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] > k.shape[1])


def _textbook(q, k, v, mask, is_causal):
    scores = q @ k.mT * q.shape[3] ** -0.5
    if is_causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v


@dataclass(frozen=True)
class Attention:
    name: str
    group: str
    shape: tuple[int, int, int, int]  # the batch, the heads, the queries and the head size
    keys: int | None = None
    kv_heads: int | None = None
    mask: str | None = None  # "causal" or "padding"
    dtype: torch.dtype = BF16
    calls: int = 1  # in a row, so that the cost of entering a compiled function does not hide theirs
    trains: bool = False
    attend: object = _sdpa

    def step(self, backend):
        torch.manual_seed(0)
        batch, heads, queries, size = self.shape
        keys, kv_heads = self.keys or queries, self.kv_heads or heads
        with torch.device(timing.DEVICE):
            # Tokens lie outermost, as a projection leaves them.
            operands = [
                torch.randn(batch, tokens, count, size, dtype=self.dtype).transpose(1, 2).requires_grad_(self.trains)
                for tokens, count in ((queries, heads), (keys, kv_heads), (keys, kv_heads))
            ]
            real = torch.arange(keys) < torch.linspace(keys // 2, keys, batch).view(batch, 1, 1, 1)
        args = *operands, real if self.mask == "padding" else None
        program = torch.compile(self._program, backend=backend, dynamic=False) if backend else self._program
        return functools.partial(_train if self.trains else _infer, program, args)

    def _program(self, q, k, v, mask):
        for _ in range(self.calls):
            q = self.attend(q, k, v, mask, self.mask == "causal")
        return q.transpose(1, 2).flatten(2)


def _infer(program, args):
    return program(*args)


@torch.enable_grad()
def _train(program, args):
    out = program(*args)
    return torch.autograd.grad(out, args[:3], out.detach())[0]


@dataclass(frozen=True)
class Layers:
    model: Model
    group: str = "models"
    attention: str = "sdpa"

    @property
    def name(self):
        return self.model.name

    def step(self, backend):
        return self.model.build(self.attention, backend)[0]


@dataclass(frozen=True)
class Generation:
    """One sequence over a dynamic cache. It is fed fixed tokens, so that rounding cannot send it another way."""

    name: str
    config: dict
    prompt: int
    new_tokens: int
    dtype: torch.dtype = BF16
    attention: str = "sdpa"
    group: str = "models"

    def step(self, backend):
        torch.manual_seed(0)
        with torch.device(timing.DEVICE):
            config = transformers.LlamaConfig(**self.config, attn_implementation=self.attention)
            model = transformers.LlamaForCausalLM(config).to(self.dtype).eval()
            tokens = torch.randint(4, 1024, (1, self.prompt + self.new_tokens))
        if backend:
            model.forward = torch.compile(model.forward, backend=backend)
        return functools.partial(self._generate, model, tokens)

    def _generate(self, model, tokens):
        def fixed_token(so_far, logits):
            return torch.zeros_like(logits).scatter_(1, tokens[:, so_far.shape[1], None], 1.0)

        options = {"max_new_tokens": self.new_tokens, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens[:, : self.prompt], logits_processor=[fixed_token], **options).logits[-1]


SIX = TWO | {"num_hidden_layers": 6}
LLAMA = LLAMA_1B | SIX
MINILM = SIX | {"hidden_size": 384, "intermediate_size": 1536}
SMOL = SIX | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
ON_A_GPU = [
    Attention("call-prefill", "calls", (1, 12, 256, 64), calls=8),
    Attention("call-causal", "calls", (1, 32, 1024, 128), mask="causal", calls=8),
    Attention("call-padded", "calls", (8, 12, 512, 64), mask="padding", calls=8),
    Attention("call-decode", "calls", (1, 32, 1, 128), keys=2048, kv_heads=8, calls=8),
    Attention("call-train", "calls", (4, 12, 512, 64), mask="causal", trains=True),
    Attention("float32-1k", "float32", (8, 12, 1024, 64), dtype=F32),
    Attention("float32-causal-2k", "float32", (2, 16, 2048, 128), mask="causal", dtype=F32),
    Attention("float32-train", "float32", (8, 12, 512, 64), mask="causal", dtype=F32, trains=True),
    Layers(Model("bert-b1", "BertModel", SIX, 1, 128)),
    Layers(Model("bert-b16", "BertModel", SIX, 16, 256, padded=True)),
    Layers(Model("vit-b8", "ViTModel", {"num_hidden_layers": 6}, 8, 197)),
    Layers(Model("vit-b64-float32", "ViTModel", {"num_hidden_layers": 6}, 64, 197, dtype=F32)),
    Layers(Model("llama-prompt", "LlamaModel", LLAMA, 1, 512)),
    Layers(Model("llama-static-step", "LlamaModel", LLAMA, 1, 128, group="decode")),
    Layers(Model("gpt2-train", "GPT2Model", SIX, 4, 1024, group="train")),
    Generation("llama-1b-generate", LLAMA | {"num_hidden_layers": 16, "vocab_size": 128_256}, 128, 32),
]
ON_A_CPU = [
    Attention("vit-197", "sdpa", (8, 12, 197, 64), dtype=F32),
    Attention("causal-2k", "sdpa", (1, 9, 2048, 64), kv_heads=3, mask="causal", dtype=F32),
    Attention("decode", "sdpa", (1, 9, 1, 64), keys=1024, kv_heads=3, dtype=F32, calls=8),
    Attention("train-256", "sdpa", (4, 6, 256, 64), mask="causal", dtype=F32, trains=True),
    Attention("textbook-197", "textbook", (8, 12, 197, 64), dtype=F32, attend=_textbook),
    Attention("textbook-causal-2k", "textbook", (1, 9, 2048, 64), mask="causal", dtype=F32, attend=_textbook),
    Attention("textbook-padded-128", "textbook", (32, 12, 128, 32), mask="padding", dtype=F32, attend=_textbook),
    Attention("textbook-decode", "textbook", (1, 9, 1, 64), keys=1024, dtype=F32, calls=8, attend=_textbook),
    Attention("textbook-train", "textbook", (4, 6, 256, 64), mask="causal", dtype=F32, trains=True, attend=_textbook),
    Layers(Model("minilm", "BertModel", MINILM, 8, 128, padded=True, dtype=F32)),
    Layers(Model("textbook-minilm", "BertModel", MINILM, 8, 128, padded=True, dtype=F32), attention="eager"),
    Generation("llama-generate", SMOL, 128, 16, F32),
    Generation("textbook-llama-generate", SMOL, 128, 16, F32, attention="eager"),
]


@torch.no_grad()
def run_once(row, backend):
    row.step(backend)()


@torch.no_grad()
def measure(row):
    torch.compiler.reset()
    expected = row.step(None)().float()
    steps = {name: row.step(backend) for name, backend in BACKENDS.items()}
    for name, step in steps.items():
        if not (error := (step() - expected).norm() / expected.norm()) < TOLERANCE:
            raise ValueError(f"{name} is off by {error:.3g} on {row.name}")
    return timing.race(steps, turn=100_000, clock=timing.by_the_wall_clock)


def main():
    choices = ON_A_GPU if timing.DEVICE == "cuda" else ON_A_CPU
    args, rows = timing.parse(argparse.ArgumentParser(description=__doc__), choices, needs_gpu=False)
    timing.compile_ahead(args.jobs, run_once, [(row, backend) for row in rows for backend in BACKENDS.values()])
    timing.print_heading("milliseconds a step", ["Program", *BACKENDS, "Inductor / fuseattn"])
    ratios = {}
    for row in rows:
        times = {name: time / 1e3 for name, time in measure(row).items()}
        ratios.setdefault(row.group, []).append(ratio := times["Inductor"] / times["fuseattn"])
        timing.print_row(row.name, *(f"{time:.2f}" for time in times.values()), f"{ratio:.2f}")
        timing.save(args.results / "default_mode.json", row.name, {"milliseconds": times})
    means = (f"{group} {statistics.geometric_mean(values):.2f}" for group, values in ratios.items())
    print("\nGeometric means:", ", ".join(means))


if __name__ == "__main__":
    main()
