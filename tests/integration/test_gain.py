"""Sites that Inductor's matmuls run faster than the kernels would. `benchmarks/gain.py` times such shapes."""

import pytest
import torch
import torch.nn.functional as F

import fuseattn
from dispatchers import as_for_a_gpu, changed
from fuseattn.cost.gpus import GPUS
from fuseattn.integration.explain import survey
from support import Recording, assert_like_eager, matmul_precision, positions, qkv, scores

BF16, F32 = torch.bfloat16, torch.float32
VAE = 4, 1, 4096, 4096, 512


def dense(q, k, v):
    return scores(q, k).softmax(-1) @ v


def causal(q, k, v):
    query, key = positions(q, k)
    return scores(q, k).masked_fill(key > query, -torch.inf).softmax(-1) @ v


def operands(shape, dtype=BF16, trains=True):
    batch, heads, queries, keys, size = shape
    lengths = queries, keys, keys
    return [torch.empty(batch, heads, n, size, dtype=dtype, device="meta", requires_grad=trains) for n in lengths]


def is_fused(program, args, **options):
    (site,) = fuseattn.explain(torch.compile(program, backend="fuseattn", options=options), *args).sites
    assert site.fused or site.reason.startswith("fusing would not gain: the kernels would take about")
    return site.fused


@pytest.mark.parametrize(
    "program, shape, dtype, precision, in_inference, in_training",
    [
        (dense, VAE, BF16, "highest", True, False),
        (causal, (1, 16, 4096, 4096, 512), BF16, "highest", True, True),
        (dense, (64, 8, 64, 64, 256), BF16, "highest", True, False),
        (dense, (32, 8, 1, 4096, 128), BF16, "highest", True, False),
        (dense, (8, 8, 1024, 1024, 128), BF16, "highest", True, True),
        (dense, VAE, F32, "high", False, False),
        (dense, (8, 8, 1024, 1024, 128), F32, "high", True, False),
        (causal, (8, 12, 1024, 1024, 64), F32, "high", True, True),
        (dense, (4, 8, 1024, 1024, 256), F32, "highest", True, True),
        (dense, (4096, 8, 6, 6, 32), F32, "highest", True, True),  # cuBLAS pays for each matrix
        (dense, (2, 2, 70, 70, 512), F32, "high", True, True),  # the host's time decides
    ],
)
def test_the_verdict_for_an_h100(program, shape, dtype, precision, in_inference, in_training):
    with matmul_precision(precision):
        verdicts = [is_fused(program, operands(shape, dtype, trains)) for trains in (False, True)]
    assert verdicts == [in_inference, in_training]


@pytest.mark.parametrize("options", [{"strict": True}, {"variant": "prefill"}, {"batch_invariant": True}], ids=str)
def test_an_option_that_asks_for_the_kernels_gets_them(options):
    assert is_fused(dense, operands(VAE), **options)


def test_sdpa_has_no_such_rival():
    assert is_fused(lambda *args: F.scaled_dot_product_attention(*args), operands(VAE))


def test_nor_has_a_copy_from_fuse():
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, *args: dense(*args)})()
    _, report = fuseattn.fuse(torch.export.export(model, args := (*operands(VAE),)).module(), args)
    assert [site.fused for site in report.sites] == [True]


def test_only_gpus_that_the_model_was_fitted_to():
    sites = [survey(dense, operands(VAE), {}, GPUS[name])[0].site for name in ("H100", "H200", "A100")]
    assert [site.fused for site in sites] == [False, False, True] and "strict" in sites[0].hint


def test_the_copies_that_matmuls_need_count_against_them():
    q, k, v = (torch.empty(64, 128, 8, 256, dtype=BF16, device="meta").requires_grad_().transpose(1, 2) for _ in "qkv")
    assert is_fused(dense, (q, k, v)) and not is_fused(dense, operands((64, 8, 128, 128, 256)))


def test_large_matrices_are_not_stored_for_the_sake_of_time():
    assert is_fused(dense, operands((2, 1, 16384, 16384, 512)))


def sigmoid(q, k, v):
    return scores(q, k).sigmoid() @ v


@pytest.mark.parametrize("program", [dense, sigmoid])
@pytest.mark.parametrize("layers, fused", [(32, False), (33, True)])
def test_nor_are_those_of_many_layers(program, layers, fused):
    def model(q, k, v):
        for _ in range(layers):
            q = program(q, k, v)
        return q

    with matmul_precision("high"):
        sites = fuseattn.explain(model, *operands((2, 16, 2048, 2048, 128), F32)).sites
    assert [site.fused for site in sites] == [fused] * layers


def test_a_dynamic_length_that_outgrows_the_limit_is_fused():
    backend = Recording(is_for_inductor=True)
    compiled = torch.compile(dense, backend=backend, dynamic=True)
    with changed(gpu_of=lambda _: GPUS["H100"], runs_kernels=lambda _: True):
        for length in (4096, 5000, 40000):
            compiled(*operands((2, 1, length, length, 512)))
    assert [site.fused for site in backend.sites] == [False, True]


@pytest.mark.parametrize("bounds, fused", [({"min": 2, "max": 8}, False), ({"min": 2, "max": 64}, True)])
def test_a_declared_range_is_not_narrowed(bounds, fused):
    backend, args = Recording(is_for_inductor=True), operands(VAE)
    for x in args:
        torch._dynamo.mark_dynamic(x, 0, **bounds)
    with changed(gpu_of=lambda _: GPUS["H100"], runs_kernels=lambda _: True):
        torch.compile(dense, backend=backend)(*args)
    assert [site.fused for site in backend.sites] == [fused]


def test_a_cpu_keeps_the_operator_and_a_declined_site_keeps_its_result():
    args, backends = qkv(1024, batch=2, heads=1, size=512), [Recording(is_for_inductor=True) for _ in range(2)]
    with matmul_precision("high"):
        assert_like_eager(torch.compile(dense, backend=backends[0])(*args), dense, args)
        with as_for_a_gpu():
            assert torch.equal(torch.compile(dense, backend=backends[1])(*args), dense(*args))
    assert [len(backend.calls("attention")) for backend in backends] == [1, 0]


def test_one_query_over_computed_values_is_listed_though_it_looks_like_a_router():
    assert not is_fused(lambda q, k, v: dense(q, k.tanh(), v.tanh()), operands((32, 8, 1, 4096, 128)))
