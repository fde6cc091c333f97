"""Inputs for a transformers model, from the names that its `forward` takes and the sizes in its config."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..failures import BadInput
from . import Request

_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it
_DEFAULT_LENGTH = 2048
_DEFAULT_IMAGE_SIZE = 224


def example_inputs(model: Any, request: Request, dtype: torch.dtype) -> tuple[dict[str, Any], str]:
    """The keyword inputs, and their sizes in words."""
    config, batch, name = model.config, request.batch or 1, type(model).__name__
    takes = inspect.signature(model.forward).parameters
    cache_name = next((each for each in _CACHE_NAMES if each in takes), None)
    names = [model.main_input_name]
    if hasattr(config, "vision_config") and "input_ids" in takes:
        # A language model can do without an image, but a pair of encoders cannot.
        names = ["input_ids"] if cache_name else ["input_ids", "pixel_values"]
    if "decoder_input_ids" in takes and config.is_encoder_decoder:
        names.append("decoder_input_ids")
    limit = _positions(config)
    length = request.seq or min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    beyond = f" (past its {limit} positions)" if limit and length > limit else ""
    inputs = {each: _input(each, config, batch, length, dtype) for each in names}
    has_length = any(each.endswith("_ids") for each in names) or hasattr(config, "conv_stride")
    if request.seq and not has_length:
        raise BadInput(f"--seq cannot apply: the config sets the size of {name}'s {names[0]}")
    if not request.decode:
        return inputs | (
            {"use_cache": False} if request.train and "use_cache" in takes else {}
        ), f"batch {batch}" + f", {length} tokens{beyond}" * has_length
    if cache_name is None or not names[-1].endswith("_ids"):
        raise BadInput(f"--decode cannot apply: {name} keeps no cache of keys")
    return _next_step(model, inputs, names[-1], cache_name), f"batch {batch}, decoding token {length}{beyond}"


def _positions(config: Any) -> int | None:
    for field in ("max_position_embeddings", "max_target_positions"):
        if isinstance(limit := getattr(config.get_text_config(), field, None), int) and limit > 0:
            # Some models reserve their first positions, and so have 514 for 512 tokens.
            return limit - 2 if limit > 64 and limit % 64 == 2 else limit
    return None


def _input(name: str, config: Any, batch: int, length: int, dtype: torch.dtype) -> Tensor:
    if name.endswith("input_ids"):
        return torch.randint(config.get_text_config(decoder=name != "input_ids" or None).vocab_size, (batch, length))
    if name == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", _DEFAULT_IMAGE_SIZE)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        sides = (size, size) if isinstance(size, int) else size
        return torch.randn(batch, *frames, getattr(vision, "num_channels", 3), *sides, dtype=dtype)
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)
    if name == "input_values" and hasattr(config, "conv_stride"):
        for kernel, stride in zip(reversed(config.conv_kernel), reversed(config.conv_stride), strict=True):
            length = (length - 1) * stride + kernel
        return torch.randn(batch, length, dtype=dtype)
    if name == "input_values" and hasattr(config, "num_mel_bins"):
        return torch.randn(batch, config.max_length, config.num_mel_bins, dtype=dtype)
    raise BadInput(f"cannot make {name} for model type '{config.model_type}'; pass its inputs from a factory")


def _next_step(model: Any, inputs: dict[str, Any], growing: str, cache_name: str) -> dict[str, Any]:
    """Runs all tokens but the last, since only the model knows the form of its cache."""
    tokens = inputs[growing]
    step = {growing: tokens[:, -1:].clone(), "use_cache": True}
    if tokens.shape[1] == 1:
        return inputs | step
    earlier = model(**inputs | {growing: tokens[:, :-1]}, use_cache=True, return_dict=True)
    if (cache := next((value for value in earlier.values() if isinstance(value, Cache)), None)) is None:
        raise BadInput(f"--decode cannot apply: {type(model).__name__} keeps no cache of keys")
    if growing == "decoder_input_ids":
        step["encoder_outputs"] = (earlier.encoder_last_hidden_state,)
    return step | {cache_name: cache}
