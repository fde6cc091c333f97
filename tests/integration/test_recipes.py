"""Runs the snippets of docs/recipes.md. The names that they take as given are tiny models here."""

import copy
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dispatchers import as_for_a_gpu
from fuseattn.integration import install
from support import positions, qkv, scores

from .passes_run import passes_run

_, *SECTIONS = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text().split("\n## ")
RECIPES = {section.split("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL) for section in SECTIONS}
LAYERS = 2
TRAINING = {"forward": LAYERS, "backward": LAYERS}


@pytest.fixture(autouse=True)
def on_its_own(tmp_path, monkeypatch):
    """In an empty folder, on the CPU. SDPA is taken over, as it is on a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | {"ACCELERATE_USE_CPU": "true"})  # Trainer sets variables
    monkeypatch.setattr(torch.backends, "fp32_precision", torch.backends.fp32_precision)  # and TF32, beside a GPU
    with as_for_a_gpu():
        yield
    for installation in list(install._installations):
        installation.remove()


@pytest.fixture
def accelerate():
    """It keeps its settings for the whole process."""
    yield (state := pytest.importorskip("accelerate.state"))
    state.AcceleratorState._reset_state(reset_partial_state=True)


def cook(recipe, **given):
    """The names that the recipe's first snippet leaves, and the fused passes that it ran."""
    with passes_run() as passes:
        exec(RECIPES[recipe][0], given)
    return given, passes


def llama(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.5, attn_implementation=attention)
    return transformers.LlamaForCausalLM(config)


def batch():
    tokens = torch.randint(32, (8, 9))
    return {"input_ids": tokens, "labels": tokens}


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def test_every_recipe_has_a_test():
    assert all(f"test_{recipe.lower()}" in globals() for recipe in RECIPES)


def test_trainer(accelerate, without_codegen):
    transformers = pytest.importorskip("transformers")
    model, dataset = llama("sdpa"), [{"input_ids": row, "labels": row} for row in batch()["input_ids"]]
    eager = copy.deepcopy(model)
    names, passes = cook("Trainer", model=model, dataset=dataset)
    assert passes == {name: count * names["result"].global_step for name, count in TRAINING.items()}
    accelerate.AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_DYNAMO_BACKEND", None)
    with passes_run() as passes:
        result = transformers.Trainer(eager, transformers.TrainingArguments("eager"), train_dataset=dataset).train()
    assert not passes
    assert names["result"].training_loss == pytest.approx(result.training_loss, rel=1e-5)


def test_accelerate(accelerate, without_inductor):
    model, inputs = llama("eager"), batch()
    eager = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters())
    names, passes = cook("accelerate", model=model, optimizer=optimizer, batch=inputs)
    assert passes == TRAINING
    (loss := eager(**inputs).loss).backward()
    assert_close((names["loss"], gradients(model)), (loss, gradients(eager)), atol=1e-4, rtol=1e-4)


def test_peft(without_inductor):
    pytest.importorskip("peft")
    inputs = batch()
    names, passes = cook("PEFT", model=llama("sdpa"), batch=inputs)
    assert passes == TRAINING
    model, got = names["model"], gradients(names["model"])
    model.zero_grad()
    (loss := model(**inputs).loss).backward()
    assert_close((names["loss"], got), (loss, gradients(model)), atol=1e-4, rtol=1e-4)


def test_diffusers(without_inductor):
    diffusers = pytest.importorskip("diffusers")
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=0,
        num_single_layers=LAYERS,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent)
    inputs = {"prompt_embeds": torch.randn(1, 5, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    inputs |= {"latents": torch.randn(1, 16, 4), "height": 64, "width": 64}
    inputs |= {"num_inference_steps": 2, "output_type": "latent"}
    eager = pipeline(**inputs).images
    names, passes = cook("diffusers", pipeline=pipeline, inputs=inputs)
    assert passes == {"forward": LAYERS * inputs["num_inference_steps"]}
    assert_close(names["images"], eager)


def test_timm(without_inductor):
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=24, depth=LAYERS, num_classes=5)
    images = torch.randn(2, 3, 32, 32)
    names, passes = cook("timm", model=model, images=images)
    assert passes == {"forward": LAYERS}
    assert_close(names["logits"], model(images))


def in_a_new_process(recipe, calls):
    """For each of the calls' arguments: the `output` of the recipe's last snippet, and our operators that it ran."""
    torch.save(calls, "calls.pt")
    code = f"""
import torch

results = []
for args in torch.load("calls.pt"):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        exec({RECIPES[recipe][-1]!r})
    results.append((output, [event.name for event in profile.events() if event.name.startswith("fuseattn::")]))
torch.save(results, "results.pt")
"""
    # Without that variable, torch 2.11 first compiles a program for each instruction set.
    environment = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load("results.pt")


class TwoSites(nn.Module):
    """The first has only empty lists among its arguments. The second has a tensor, a size and a schedule."""

    def forward(self, q, k, v, keep):
        q = scores(q, k).softmax(-1) @ v
        i, j = positions(q, k)
        return scores(q, k).masked_fill((j > i) | ~keep, -math.inf).softmax(-1) @ v


def test_aotinductor():
    def arguments(queries, keys, batch):
        return *qkv(queries, keys, batch=batch), torch.arange(keys) % 3 != 1

    model, dynamic, calls = TwoSites(), torch.export.Dim.DYNAMIC, [arguments(5, 37, 2), arguments(70, 150, 4)]
    shapes = *[{0: dynamic, 2: dynamic}] * 3, {0: dynamic}
    names, _ = cook("AOTInductor", model=model, args=calls[0], dynamic_shapes=shapes)
    exec(RECIPES["AOTInductor"][2], names)  # test_packaging.py runs the one before
    assert [site.fused for site in names["report"].sites] == [True, True]
    for args, (output, operators) in zip(calls, in_a_new_process("AOTInductor", calls), strict=True):
        assert_close(output, model(*args))
        assert sorted(operators) == ["fuseattn::attention"] * 2 + ["fuseattn::tile_schedule"]


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def test_aot_compile():
    args = qkv()
    cook("aot_compile", function=attend, args=args)
    ((output, operators),) = in_a_new_process("aot_compile", [args])
    assert_close(output, attend(*args))
    assert set(operators) == {"fuseattn::attention"}  # loading traces it once more
