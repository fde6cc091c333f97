"""What the GPU benchmarks share: compiling ahead, racing CUDA graphs, and keeping the results."""

import contextlib
import json
import multiprocessing
import random
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
ROUNDS = 15
warnings.filterwarnings("ignore", module="torch|transformers|workloads")


def parse(parser, choices):
    """The arguments, and those of the `choices` that they name, by name or by group."""
    parser.add_argument("only", nargs="*", help="names or groups; all by default")
    parser.add_argument("--jobs", type=int, default=10, help="processes that compile ahead; 0 for none")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the figures as JSON")
    args = parser.parse_args()
    if unknown := set(args.only) - {name for choice in choices for name in (choice.name, choice.group)}:
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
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


def _microseconds(graph, repeats):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(repeats):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / repeats


def race(graphs, calls=1, turn=10_000):
    """Median microseconds a call. The order is shuffled because a power-hungry kernel slows the one after it."""
    repeats = {name: max(1, int(turn / _microseconds(graph, 1))) for name, graph in graphs.items()}
    rounds = [
        {name: _microseconds(graphs[name], repeats[name]) for name in random.sample(list(graphs), len(graphs))}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) / calls for name in graphs}


def print_heading(unit, columns):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; {unit}\n")
    print_row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def save(path, name, row):
    """Replaces one row, and keeps the others if they come from the same kind of machine."""
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    kept = json.loads(path.read_text()) if path.exists() else {}
    rows = kept["rows"] if kept.get("machine") == machine else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "rows": rows | {name: row}}, indent=1) + "\n")
