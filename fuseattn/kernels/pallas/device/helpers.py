"""What generated functions call where JAX has no function that means the same and lowers for a TPU."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_FLOAT16_OVERFLOW = 65520.0
_FLOAT16_LEAST_NORMAL, _FLOAT16_LEAST = 2.0**-14, 2.0**-24


def floor_divide(top: Array, bottom: Array) -> Array:
    top, bottom = jnp.broadcast_arrays(top, bottom)
    return lax.div(top, bottom) - _truncation_rounds_up(top, bottom).astype(top.dtype)


def remainder(top: Array, bottom: Array) -> Array:
    top, bottom = jnp.broadcast_arrays(top, bottom)
    return lax.rem(top, bottom) + jnp.where(_truncation_rounds_up(top, bottom), bottom, 0)


def _truncation_rounds_up(top: Array, bottom: Array) -> Array:
    return (lax.rem(top, bottom) != 0) & ((top ^ bottom) < 0)


def larger(first: Array, second: Array) -> Array:
    """At a tie, the first gets the whole gradient."""
    return jnp.where(first == second, first, jnp.maximum(first, second))


def smaller(first: Array, second: Array) -> Array:
    return jnp.where(first == second, first, jnp.minimum(first, second))


def expm1(x: Array) -> Array:
    return jnp.tanh(x / 2) * (jnp.exp(x) + 1)


def log2(x: Array) -> Array:
    """Exact at powers of two, where buckets of distances have their edges."""
    rough = jnp.log(x) * (1 / math.log(2))
    whole = jnp.clip(jnp.round(lax.stop_gradient(rough)), -126, 127)
    return rough + lax.stop_gradient(jnp.where(x == _power_of_two(whole), whole - rough, 0))


def exp2(x: Array) -> Array:
    """JAX's own multiplies by log(2) first, so its error grows with the argument."""
    whole = jnp.clip(jnp.round(lax.stop_gradient(x)), -126, 127)
    return jnp.exp2(x - whole) * _power_of_two(whole)


def _power_of_two(whole: Array) -> Array:
    return lax.bitcast_convert_type((whole.astype(jnp.int32) + 127) << 23, jnp.float32)


@jax.custom_jvp
def round_bf16(x: Array) -> Array:
    return _without_last_bits(x, 16)


@jax.custom_jvp
def round_f16(x: Array) -> Array:
    subnormal = jnp.round(x / _FLOAT16_LEAST) * _FLOAT16_LEAST
    rounded = jnp.where(jnp.abs(x) < _FLOAT16_LEAST_NORMAL, subnormal, _without_last_bits(x, 13))
    return jnp.where(jnp.abs(x) >= _FLOAT16_OVERFLOW, x * math.inf, rounded)


for _rounding in (round_bf16, round_f16):
    _rounding.defjvps(lambda tangent, *_: tangent)


def _without_last_bits(x: Array, count: int) -> Array:
    """Rounds to nearest even, in integers: XLA may drop a pair of conversions, and a TPU has no float16."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    bits = (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) & -(1 << count)
    return jnp.where(x == x, lax.bitcast_convert_type(bits, jnp.float32), x)
