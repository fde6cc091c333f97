"""Each kernel against eager: on a GPU, or in Triton's interpreter when test_interpreter.py starts this file."""

import pytest
import torch

import support
from dispatchers import forcing, of
from forms import ABSORBED, FORMS, NO_SOFTMAX
from fuseattn.ir.spec import Spec
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.passes import planning
from support import Recording, assert_fuses, assert_like_eager, fused_for_any_length, qkv, scores

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
DEVICE = "cpu" if INTERPRETING else "cuda"
HAS_HOPPER = not INTERPRETING and support.HAS_HOPPER
FEW_TILES = {"queries": 40, "keys": 171, "heads": 2, "kv_heads": 1} if INTERPRETING else {}  # float32's are small
KERNELS = {
    "portable": of("portable"),
    "decode": of("decode", lambda config: config.splits == 1),
    "split": of("decode", lambda config: config.splits > 1),
    "hopper": of("hopper"),
}
each_kernel = pytest.mark.parametrize(
    "kernel",
    [pytest.param(k, marks=pytest.mark.skipif(k == "hopper" and not HAS_HOPPER, reason="sm_90")) for k in KERNELS],
)


@pytest.fixture(autouse=True)
def schedule_short_masks_too(monkeypatch):
    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)


def skip_unsplit_in_the_interpreter(kernel):
    if INTERPRETING and kernel == "decode":
        pytest.skip("slow, and the split kernel runs the same generated code")


def check(kernel, form, q, k, v):
    program, extras = (FORMS | ABSORBED | NO_SOFTMAX)[form](q, k)
    with forcing(KERNELS[kernel]) as launched:
        backend = assert_fuses(program, q, k, v, *extras)
        if not INTERPRETING:  # the second call reuses the prepared launch
            assert_fuses(program, q.neg_(), k, v.neg_() if v.is_contiguous() else v, *extras)
    assert len(launched) == 1
    if form in ABSORBED:
        assert len(backend.calls("attention")[0].args[3]) >= len(extras)
    return launched


def operands(kernel, dtype=torch.float16, **sizes):
    if kernel in ("decode", "split"):
        sizes = {"queries": 3, "keys": 333 if INTERPRETING else 1333, "heads": 4, "kv_heads": 2} | sizes
    elif INTERPRETING:
        sizes = {"queries": 270, "keys": 301, "heads": 2, "kv_heads": 1} | sizes
    else:  # more tiles than multiprocessors
        sizes = {"queries": 900, "keys": 1001, "batch": 5, "heads": 12, "kv_heads": 4} | sizes
    return qkv(**{"size": 16 if INTERPRETING else 64} | sizes, dtype=dtype, device=DEVICE)


@each_kernel
@pytest.mark.parametrize("form", FORMS)
def test_masks_and_scores(kernel, form):
    skip_unsplit_in_the_interpreter(kernel)
    check(kernel, form, *operands(kernel))


@each_kernel
@pytest.mark.parametrize("form", ABSORBED)
def test_prologues_and_epilogues(kernel, form, monkeypatch):
    if kernel == "hopper" and form in ("interleaved_rotary", "rotary_keys", "scaled_cache"):
        pytest.skip("only the portable kernels compute these")
    monkeypatch.setattr(planning, "pays_to_absorb", lambda *_: True)
    small = {"batch": 1, "size": 48, "keys": 150, "queries": 70 if kernel == "portable" else 3}
    check(kernel, form, *operands(kernel, **(small if INTERPRETING else {"size": 96})))


@pytest.mark.skipif(not HAS_HOPPER, reason="sm_90")
@pytest.mark.parametrize("form", ["bias", "mask_tensor", "boolean_tensor", "float32_bias"])
@pytest.mark.parametrize("size", [64, 128])
def test_matrices_fetched_by_tma(form, size):
    (plan,) = check("hopper", form, *operands("hopper", keys=1008, size=size))
    assert plan.config.staged_stages


@each_kernel
@pytest.mark.parametrize("form", ["causal", "padded_with_lowest", "mask_tensor", "steep_bias"])
def test_bfloat16(kernel, form):
    check(kernel, form, *operands(kernel, torch.bfloat16, **(FEW_TILES or {"size": 128})))


@pytest.mark.parametrize("kernel", ["portable", "split"])
@pytest.mark.parametrize("form", ["causal", "padded_with_lowest", "softcap"])
def test_float32(kernel, form):
    check(kernel, form, *operands(kernel, torch.float32, **FEW_TILES))


@each_kernel
@pytest.mark.parametrize("size, value_size", [(8, 24), (32, 32), (80, 80), (96, 40), (192, 128), (256, 256)])
def test_head_sizes(kernel, size, value_size):
    check(
        kernel, "causal", *operands(kernel, size=size, value_size=value_size, **({"batch": 1} if INTERPRETING else {}))
    )


@pytest.mark.parametrize("kernel", ["portable", "split"])
def test_odd_head_sizes(kernel):
    check(kernel, "dense", *operands(kernel, size=13, value_size=7))


@each_kernel
@pytest.mark.parametrize("queries, keys", [(2, 129), (128, 256), (193, 130)])
def test_lengths(kernel, queries, keys):
    check(kernel, "causal", *operands(kernel, queries=queries, keys=keys, batch=1, heads=1, kv_heads=1))


@each_kernel
def test_strided_operands(kernel):
    q, k, v = operands(kernel, batch=2, heads=2, kv_heads=2)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    k = k.mT.contiguous().mT
    v = torch.cat([v, v], -1)[:1, :, :, 1::2].expand_as(v)
    check(kernel, "causal", q, k, v)


@pytest.mark.parametrize("form", ["lengths", "padded_with_lowest"])
@pytest.mark.parametrize("programs, kv_heads", [(2, 2), (41, 1)])
def test_unequal_sequences_share_the_programs(form, programs, kv_heads):
    """With few programs one holds several sequences, and with many a sequence has more parts than the merge takes."""
    q, k, v = operands("decode", batch=5, keys=700, heads=2, kv_heads=kv_heads)
    lengths = torch.tensor([1, 700, 0, 130, 9], device=DEVICE).view(-1, 1, 1, 1)

    def program(q, k, v, lengths):
        hidden = torch.arange(700, device=DEVICE) >= lengths
        if form == "lengths":
            return scores(q, k).masked_fill(hidden, -torch.inf).softmax(-1) @ v
        return scores(q, k).masked_fill(hidden.flip(-1), torch.finfo(q.dtype).min).softmax(-1) @ v

    with forcing(of("decode", lambda config: config.splits == 1), stream_k=programs) as launched:
        assert_fuses(program, q, k, v, lengths)
    assert [plan.config.stream_k for plan in launched] == [programs]


def test_one_launch_serves_a_growing_cache(dispatcher):
    backend, compiled = Recording(), None
    for keys in (17, 32, 129, 256):
        q, k, v = operands("decode", queries=1, keys=keys)
        program, extras = FORMS["padded_with_lowest"](q, k)
        compiled = compiled or torch.compile(program, backend=backend, dynamic=True)
        assert_like_eager(compiled(q, k, v, *extras), program, (q, k, v, *extras))
    assert len(backend.calls("attention")) == 1 and sum(isinstance(key[0][0], Spec) for key in dispatcher.prepared) <= 2


@pytest.mark.parametrize("form", ["log_buckets", "bias"])
def test_a_launch_that_was_prepared_at_a_single_key(form, dispatcher):
    fused, arguments = fused_for_any_length(FORMS[form], dtype=torch.float16, device=DEVICE)
    for keys in (1, 2, 17, 300):
        args = arguments(1, keys)
        assert_like_eager(fused(*args), FORMS[form](*args[:2])[0], args)


@each_kernel
@pytest.mark.parametrize("form", NO_SOFTMAX)
def test_no_softmax(kernel, form):
    skip_unsplit_in_the_interpreter(kernel)
    check(kernel, form, *operands(kernel, torch.bfloat16 if form == "normalised_squares" else torch.float16))
