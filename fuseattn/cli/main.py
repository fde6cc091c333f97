"""The arguments, and the exit status: 1 for a failed check and 2 for bad input."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..cost.gpus import CHIPS, Gpu
from ..report.words import printable
from .failures import BadInput, cause, require
from .targets import Request

_DTYPES = {"float16": ("fp16", "f16", "half"), "bfloat16": ("bf16",), "float32": ("fp32", "f32", "float")}
_PLOT_FORMATS = (".png", ".svg", ".pdf")
# They log what they are about to raise, or that there is no GPU.
_NOISY_LOGGERS = ("torch._subclasses.fake_tensor", "torch.export", "torch.utils.cpp_extension")
_QUIET_LIBRARIES = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_TARGETS = """\b
TARGET is one of:
  file.py:factory    a function that returns (model, inputs)
  module:factory     the same, in a module that can be imported
  hf:NAME_OR_FOLDER  a Hugging Face model, built from its config alone
  program.pt2        an archive from torch.export.save

Factories and archives run code, so use only those that you trust."""


def _positive(_: click.Context, option: click.Parameter, value: int | None) -> int | None:
    if value is not None and value < 1:
        raise BadInput(f"--{option.name} must be at least 1, not {value}")
    return value


def _dtype(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    for name, aliases in _DTYPES.items():
        if value.lower().removeprefix("torch.") in (name, *aliases):
            return name
    raise BadInput(f"unknown dtype '{value}'; choose from {', '.join(_DTYPES)}")


def _gpu(_: click.Context, __: click.Parameter, value: str | None) -> Gpu | None:
    if value is None:
        return None
    letters = functools.partial(re.sub, r"nvidia|geforce|[\s_-]", "")
    for gpu in CHIPS.values():
        if letters(value.lower()) == letters(gpu.name.lower()):
            return gpu
    raise BadInput(f"unknown GPU '{value}'; choose from {', '.join(CHIPS)}")


def _options(_: click.Context, __: click.Parameter, settings: Sequence[str]) -> dict[str, Any]:
    options = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not (name and equals):
            raise BadInput(f"--option takes NAME=VALUE, not '{setting}'")
        if name in options:
            raise BadInput(f"""--option sets {name} twice; write a list as {name}='["one", "other"]'""")
        options[name] = _value_of(name, text)
    return options


def _value_of(name: str, text: str) -> Any:
    """JSON, or else the text itself. So is a number where it names a module, as in a `Sequential`."""
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError as error:
        if text.startswith(("[", "{")):
            raise BadInput(f"the value of --option {name} is not valid JSON: {error}") from None
        return text
    return text if name == "exclude" and isinstance(value, (int, float)) else value


def _plot_file(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    require("matplotlib", "plot", "--plot")
    path = path.expanduser()
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise BadInput(f"cannot plot to {path}: its name must end in one of {', '.join(_PLOT_FORMATS)}")
    if not path.parent.is_dir():
        raise BadInput(f"cannot plot to {path}: no such folder")
    return path.absolute()  # a factory may change the working folder


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=_TARGETS, invoke_without_command=True)
@click.option("--debug", is_flag=True, hidden=True)
@click.version_option(package_name="fuseattn", message="fuseattn %(version)s")
@click.pass_context
def _commands(context: click.Context, debug: bool) -> None:
    """See which attention fuseattn rewrites in a model, why, and what it saves."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _command(function: Callable[..., int]) -> click.Command:
    """One that takes a target, and the flags that shape it."""

    @_commands.command(function.__name__, help=function.__doc__, epilog=_TARGETS)
    @click.argument("target")
    @click.option("--batch", type=int, metavar="N", callback=_positive, help="Sequences in the batch.")
    @click.option("--seq", type=int, metavar="N", callback=_positive, help="Tokens in each, cached ones included.")
    @click.option("--decode", is_flag=True, help="One step of generation, not the whole prompt.")
    @click.option("--dtype", metavar="NAME", callback=_dtype, help=f"One of {', '.join(_DTYPES)}.")
    @click.option("--train", is_flag=True, help="With gradients: the forward and the backward pass.")
    @functools.wraps(function)
    def command(
        target: str,
        batch: int | None,
        seq: int | None,
        decode: bool,
        dtype: str | None,
        train: bool,
        debug: bool,
        **own: Any,
    ) -> int:
        if train and decode:
            raise BadInput("--train cannot go with --decode: a step of generation has no backward pass")
        return function(Request(target, batch, seq, decode, dtype, train), **own)

    command.params.append(click.Option(["--debug"], is_flag=True, help="Show tracebacks and the libraries' logs."))
    return command


@_command
@click.option(
    "--gpu", metavar="NAME", callback=_gpu, help=f"One of {', '.join(CHIPS)}. [default: the present GPU, else H100]"
)
@click.option(
    "--show",
    type=click.Choice(["formulas", "graph", "kernel"], case_sensitive=False),
    multiple=True,
    help="Add each site's formulas in full, its subgraph before and after, or its generated Triton or Pallas.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_plot_file,
    help="Draw the roofline and each mask's tiles.",
)
@click.option(
    "--option",
    "options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_options,
    help="One of the backend's options, such as exclude=vision_tower.",
)
@click.option(
    "--ranks", type=click.IntRange(2, 1024), metavar="N", help="Project each site with its sequence sharded N ways."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--strict", is_flag=True, help="Exit with 1 if any attention is declined.")
def report(
    request: Request,
    gpu: Gpu | None,
    show: Sequence[str],
    plot: Path | None,
    options: dict[str, Any],
    ranks: int | None,
    as_json: bool,
    strict: bool,
) -> int:
    """Say what fuses, why, and the traffic saved. Needs no GPU."""
    if show and as_json:
        raise BadInput("--show prints text, so it cannot go with --json")
    with _without_collection():
        from .report import checked_options, print_report

        ours = checked_options(options)
        findings = print_report(request, ours, gpu, show, plot, ranks, as_json)
    return int((strict or ours.strict) and not all(finding.site.fused or finding.is_excluded for finding in findings))


@_command
def verify(request: Request) -> int:
    """Run TARGET fused and in eager, and report the error.

    It runs on the GPU if there is one, and exits with 1 if the error is too large.
    """
    from .verify import print_errors

    return int(not print_errors(request))


@_command
def bench(request: Request) -> int:
    """Time TARGET beside Inductor, and beside the prediction.

    It runs on the GPU if there is one.
    """
    from .bench import print_timings

    print_timings(request)
    return 0


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Importing and tracing make millions of objects that stay, and the collector would scan them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000, 100, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Holds warnings back until the command has succeeded, so that a failure is one line."""

    def reject(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            logger.addFilter(reject)
            stack.callback(logger.removeFilter, reject)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.filterwarnings("ignore", module=r"(torch|transformers|huggingface_hub)\b")
        warnings.simplefilter("ignore", FutureWarning)
        yield
    for message in dict.fromkeys(str(warning.message).strip().split("\n")[0] for warning in caught):
        click.echo(f"warning: {printable(message)}", err=True)


def main(arguments: Sequence[str]) -> int:
    debug = "--debug" in arguments
    try:
        with contextlib.nullcontext() if debug else _quietly():
            return _commands.main(arguments, "fuseattn", standalone_mode=False) or 0
    except click.Abort:
        return 130
    except click.ClickException as error:
        message = " ".join(error.format_message().split())
    except Exception as error:
        if debug:
            traceback.print_exc()
        message = str(error) if isinstance(error, BadInput) else f"{cause(error)} (--debug shows where)"
    click.echo(f"error: {printable(message)}", err=True)
    return 2


def _reserve_stdout() -> None:
    """What native code and child processes print then goes to stderr too."""
    if sys.stdout and sys.stderr:
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)


def run() -> None:
    _reserve_stdout()
    if "--debug" not in sys.argv:
        os.environ.update(_QUIET_LIBRARIES | dict(os.environ))
    status = main(sys.argv[1:])
    gc.freeze()  # spares the interpreter a last scan of every traced object
    sys.exit(status)
