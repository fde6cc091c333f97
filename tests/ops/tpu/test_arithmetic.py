"""The JAX text of each operation: its values in XLA, and its lowering in a kernel for a TPU."""

import random
from types import SimpleNamespace

import pytest
import torch

import arithmetic
import tpu
from arithmetic import SIDE

pl = pytest.importorskip("jax.experimental.pallas")

from fuseattn.kernels.pallas.device.evaluate import Scope, defined  # noqa: E402
from fuseattn.kernels.pallas.printer import function_text  # noqa: E402
from fuseattn.kernels.pallas.tiling import Sizes  # noqa: E402

jax, jnp = tpu.jax, tpu.jnp
ROWS = arithmetic.table_rows()


def inputs():
    """With no subnormal numbers, which XLA takes for zero, and with integers whose products fit 32 bits."""
    seeded = random.Random(0)
    floats = [x for x in arithmetic.FLOATS if not 0 < abs(x) < 1e-30]
    floats += [seeded.uniform(-8, 8) for _ in range(SIDE - len(floats))]
    return arithmetic.inputs_from(floats, [0, *(seeded.randint(-3000, 3000) for _ in range(SIDE - 1))], "cpu")


def test_values():
    given = inputs()
    scope = Scope.of_scores(Sizes(1, 1, 1, SIDE, SIDE), [*map(tpu.to_jax, given)])

    def mismatch(case, expr):
        got = tpu.to_torch(jnp.broadcast_to(scope(expr)[0, 0, 0], (SIDE, SIDE)))
        if expr.op == "fma":  # JAX has none, so the product is rounded
            case = case._replace(program=lambda a, b, c: a * b + c)
        want = case.eager(given)
        ignored = (want != 0) & (want.double().abs() < torch.finfo(torch.float32).tiny)
        if expr.op == "cast" and expr.dtype.is_int:
            ignored = ~(given[case.slots[0]].abs() < 2**31)
        return arithmetic.mismatch(case, got, given, ignored)

    arithmetic.assert_none(mismatch(case, expr) for case, expr in ROWS.items())


@pytest.mark.sampled
def test_every_operation_lowers():
    def kernel(reals, wholes, out):
        held = {"f": reals[...], "i": wholes[...], "b": wholes[...] > 0}
        for expr in ROWS.values():
            loads = list(dict.fromkeys(expr.args))
            tile = SimpleNamespace(input=[held[load.dtype.kind] for load in loads].__getitem__)
            out[...] += defined(function_text("value", expr, loads)).value(tile).astype(jnp.float32)

    reals, wholes = (jax.ShapeDtypeStruct((8, 128), dtype) for dtype in (jnp.float32, jnp.int32))
    exported = jax.export.export(jax.jit(pl.pallas_call(kernel, out_shape=reals)), platforms=["tpu"])(reals, wholes)
    assert "tpu_custom_call" in exported.mlir_module()
