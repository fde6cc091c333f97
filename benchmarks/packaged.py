"""Serves two layers of Llama from a C++ program that links only libtorch, and prints a Markdown table.

A prompt, and a step over a static cache, are each packaged by AOTInductor alone and with our kernels. Weights are
random, in bfloat16. A result may be at most twice as far from a float32 run as eager's is. It needs a CUDA toolkit.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import timing
import torch
import transformers
from models import LLAMA_1B
from torch.utils import cpp_extension

import fuseattn

SOURCE = Path(__file__).parents[1] / "examples" / "serve.cpp"
CONTENDERS = {"AOTInductor": "eager", "AOTInductor, SDPA": "sdpa", "fuseattn": "eager"}
CONFIGS = {
    "comprehensive_padding": False,
    # These only save time: each package is built once, beside the others, and has no kernel for the CPU.
    "aot_inductor.precompile_headers": False,
    "compile_threads": 4,
    "cpp.vec_isa_ok": False,
}


class Prefill(torch.nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, tokens):
        return self.llama(tokens, use_cache=False)[0]


@dataclass
class StaticCache:
    """Its tensors are inputs of the package, so the server owns them."""

    position: torch.Tensor
    tensors: tuple  # each layer's keys and values

    def update(self, keys, values, layer, *_, **__):
        pairs = zip(self.tensors[2 * layer : 2 * layer + 2], (keys, values), strict=True)
        return tuple(cached.index_copy_(2, self.position, new) for cached, new in pairs)


class Decode(Prefill):
    def forward(self, tokens, position, *cached):
        is_future = torch.arange(cached[0].shape[2], device=tokens.device) > position
        mask = cached[0].new_zeros(len(tokens), 1, 1, 1).masked_fill(is_future, torch.finfo(cached[0].dtype).min)
        cache = StaticCache(position, cached)
        return self.llama(tokens, attention_mask=mask, position_ids=position[None], past_key_values=cache)[0]


@dataclass(frozen=True)
class Step:
    name: str
    batch: int
    length: int
    kernel: str  # that must run on an H100
    group: str = "llama"

    def build(self, attention, dtype=torch.bfloat16):
        """The module and its arguments, with the same values in any type."""
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**LLAMA_1B, attn_implementation=attention)
        with torch.device(timing.DEVICE):
            llama = transformers.LlamaModel(config).bfloat16().to(dtype).eval()
            if self.name == "prefill":
                return Prefill(llama), (torch.randint(4, 1024, (self.batch, self.length)),)
            shape = self.batch, config.num_key_value_heads, self.length, config.head_dim
            cached = [torch.randn(shape).bfloat16().to(dtype) for _ in range(2 * config.num_hidden_layers)]
            return Decode(llama), (torch.randint(4, 1024, (self.batch, 1)), torch.tensor([self.length - 9]), *cached)


STEPS = [Step("prefill", 1, 4096, "fuseattn_hopper_prefill"), Step("decode", 8, 4096, "fuseattn_decode")]


@torch.no_grad()
def package(step, contender, path):
    """Returns the names of our kernels that the package launches."""
    model, args = step.build(CONTENDERS[contender])
    exported = torch.export.export(model, args)
    if contender != "fuseattn":
        torch._inductor.aoti_compile_and_package(exported, package_path=path, inductor_configs=dict(CONFIGS))
        return []
    fused, _ = fuseattn.fuse(exported.module(), args, strict=True)
    fuseattn.aoti_compile_and_package(torch.export.export(fused, args), package_path=path, inductor_configs=CONFIGS)
    return kernels_launched(path, args)


def kernels_launched(path, args):
    model = torch._inductor.aoti_load_package(path)
    with torch.profiler.profile() as profile:
        model(*args)
        torch.cuda.synchronize()
    return sorted({event.name for event in profile.events() if event.name.startswith("fuseattn_")})


def in_a_worker(function, *args):
    """Inductor's errors hold frames, which cannot be sent to another process."""
    try:
        return function(*args)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None


def start_building(program):
    libraries = cpp_extension.library_paths("cuda")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", SOURCE, "-o", program]
    command += [f"-isystem{path}" for path in cpp_extension.include_paths("cuda")]
    command += [flag for path in libraries for flag in (f"-L{path}", f"-Wl,-rpath,{path}")]
    # The loader finds its runner for CUDA only if that library is linked, though the program names none of it.
    command += ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-ltorch_cuda", "-lc10", "-lc10_cuda"]
    return subprocess.Popen([*command, f"-l:libcudart.so.{torch.version.cuda.split('.')[0]}"])


def find_the_toolkit():
    """torch takes it to lie two levels above nvcc, even where that is only a link."""
    homes = [home for home in (cpp_extension.CUDA_HOME, "/usr/local/cuda") if home]
    if not (found := [home for home in homes if Path(home, "include", "cuda_runtime.h").exists()]):
        sys.exit(f"there is no CUDA toolkit in {' or '.join(homes)}: set CUDA_HOME")
    os.environ["CUDA_HOME"] = cpp_extension.CUDA_HOME = found[0]


def let_the_linker_find_the_driver(folder):
    """AOTInductor links libcuda.so, and a container often has only libcuda.so.1."""
    ctypes.CDLL("libcuda.so.1")
    (folder / "libcuda.so").symlink_to(re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0])
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LIBRARY_PATH"), str(folder)]))


@torch.no_grad()
def references(step, inputs):
    """Saves the inputs, and returns the results of eager and of a run in float32."""
    model, args = step.build("eager")
    torch.save(tuple(x.cpu() for x in args), inputs)
    wide, wide_args = step.build("eager", torch.float32)
    return model(*args).cpu(), wide(*wide_args).cpu()


def error_of(result, exact):
    return ((result.float() - exact).norm() / exact.norm()).item()


def serve(program, path, inputs, exact):
    """Its microseconds by their names, its error, and whether it ran to the end."""
    results = Path(path).with_suffix(".results")
    done = subprocess.run([program, path, inputs, results], stdout=subprocess.PIPE, text=True, check=False)
    times = {name: float(time) for name, time in re.findall(r"^(called|replayed) (\S+)$", done.stdout, re.MULTILINE)}
    errors = [error_of(result, exact) for result in torch.load(results)] if results.exists() else [torch.nan]
    return times, torch.tensor(errors).max().item(), not done.returncode  # unlike Python's, that max keeps a NaN


def compare(steps, folder, results, jobs):
    """Returns what went wrong. One failure leaves the other rows to be measured."""
    paths = {(step, name): str(folder / f"{step.name}-{n}.pt2") for step in steps for n, name in enumerate(CONTENDERS)}
    building, faults = start_building(folder / "serve"), []
    with ProcessPoolExecutor(max(1, min(jobs, len(paths))), mp_context=multiprocessing.get_context("spawn")) as pool:
        packaged = {key: pool.submit(in_a_worker, package, *key, path) for key, path in paths.items()}
        expected = {step: references(step, folder / f"{step.name}.pt") for step in steps}
    if building.wait():
        return [f"{SOURCE.name} did not build"]
    timing.print_heading(
        "microseconds a step", ["Package", "Called", "Replayed", "Error", "Eager's error", "Our kernels"]
    )
    for (step, name), path in paths.items():
        row, (eager, exact) = f"{step.name}: {name}", expected[step]
        if failure := packaged[step, name].exception():
            faults.append(f"{row} was not packaged: {failure}")
            continue
        kernels, allowed = packaged[step, name].result(), error_of(eager, exact)
        times, error, ran = serve(folder / "serve", path, folder / f"{step.name}.pt", exact)
        cells = [f"{times[kind]:.0f}" if kind in times else "n/a" for kind in ("called", "replayed")]
        timing.print_row(row, *cells, f"{error:.4f}", f"{allowed:.4f}", ", ".join(kernels))
        timing.save(results / "packaged.json", row, {"microseconds": times, "error": error, "kernels": kernels})
        faults += [f"{row} failed in the C++ program"] * (not ran)
        faults += [f"{row} does not match eager"] * (not error <= 2 * allowed)
        faults += [f"{row} did not launch {step.kernel}"] * (name == "fuseattn" and step.kernel not in kernels)
    return faults


def main():
    args, steps = timing.parse(argparse.ArgumentParser(description=__doc__), STEPS)
    find_the_toolkit()
    with tempfile.TemporaryDirectory() as folder:
        let_the_linker_find_the_driver(Path(folder))
        faults = compare(steps, Path(folder), args.results, args.jobs)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
