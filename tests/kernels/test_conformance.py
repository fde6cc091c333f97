"""What every forward family owes a call that it takes. A new one is held to this once it is in `FAMILIES`."""

import pytest
import torch

from dispatchers import forcing, of
from forms import ABSORBED, FORMS
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.passes import planning
from fuseattn.runtime.families import FAMILIES
from support import assert_fuses, assert_trains, qkv

# These take only FP8 prefills, latent caches and wide heads, and have tests of their own.
SPECIAL = ("fp8", "latent", "wide")
NAMES = [f.name for f in FAMILIES if f.variant != "backward" and f.name not in SPECIAL]
pytestmark = [pytest.mark.parametrize("name", NAMES), *([] if INTERPRETING else [pytest.mark.gpu])]


def check(name, form, run):
    q, k, v = qkv(40, 72, batch=1, heads=2, kv_heads=1, dtype=torch.float16, device="cpu" if INTERPRETING else "cuda")
    program, extras = (FORMS | ABSORBED)[form](q, k)
    with forcing(of(name)) as launched:
        run(program, q, k, v, *extras)
    if not launched:
        pytest.skip("the family does not take this problem on this device")


@pytest.mark.parametrize("form", ["causal", "documents", "sink_and_logsumexp", "rotary", "scaled_cache", "gate"])
def test_masks_row_outputs_prologues_and_epilogues(name, form, monkeypatch):
    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)
    check(name, form, assert_fuses)


@pytest.mark.parametrize("form", ["causal", "weights_dropped"])
def test_what_the_backward_pass_needs(name, form, monkeypatch):
    """The row statistics, the residual, the copy of the result, and the dropout mask."""
    monkeypatch.setattr(planning, "pays_to_keep_residual", lambda *_: True)
    check(name, form, assert_trains)
