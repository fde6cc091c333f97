"""A transformers model, built from its config alone with the textbook ("eager") attention."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from ...torch_private.fakes import swap_in_fakes
from ..failures import BadInput, blaming
from . import Request, Target
from .hugging_face_inputs import example_inputs

_COPIES = 4  # of the weights that a run needs room for, as `verify` holds a wider one


def load(request: Request, device: str | None) -> Target:
    config = _config(request.name.removeprefix("hf:"))
    saved = config.dtype if config.dtype in (torch.float16, torch.bfloat16, torch.float32) else torch.bfloat16
    dtype = getattr(torch, request.dtype) if request.dtype else saved
    faking: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    with blaming(f"cannot build a {config.model_type} model from this config"):
        model = _build(config, dtype, "meta")
        if device is None:
            faking = swap_in_fakes(model)
        else:
            _check_room(model, device)
            torch.manual_seed(0)
            model = _build(config, dtype, device)
    with blaming(f"cannot make inputs for {type(model).__name__}"), faking, torch.device(device or "cpu"):
        inputs, shape = example_inputs(model, request, dtype)
    weights = ", random weights" if device else ""
    return Target(model, (), inputs, f"{type(model).__name__}{weights}, {shape}, {str(dtype).removeprefix('torch.')}")


def _config_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not name:
        raise BadInput("name a model or a folder after hf:")
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise BadInput(f"no config.json in {path}")
        return path / "config.json"
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
        raise BadInput(f"no such folder: {path}")
    with blaming(f"'{name}' is no folder, and its config cannot be fetched from the Hub"):
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))


def _config(name: str) -> Any:
    path, label = _config_file(name), f"the config of {name}"
    with blaming(f"cannot read {label}"):
        fields = json.loads(path.read_bytes())  # unlike transformers, this takes a byte-order mark and UTF-16
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise BadInput(f"{label} names no model_type")
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in fields:
            raise BadInput(f"model type '{kind}' needs remote code, which hf: never runs; build it in a factory")
        close = difflib.get_close_matches(kind.lower(), transformers.CONFIG_MAPPING.keys(), n=1, cutoff=0.8)
        guess = f"; did you mean '{close[0]}'?" if close else ""
        raise BadInput(f"unknown model type '{kind}' for transformers {transformers.__version__}{guess}")
    with tempfile.TemporaryDirectory() as folder, blaming(f"{label} is no valid {kind} config"):
        (Path(folder) / "config.json").write_text(json.dumps(fields))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _build(config: Any, dtype: torch.dtype, device: str) -> Any:
    """A task's head holds no attention and may read its inputs' values, so only a model that generates keeps it."""
    named: Any = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    exists = getattr(named, "config_class", None) is type(config)
    # Batched experts can always be traced without weights, but a real run would copy an expert for each token.
    experts = "batched_mm" if device == "meta" else None
    settings = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": experts}
    with torch.device(device):
        if exists and (named.can_generate() or type(config) not in transformers.MODEL_MAPPING):
            return named._from_config(config, **settings).eval()
        return transformers.AutoModel.from_config(config, trust_remote_code=False, **settings).eval()


def _check_room(model: torch.nn.Module, device: str) -> None:
    """A GPU raises when it is full, but the system would kill the process."""
    if device == "cpu" and hasattr(os, "sysconf"):
        weights = sum(weight.nbytes for weight in model.parameters())
        if weights * _COPIES > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
            raise BadInput(f"{weights / 1e9:.0f} GB of weights are too many to run here; `fuseattn report` needs none")
