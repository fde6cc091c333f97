"""The JAX text of each operation in `ir/table.py`. It must serve both XLA and Pallas's lowering for a TPU.

`{0}`, `{1}` and `{2}` stand for the arguments, and `helpers` for `device/helpers.py`.
"""

from ...ir.table import LARGER, SMALLER, STOP_GRADIENT, WEIGHT

_IN_NUMPY = ("abs", "floor", "ceil", "round", "exp", "sqrt", "tanh", "log", "log10", "log1p", "sin", "cos")

OP_TEXT = {
    **{name: f"jnp.{name}({{0}})" for name in _IN_NUMPY},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "{0} * {1} + {2}",
    "div": "{0} / {1}",
    "div_rn": "{0} / {1}",
    "floor_divide": "helpers.floor_divide({0}, {1})",
    "remainder": "helpers.remainder({0}, {1})",
    "wrapping_mul": "(jnp.int32({0}) * jnp.int32({1})).astype(int)",
    LARGER[0.5]: "jnp.maximum({0}, {1})",
    LARGER[1.0]: "helpers.larger({0}, {1})",
    LARGER[0.0]: "helpers.larger({1}, {0})",
    SMALLER[0.5]: "jnp.minimum({0}, {1})",
    SMALLER[1.0]: "helpers.smaller({0}, {1})",
    SMALLER[0.0]: "helpers.smaller({1}, {0})",
    "le": "{0} <= {1}",
    "lt": "{0} < {1}",
    "eq": "{0} == {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_xor": "{0} ^ {1}",
    "logical_not": "~{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "where": "jnp.where({0}, {1}, {2})",
    "cast": "{0}",
    STOP_GRADIENT: "lax.stop_gradient({0})",
    WEIGHT: "{0}",
    "pow": "jnp.power({0}, {1})",
    "rsqrt": "lax.rsqrt({0})",
    "sigmoid": "lax.logistic({0})",
    "erf": "lax.erf({0})",
    "atan": "jnp.arctan2({0}, jnp.ones_like({0}))",
    "exp2": "helpers.exp2({0})",
    "expm1": "helpers.expm1({0})",
    "log2": "helpers.log2({0})",
}
