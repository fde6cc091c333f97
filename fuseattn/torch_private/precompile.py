"""Compiled functions that torch saves for another process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx


def is_in_aot_compile() -> bool:
    from torch._functorch import config

    return config.force_autograd_cache and config.bundled_autograd_cache


def keep_out_of_precompile_cache(graph: fx.GraphModule) -> None:
    """With `caching_precompile`, AOTAutograd files its work under this name, and a later process runs that alone."""
    vars(graph).pop("_backend_id", None)


def serializable(
    call: Callable[..., Any], compiled: Any, rewrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """`call`, in the form that `aot_compile` can save. It wraps Inductor's `compiled`, as `rewrap` will at a load."""
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    def run(*inputs: Any) -> Any:
        return call(*inputs)

    run.serialize = lambda: _WrappedCacheEntry(compiled.serialize(), rewrap)  # type: ignore[attr-defined]
    return BundledAOTAutogradSerializableCallable(run)


@dataclass
class _WrappedCacheEntry:
    """Stands in for AOTAutograd's cache entry, which is all that torch saves of a compiled function."""

    entry: Any
    rewrap: Callable[[Callable[..., Any]], Callable[..., Any]]
    sanitized_aot_config: None = None  # torch reads it, only to pass it to `wrap_post_compile`

    def wrap_post_compile(self, *_: Any) -> Callable[[list[Any]], Any]:
        from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

        call = self.rewrap(deserialize_bundled_cache_entry(self.entry))
        return lambda inputs: call(*inputs)
