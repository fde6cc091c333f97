"""What the benchmarks share: compiling ahead, racing CUDA graphs or plain calls, and keeping the results."""

import contextlib
import json
import multiprocessing
import random
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
ROUNDS = 15
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
warnings.filterwarnings("ignore", module="torch|transformers|workloads")


def parse(parser, choices, needs_gpu=True):
    """The arguments, and those of the `choices` that they name, by name or by group."""
    parser.add_argument("only", nargs="*", help="names or groups; all by default")
    parser.add_argument("--jobs", type=int, default=10 * (DEVICE == "cuda"), help="processes that compile ahead")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the figures as JSON")
    args = parser.parse_args()
    if unknown := set(args.only) - {name for choice in choices for name in (choice.name, choice.group)}:
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    if needs_gpu and DEVICE != "cuda":
        parser.error("this benchmark needs a CUDA device")
    return args, [choice for choice in choices if not args.only or {choice.name, choice.group} & set(args.only)]


def _quietly(function, *args):
    torch.compiler.reset()
    with contextlib.suppress(Exception):  # the measurement meets the same failure
        function(*args)
    torch.cuda.empty_cache()


def compile_ahead(processes, function, jobs):
    """Fills the compile caches, so that the GPU does not sit idle while one process compiles."""
    if processes:
        with ProcessPoolExecutor(processes, mp_context=multiprocessing.get_context("spawn")) as pool:
            for job in jobs:
                pool.submit(_quietly, function, *job)


def captured(call, argument_sets):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for arguments in argument_sets:
            call(*arguments)
    return graph


def _by_cuda_events(graph, repeats):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(repeats):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / repeats


def by_the_wall_clock(call, repeats):
    """Microseconds, with the host's work."""
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) * 1e6 / repeats


def race(contenders, calls=1, turn=10_000, clock=_by_cuda_events, rounds=ROUNDS):
    """Median microseconds a call. The order is shuffled because a power-hungry kernel slows the one after it."""
    names = list(contenders)
    repeats = {name: max(1, int(turn / clock(contenders[name], 1))) for name in names}
    timed = [
        {name: clock(contenders[name], repeats[name]) for name in random.sample(names, len(names))}
        for _ in range(rounds)
    ]
    return {name: statistics.median(times[name] for times in timed) / calls for name in names}


def _device_name():
    return torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"


def print_heading(unit, columns):
    print(f"{_device_name()}, torch {torch.__version__}; {unit}\n")
    print_row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def save(path, name, row):
    """Replaces one row, and keeps the others if they come from the same kind of machine."""
    machine = {"gpu": _device_name(), "torch": torch.__version__}
    kept = json.loads(path.read_text()) if path.exists() else {}
    rows = kept["rows"] if kept.get("machine") == machine else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "rows": rows | {name: row}}, indent=1) + "\n")
