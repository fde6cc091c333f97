"""The kernels, compiled for GPUs that need not be present."""

import itertools
import math
import re

import pytest
import torch

import ptx
from caches import CACHES, LATENT, QUANTISED_LATENT, over_cache
from dispatchers import forcing, of
from forms import FORMS, VOTED, attend, rotary_tables, rotated
from fuseattn.cost.gpus import GPUS
from fuseattn.runtime.shared_code import shared_ptx

cross = pytest.importorskip("cross", reason="needs Triton")


def compiled(form, gpu, queries, keys, size, value_size=None, dtype=torch.bfloat16, trains=False):
    shapes = (2, 16, queries, size), (2, 4, keys, size), (2, 4, keys, value_size or size)
    q, k, v = (torch.empty(shape, dtype=dtype, requires_grad=trains) for shape in shapes)
    program, extras = (FORMS | VOTED)[form](q, k)
    return cross.kernels_of(program, (q, k, v, *extras), GPUS[gpu])


def assert_fenced(kernel):
    """Only the release of a buffer that matmuls alone have read may go without a proxy fence."""
    from fuseattn.kernels.hopper.primitives import channels

    events = ptx.events(kernel.asm["ptx"])
    signals = list(ptx.hand_overs(events))
    by_warps = [event for event in events if event.kind == "arrival of a warp"]
    unfenced = [signal.origins[0] for signal, is_fenced in signals if not is_fenced]
    assert not unfenced and len(signals) + len(by_warps) >= 6
    assert by_warps and all(event.passes_through(channels.Channel.release_slot) for event in by_warps)
    fenced_release = any(
        signal.passes_through(channels.Channel.release_slot) and signal.passes_through(channels.hand_over)
        for signal, _ in signals
    )
    assert fenced_release == any(event.passes_through(channels.Channel.load_tile) for event in events)


def assert_shares_its_code(kernel):
    assert "%own_barrier" in kernel.asm["ptx"] and cross.scratch_users(kernel) == []


@pytest.mark.parametrize(
    "form, size, value_size",
    [
        ("dense", 64, 64),
        ("causal", 64, 64),
        ("causal", 80, 80),
        ("causal", 128, 128),
        ("causal", 192, 128),
        ("causal", 256, 256),
        ("padded_with_lowest", 128, 128),
        ("bias", 64, 64),
        ("window", 64, 64),
    ],
)
def test_hopper_neither_spills_nor_serialises_its_matmuls(form, size, value_size):
    kernel = compiled(form, "H100", 3072, 3072, size, value_size)[-1]
    assert kernel.name == "fuseattn_hopper_prefill"
    assert kernel.metadata.shared <= GPUS["H100"].shared_bytes
    assert cross.spilled_bytes(kernel) == 0
    code = cross.instructions(kernel)
    waits = sum(line.startswith("WARPGROUP.DEPBAR") for line in code)
    assert 0 < 2 * waits < sum("HGMMA" in line for line in code)
    assert any("UTMALDG" in line for line in code) and any("USETMAXREG" in line for line in code)
    assert_fenced(kernel)
    assert_shares_its_code(kernel)


def test_a_kernel_whose_code_cannot_be_shared_is_refused():
    text = compiled("causal", "H100", 3072, 3072, 128)[-1].asm["ptx"]
    marked = text + "mov.u32 %r1, 0; // shared code: 2 warpgroups, 232 and 40 registers"
    assert shared_ptx(text) is None
    with pytest.raises(RuntimeError, match="partitions in an unknown way"):
        shared_ptx(marked + "bar.sync 0, 128; bar.sync 0;")


@pytest.mark.parametrize("trains, most", [(False, 2), (True, 3)])
def test_a_step_has_few_barriers(trains, most):
    """Forward, those of the ping-pong. Backward, one for dS and two for dQ."""
    kernels = compiled("causal", "H100", 3072, 3072, 128, trains=trains)
    code = cross.instructions([kernel for kernel in kernels if "hopper" in kernel.name][-1])
    jumps = [(int(line.split()[-1], 16) // 16, n) for n, line in enumerate(code) if re.match(r"@.* BRA 0x", line)]
    loops = [code[start:end] for start, end in jumps if any("HGMMA" in line for line in code[start:end])]
    assert 0 < sum(line.startswith("BAR.") for line in min(loops, key=len)) <= most


def test_the_softmax_runs_while_a_matmul_is_in_flight():
    code = cross.instructions(compiled("causal", "H100", 3072, 3072, 128)[-1])
    waits = [n for n, line in enumerate(code) if line.startswith("WARPGROUP.DEPBAR")]
    overlapped = [code[start:stop] for start, stop in itertools.pairwise(waits) if code[start].endswith("0x1")]
    assert overlapped and all(sum("MUFU.EX2" in line for line in lines) >= 64 for lines in overlapped)


@pytest.mark.parametrize("form, size", [("causal", 128), ("bias", 64)])
def test_a_warp_that_seeks_new_maxima_waits_for_no_other(form, size):
    """Warps take that branch alone, so a barrier in it would hang."""
    code = cross.instructions(compiled(form, "H100", 3072, 3072, size)[-1])
    skipped = [code[n : int(line.split()[-1], 16) // 16] for n, line in enumerate(code) if re.search(r"\bBRA\b", line)]
    slow_paths = [
        lines
        for lines in skipped
        if sum("MUFU.EX2" in line for line in lines) >= 32 and not any("HGMMA" in line for line in lines)
    ]
    assert slow_paths and not any(line.startswith("BAR") for lines in slow_paths for line in lines)


def test_rotary_queries_and_a_gate_are_loaded_in_wide_pieces():
    def program(q, k, v, cos, sin, gate):
        return attend(rotated(q, cos, sin), k, v) * gate.sigmoid()

    q, k, v, gate = (torch.empty(2, 16, 3072, 128, dtype=torch.bfloat16) for _ in range(4))
    counter, kernel = cross.kernels_of(program, (q, k, v, *rotary_tables(q), gate), GPUS["H100"])
    loads = [line for line in cross.instructions(kernel) if "LDG" in line and "UTMA" not in line]
    assert (counter.name, kernel.name) == ("fuseattn_zero_counter", "fuseattn_hopper_prefill")
    assert any(".128" in line for line in loads) and not any(".U16" in line for line in loads)
    assert_fenced(kernel)
    assert_shares_its_code(kernel)


@pytest.mark.parametrize(
    "gpu, form, size, lazy",
    [("B200", "causal", 128, True), ("B200", "bias", 64, False), ("RTX 5090", "causal", 128, False)],
)
def test_blackwell_fits_and_uses_what_the_chip_has(gpu, form, size, lazy):
    with forcing(of("blackwell", lambda config: config.lazy == lazy), polynomial=True) as plans:
        kernel = compiled(form, gpu, 2048, 2048, size)[-1]
    text, metadata, has_tensor_memory = kernel.asm["ptx"], kernel.metadata, gpu == "B200"
    assert kernel.name == "fuseattn_blackwell_prefill" and "cp.async.bulk.tensor" in text
    assert ("tcgen05.mma" in text, "setmaxnreg" in text, "mma.sync" not in text) == (has_tensor_memory,) * 3
    assert bool(metadata.tmem_size) == has_tensor_memory and metadata.tmem_size <= 512
    assert metadata.shared <= GPUS[gpu].shared_bytes and cross.spilled_bytes(kernel) <= 8
    # A thread has half a row of each tile. Masked tiles take no cubic, and a lazy kernel has two exact steps more.
    decays = text.count("ex2.approx") - (1.75 + 2 * lazy) * plans[0].config.keys / 2
    assert 0 < decays <= 4


@pytest.mark.parametrize("gpu", ["A100", "L4", "B200"])
@pytest.mark.parametrize(
    "queries, size, dtype",
    [(2048, 128, torch.float16), (2048, 256, torch.bfloat16), (2048, 64, torch.float32), (1, 256, torch.float16)],
)
def test_portable_kernels_fit_shared_memory(gpu, queries, size, dtype):
    with forcing(lambda plan: plan.family.name != "blackwell"):
        kernels = compiled("causal", gpu, queries, 2048, size, dtype=dtype)
    assert [kernel.name for kernel in kernels] == (
        ["fuseattn_decode", "fuseattn_merge"] if queries == 1 else ["fuseattn_prefill"]
    )
    assert all(kernel.metadata.shared <= GPUS[gpu].shared_bytes for kernel in kernels)


@pytest.mark.parametrize("form, size", [("bias", 64), ("dense", 88), ("causal", 128), ("dense", 256)])
def test_the_hopper_backward_keeps_its_matmuls_asynchronous(form, size):
    kernels = {kernel.name: kernel for kernel in compiled(form, "H100", 2048, 2048, size, trains=True)}
    kernel = kernels["fuseattn_hopper_backward"]
    code = cross.instructions(kernel)
    assert kernel.metadata.shared <= GPUS["H100"].shared_bytes and cross.spilled_bytes(kernel) <= 32
    assert 0 < 3 * sum(line.startswith("WARPGROUP.DEPBAR") for line in code) < sum("HGMMA" in line for line in code)
    assert_fenced(kernel)


@pytest.mark.parametrize("shape, keys", [((2, 16, 1024, 40), 77), ((2, 16, 1024, 72), 128), ((64, 12, 197, 64), 197)])
def test_few_keys_or_many_short_heads_need_no_float32_sum_of_dq(shape, keys):
    q, k, v = (
        torch.empty(*shape[:2], length, shape[3], dtype=torch.bfloat16, requires_grad=True)
        for length in (shape[2], keys, keys)
    )
    kernels = {kernel.name: kernel for kernel in cross.kernels_of(FORMS["dense"](q, k)[0], (q, k, v), GPUS["H100"])}
    kernel = kernels["fuseattn_hopper_backward"]
    code = cross.instructions(kernel)
    assert "fuseattn_backward_narrow" not in kernels and not any("UTMARED" in line for line in code)
    assert 0 < 3 * sum(line.startswith("WARPGROUP.DEPBAR") for line in code) < sum("HGMMA" in line for line in code)
    assert_fenced(kernel)


@pytest.mark.parametrize("gpu, size, dtype", [("A100", 128, torch.float16), ("L4", 256, torch.bfloat16)])
def test_the_portable_backward_fits_shared_memory(gpu, size, dtype):
    kernels = compiled("dense", gpu, 2048, 2048, size, dtype=dtype, trains=True)
    last = "fuseattn_backward_narrow" if size == 128 else "fuseattn_backward_queries"
    assert {"fuseattn_backward_keys", last} < {kernel.name for kernel in kernels}
    assert all(kernel.metadata.shared <= GPUS[gpu].shared_bytes for kernel in kernels)


@pytest.mark.parametrize("form, values", [("padded_with_infinity", torch.bfloat16), ("documents", torch.float16)])
def test_the_joint_backward_fits_beside_a_ragged_mask_from_data(form, values):
    q, k, v = (torch.empty(2, 16, 4000, 128, dtype=x, requires_grad=True) for x in (torch.bfloat16,) * 2 + (values,))
    program, extras = FORMS[form](q, k)
    kernels = cross.kernels_of(program, (q, k, v, *extras), GPUS["A100"])
    assert kernels[-1].name == "fuseattn_backward_narrow"
    assert all(kernel.metadata.shared <= GPUS["A100"].shared_bytes for kernel in kernels)


@pytest.mark.parametrize("size", [128, 80])
def test_each_warp_of_the_joint_backward_takes_a_square(size):
    """It hangs on where Triton stops its search for connected matmuls."""
    kernel = next(x for x in compiled("causal", "A100", 2000, 2000, size, trains=True) if x.name.endswith("_keys"))
    divisions = set(re.findall(r"nvidia_mma<.*warpsPerCTA = \[(.*?)\]", kernel.asm["ttgir"]))
    assert divisions and divisions <= {"4, 2", "2, 4"} and kernel.metadata.shared <= GPUS["A100"].shared_bytes
    assert any(line.startswith("RED") for line in cross.instructions(kernel))


def steps_of_128_keys(form, size):
    """The instructions from the first matmul to the last, which leaves out the loader's."""
    with forcing(of("hopper", lambda config: config.keys == 128)):
        code = cross.instructions(compiled(form, "H100", 3072, 3072, size)[-1])
    matmuls = [n for n, line in enumerate(code) if "HGMMA" in line]
    return code[matmuls[0] : matmuls[-1] + 1]


@pytest.mark.parametrize("form", ["documents", "padded_with_infinity", "documents_in_the_high_word"])
def test_a_mask_of_loaded_vectors_takes_no_comparison_for_each_score(form):
    code = steps_of_128_keys(form, 128)
    assert any(line.startswith("VOTE") and re.search(r" R\d+,", line) for line in code)
    assert sum("ISETP" in line for line in code) < sum("FSEL" in line for line in code)
    assert 2 * sum(line.startswith("WARPGROUP.DEPBAR") for line in code) < sum("HGMMA" in line for line in code)


def test_votes_decide_documents_in_the_hopper_backward_too():
    kernel = next(x for x in compiled("documents", "H100", 2048, 2048, 128, trains=True) if "hopper_back" in x.name)
    assert any(line.startswith("VOTE") and re.search(r" R\d+,", line) for line in cross.instructions(kernel))


def test_a_window_on_an_image_takes_no_arithmetic_for_each_score():
    code = steps_of_128_keys("window_on_an_image", 64)
    assert 2 * sum("ISETP" in line or "IABS" in line for line in code) < sum("FSEL" in line for line in code)


def test_labels_that_no_vote_decides_have_room_in_shared_memory():
    assert compiled("documents_or_strides", "H100", 8100, 8100, 128)[-1].metadata.shared <= GPUS["H100"].shared_bytes


def test_wide_float32_values_beside_narrow_keys_fit_shared_memory():
    def program(q, k, v):
        return (q @ k.mT).float().softmax(-1) @ v

    q, k, v = (torch.empty(1, 2, 256, 256, dtype=x, requires_grad=True) for x in (torch.half, torch.half, torch.float))
    kernels = cross.kernels_of(program, (q, k, v), GPUS["L4"])
    assert "fuseattn_backward_delta" in {kernel.name for kernel in kernels}
    assert all(kernel.metadata.shared <= GPUS["L4"].shared_bytes for kernel in kernels)


@pytest.mark.parametrize("lengths", [1, 64], ids=["equal", "unequal"])
@pytest.mark.parametrize("name", ["one tensor", "finite mask", "paged", "fp8_blocks"])
def test_the_latent_kernel_overlaps_its_matmuls(name, lengths, caches_in_place):
    program, store = (LATENT | QUANTISED_LATENT)[name]
    q, kv = (torch.zeros(64, *shape, 576, dtype=torch.bfloat16) for shape in ((128, 1), (1008,)))
    with forcing(of("latent", lambda config: config.splits == 1)):
        kernel = cross.kernels_of(program, (q, torch.ones(lengths).long(), 512, *store(kv, 512)), GPUS["H100"])[0]
    code = cross.instructions(kernel)
    assert kernel.name == "fuseattn_hopper_latent" and kernel.metadata.shared <= GPUS["H100"].shared_bytes
    assert_fenced(kernel)
    assert sum("WARPGROUP.DEPBAR" in line for line in code) == 5 and not any("STG.E.U16" in line for line in code)
    if name == "one tensor" and lengths == 1:
        assert cross.spilled_bytes(kernel) == 0


def test_the_fp8_kernel_neither_spills_nor_shuffles_nor_takes_exponentials():
    q, k, v = (torch.empty(1, 16, 16384, 128, dtype=torch.bfloat16) for _ in "qkv")
    *before, kernel = cross.kernels_of(FORMS["causal"](q, k)[0], (q, k, v), GPUS["H100"], fp8_prefill=True)
    code = cross.instructions(kernel)
    assert [step.name for step in before] == ["fuseattn_quantise"] * 3 + ["fuseattn_zero_counter"]
    assert kernel.metadata.shared <= GPUS["H100"].shared_bytes and cross.spilled_bytes(kernel) == 0
    assert 0 < 2 * sum(line.startswith("WARPGROUP.DEPBAR") for line in code) < sum("QGMMA" in line for line in code)
    assert sum("SHFL.IDX" in line for line in code) < 16 and sum("MUFU.EX2" in line for line in code) < 32
    assert_fenced(kernel)


@pytest.mark.parametrize("name, wide_load", [("paged", "LDGSTS.E.BYPASS.128"), ("fp8_per_tensor", "LDG.E.64")])
def test_hopper_prefill_reads_a_cache_in_wide_pieces(name, wide_load, caches_in_place):
    q, k, v = (torch.zeros(2, 16, 1024, 128, dtype=torch.bfloat16) for _ in "qkv")
    read, stored = CACHES[name](k, v)
    kernel = cross.kernels_of(over_cache(read), (q, torch.ones(2).long(), *stored), GPUS["H100"])[-1]
    assert kernel.name == "fuseattn_hopper_prefill" and kernel.metadata.shared <= GPUS["H100"].shared_bytes
    assert sum(wide_load in line for line in cross.instructions(kernel)) >= 16
    assert_fenced(kernel)


@pytest.mark.parametrize("size, value_size, dtype", [(40, 24, torch.bfloat16), (32, 64, torch.float32)])
def test_tiles_of_two_widths_steer_clear_of_a_fault_in_ptxas(size, value_size, dtype, high_precision):
    """Rows that are no multiple of 16 are not pipelined, so their tiles could share a buffer. A refusal would warn."""
    with forcing(of("portable", lambda config: config.rows == 64)):
        (kernel,) = compiled("causal", "H100", 2048, 2048, size, value_size, dtype)
    assert kernel.name == "fuseattn_prefill" and "wgmma" in kernel.asm["ptx"]
    assert ("cvt.rna.tf32" in kernel.asm["ptx"]) == (dtype == torch.float32)


@pytest.mark.parametrize("gpu, size, value_size", [("H100", 64, 64), ("H100", 24, 16), ("A100", 32, 32)])
def test_float32_runs_on_the_tensor_cores(gpu, size, value_size):
    """Both passes. With two widths, the pieces of K and of V could share a buffer, and a refusal would warn."""
    kernels = {k.name: k for k in compiled("dense", gpu, 2048, 2048, size, value_size, torch.float32, trains=True)}
    for name in ("fuseattn_prefill", "fuseattn_backward_keys", "fuseattn_backward_queries"):
        matmuls = re.findall(r"\b(?:wgmma.mma_async|mma).sync\S+", kernels[name].asm["ptx"])
        assert len(matmuls) >= 12 and all(".bf16.bf16" in matmul for matmul in matmuls), name
        assert kernels[name].metadata.shared <= GPUS[gpu].shared_bytes and cross.spilled_bytes(kernels[name]) <= 64


def test_layers_share_one_kernel_and_one_schedule():
    def layers(x, valid):
        for _ in range(3):
            x = (x @ x.mT).masked_fill(~valid, -math.inf).softmax(-1) @ x
        return x

    args = torch.empty(2, 2, 1024, 32, dtype=torch.float16), torch.ones(2, 1, 1, 1024, dtype=torch.bool)
    with forcing(of("portable")):
        kernels = cross.kernels_of(layers, args, GPUS["A100"])
    assert kernels[0].name == "fuseattn_schedule" and kernels[1:] == [kernels[1]] * 3


@pytest.mark.parametrize("gpu, form, size", [("H100", "causal", 512), ("L4", "documents", 768)])
def test_wide_heads_fit_and_load_ahead(gpu, form, size):
    kernels = [x for x in compiled(form, gpu, 2048, 2048, size, trains=gpu == "H100") if "wide" in x.name]
    assert len({kernel.name for kernel in kernels}) == (4 if gpu == "H100" else 2)
    for kernel in kernels:
        assert kernel.metadata.shared <= GPUS[gpu].shared_bytes
        assert any("LDGSTS" in line and ".128" in line for line in cross.instructions(kernel))
    # A layout in which every warp rescales all of the weights would spill.
    assert gpu != "H100" or cross.spilled_bytes(kernels[1]) == 0


@pytest.mark.parametrize("transposed", [1, 2])
def test_narrow_keys_and_values_that_are_stored_in_other_orders_build(transposed):
    """A fallback's warning is an error here."""
    args = [torch.empty(2, 2, 70, 17, dtype=torch.bfloat16)[..., :16] for _ in "qkv"]
    args[transposed] = torch.empty(2, 2, 16, 71, dtype=torch.bfloat16)[..., :70].mT
    kernels = cross.kernels_of(FORMS["dense"](*args[:2])[0], args, GPUS["H100"], variant="prefill")
    assert [kernel.name for kernel in kernels] == ["fuseattn_prefill"]


def test_each_hopper_plan_for_the_narrowest_values_builds():
    """They leave the most registers, and so get the most plans. A readout's second pass has such values."""
    q, k, v = (torch.empty(1, 16, 4096, size, dtype=torch.bfloat16) for size in (128, 128, 16))
    for rank in range(2):
        torch.compiler.reset()
        with forcing(of("hopper", lambda config: config.resident == 2), rank) as launched:
            assert cross.kernels_of(FORMS["dense"](q, k)[0], (q, k, v), GPUS["H100"]) and launched


@pytest.mark.parametrize("trains", [False, True])
def test_wide_heads_leave_a_matmul_in_flight(trains):
    kernels = [x for x in compiled("causal", "H100", 2048, 2048, 512, trains=trains) if "wide" in x.name]
    for kernel in {kernel.name: kernel for kernel in kernels}.values():
        waits = [line for line in cross.instructions(kernel) if line.startswith("WARPGROUP.DEPBAR")]
        assert not all(line.endswith("0x0") for line in waits), kernel.name
    assert kernels
