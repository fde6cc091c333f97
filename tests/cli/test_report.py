"""`fuseattn report`. EXPECTTEST_ACCEPT=1 updates the snapshots."""

import ast
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from expecttest import assert_expected_inline

import factories
import fuseattn
from command import TINY_LLAMA, write_config
from fuseattn.report.sites import TRAINING_FIELDS


def test_one_head_and_its_graphs(run):
    assert_expected_inline(
        run("report models.py:head --gpu h100 --show graph").snapshot,
        """\
models.py:head
Planned for the H100: 989 TFLOP/s in 16 bits, 3.35 TB/s, ridge 295 FLOP/byte.

(top level)
  Source  models.py:LINE
  Shapes  q [1, 8192, 64]  k [1, 8192, 64]  v [1, 8192, 64]  float16
  Mask  none
  Score  dot
  Absorbed  nothing
  Variant  prefill ...
  Kernel ...
  Tiles  0% skipped
  Matrix  134 MB of scores cross HBM 4 times before, never after

                      Before  After
  ----
  HBM traffic  541 MB  4.19 MB  129x less
  FLOPs  17.2 GFLOP  17.2 GFLOP
  FLOP/byte  31.8  4,096  ridge 295
  Peak memory  268 MB  1.05 MB  256x less
  Predicted time  >= TIME  TIME

  Graph before  Result  HBM
  ----
  k = input  f16[8192, 64]
  q = input  f16[8192, 64]
  v = input  f16[8192, 64]
  t0 = permute(k, [1, 0])  f16[64, 8192]
  t1 = mm(q, t0)  f16[8192, 8192]  136 MB
  t2 = _softmax(t1, -1, False)  f16[8192, 8192]  268 MB
  t3 = mm(t2, v)  f16[8192, 64]  136 MB

  Graph after
  ----
  t0 = reshape(q, [1, 1, 1, 8192, 64])
  t1 = reshape(k, [1, 1, 1, 8192, 64])
  t2 = reshape(v, [1, 1, 1, 8192, 64])
  t3 = fuseattn::attention(t0, t1, t2, [], [],
      'version = 2;
      v0 = div.f32 1.0 row_sum;
      v1 = mul.f32 weighted v0;
      score = score;
      output = v1;
      dtype = f16;
      layout = 0 1 2 3 4')
  t4 = getitem(t3, 0)
  t5 = reshape(t4, [8192, 64])
  t6 = contiguous(t5)

Where  Variant  Sites  HBM before  HBM after  Fused time
----
models.py:LINE  prefill  1  541 MB  4.19 MB  TIME
----
Total  1  541 MB  4.19 MB  TIME

fuseattn fused 1 of 1 attention site.
Before is eager's traffic, op by op. Shapes are [batch x heads, length, size].
""",
    )


def test_layers_fold_and_a_refusal_has_its_hint(run):
    result = run("report models.py:stack --gpu H100")
    result.out = re.sub(r"(?m)^(  (Tiles|FLOPs|FLOP/byte) .*?[<>~]=? ).*", r"\1...", result.out)  # set by the tiles
    assert_expected_inline(
        result.snapshot,
        """\
models.py:stack
Planned for the H100: 989 TFLOP/s in 16 bits, 3.35 TB/s, ridge 295 FLOP/byte.

layers.* (4 sites: 0 to 3)
  Source  models.py:LINE
  Shapes  q [32, 2048, 64]  k [8, 2048, 64]  v [8, 2048, 64]  bfloat16
  Mask  key <= query and not tensor0[batch, key]
  Score  dot * 0.125
  Tensors  tensor0 bool[2, 2048]
  Absorbed  clone x2 (21 MB of eager's traffic)
  Variant  prefill ...
  Kernel ...
  Tiles  >= ...
  Matrix  268 MB of scores cross HBM 8 times before, never after

  Each site  Before  After
  ----
  HBM traffic  2.23 GB  <= 21 MB  >= 106x less
  FLOPs  34.4 GFLOP  <= ...
  FLOP/byte  15.4  ~ ...
  Peak memory  554 MB  8.39 MB  66x less
  Predicted time  >= TIME  <= TIME

pool
  Source  models.py:LINE
  Declined  the weights are changed key by key after the softmax
  Hint  there is no kernel for this form, so it runs as written, with its
            scores in memory

Where  Variant  Sites  HBM before  HBM after  Fused time
----
layers.*  prefill  4  8.91 GB  <= 83.9 MB  <= TIME
pool  declined  1  2.73 GB  2.73 GB  -
----
Total  5  11.6 GB  <= 2.81 GB  <= TIME

fuseattn fused 4 of 5 attention sites.
Before is eager's traffic, op by op. Shapes are [batch x heads, length, size].
Where a mask depends on data, figures marked <= or >= are bounds.
""",
    )


def test_json_has_the_sites_of_explain(run):
    result = run("report factories:stack --json --batch 3 --seq 1024 --dtype FP16 --gpu H100")
    model, args, kwargs = factories.stack(3, 1024, torch.float16)
    sites = [dataclasses.asdict(site) for site in fuseattn.explain(model, *args, **kwargs).sites]
    assert all(site.pop(field) is None for site in sites for field in TRAINING_FIELDS)
    assert json.loads(result.out) == {
        "schema_version": 1,
        "gpu": {"name": "H100", "ridge": pytest.approx(295, abs=1)},
        "sites": json.loads(json.dumps(sites)),
    }
    usage = (Path(__file__).parents[2] / "docs" / "usage.md").read_text()
    assert [field for field in (*sites[0], *TRAINING_FIELDS) if f"`{field}`" not in usage] == []


def test_the_plan_is_for_the_gpu_that_is_named(run):
    slow, fast = (run(f"report models.py:head --json --gpu {name}").sites[0] for name in ("rtx-4090", "b200"))
    assert slow["predicted_seconds"] > 2 * fast["predicted_seconds"]


@pytest.mark.parametrize(("factory", "status"), [("head", 0), ("stack", 1), ("no_attention", 0)])
def test_strict(run, factory, status):
    result = run(f"report models.py:{factory} --strict")
    assert (result.status, result.err) == (status, "")
    assert ("fuseattn found no attention." in result.out) == (factory == "no_attention")


def test_the_kernel_is_python_that_fits_the_screen(run):
    out = run("report models.py:stack --show kernel").out
    source = out[out.index("# Generated") : out.index("\npool\n")]
    functions = {function.name: ast.unparse(function) for function in ast.parse(source).body}
    assert "-inf" in functions["masked"] and "-inf" not in functions["unmasked"]
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize("chip, ridge", [("v6e", 560), ("V5P", 166)])
def test_a_tpu_gets_pallas(run, chip, ridge):
    out = run(f"report models.py:stack --gpu {chip} --show kernel").out
    source = out[out.index("# Generated for the pallas kernel") : out.index("\npool\n")]
    functions = {function.name: ast.unparse(function) for function in ast.parse(source).body}
    assert "jnp.where" in functions["masked"] and "jnp.where" not in functions["unmasked"]
    assert f"ridge {ridge}" in out and "triton" not in out and max(map(len, out.splitlines())) <= 80


def test_a_tpu_says_what_it_evaluates_in_blocks(run):
    (site,) = run("report models.py:gathering --gpu v6e --json").sites
    assert site["fused"] and "in blocks" in site["variant_reason"] and "gathers from a table" in site["variant_reason"]


def test_a_name_is_text_everywhere(run):
    shown = factories.ODD_NAME.replace("\x1b", "\\x1b")
    out = run("report models.py:oddly_named").out
    assert f"\n{shown}\n" in out and "\x1b" not in out
    assert run("report models.py:oddly_named --json").sites[-1]["module"] == factories.ODD_NAME


def test_the_plot(run):
    matplotlib = pytest.importorskip("matplotlib")
    Path("$x^$.py").write_text(Path("models.py").read_text().replace("(q @ k.T)", "(q @ k.T).tril()"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert run("report $x^$.py:head --plot head.svg").status == 0
        assert run("report models.py:stack --plot stack.svg --gpu h100").status == 0
    head, stack = (" ".join(ElementTree.parse(f"{name}.svg").getroot().itertext()) for name in ("head", "stack"))
    assert "$x^$.py:" in head
    assert all(words in stack for words in ("ridge 295", "layers.*", "key <= query", "depends on the data"))


def test_a_plot_that_fails_leaves_the_earlier_one(run, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("matplotlib.backends.backend_svg.RendererSVG.finalize", None)
    Path("head.svg").write_text("earlier")
    assert run("report models.py:head --plot head.svg").status == 2
    assert Path("head.svg").read_text() == "earlier"


def test_colour_follows_the_environment(run, monkeypatch):
    assert "\x1b" not in run("report models.py:no_attention").out
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1m" in run("report models.py:no_attention").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in run("report models.py:no_attention").out


def test_what_a_factory_prints_stays_out_of_the_json(run):
    Path("MODELS.PY").write_text(Path("models.py").read_text(), "utf-8-sig", newline="\r\n")
    result = run("report MODELS.PY:small --json --dtype bfloat16")
    assert result.err == "building\n"
    assert json.loads(result.out)["sites"][0]["dtype"] == "bfloat16"


def test_a_cast_reaches_what_a_function_closes_over(run):
    assert run("report models.py:enclosed --json --dtype bfloat16").sites[0]["dtype"] == "bfloat16"


def test_a_script_may_parse_arguments(run):
    sys.argv[1:] = ["report", "script.py:head"]
    Path("script.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\nfrom models import head")
    assert len(run("report script.py:head --json").sites) == 1


def test_an_archive(run):
    model, args, kwargs = factories.stack(seq=16)
    args, kwargs = torch.utils._pytree.tree_map(lambda x: torch.zeros_like(x, device="cpu"), (args, kwargs))
    torch.export.save(torch.export.export(model, args, kwargs), "stack.pt2")
    sites = run("report stack.pt2 --json").sites
    assert [(site["module"], site["fused"]) for site in sites[-2:]] == [("layers.3", True), ("pool", False)]


@pytest.mark.parametrize(
    ("flag", "variant", "queries", "encoding"),
    [("", "prefill", 8192, "utf-8-sig"), ("--decode", "decode", 1, "utf-16")],
)
def test_a_config_alone_however_it_was_saved(run, flag, variant, queries, encoding):
    pytest.importorskip("transformers")
    write_config(TINY_LLAMA | {"vocab_size": 10**9}, encoding, "\r\n")  # a terabyte of weights
    sites = run(f"report hf:model --seq 8192 --batch 2 --json {flag}").sites
    assert [site["module"] for site in sites] == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    for site in sites:
        assert (site["variant"], site["query_shape"], site["key_shape"]) == (variant, [8, queries, 64], [4, 8192, 64])


def test_a_rotary_embedding_is_named_unless_formulas_are_asked_for(run):
    pytest.importorskip("transformers")
    write_config(TINY_LLAMA)
    assert "  Queries  rotary embedding\n" in run("report hf:model --gpu H100").snapshot
    whole = run("report hf:model --gpu H100 --show formulas").snapshot
    assert "rotary" not in whole and re.search(r"Queries  tensor\d\[.*feature", whole)


ONE_LAYER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
KINDS = {
    "vit": (ONE_LAYER, "", [(197, 197)]),
    "clip": ({"text_config": ONE_LAYER, "vision_config": ONE_LAYER}, "--seq 9", [(9, 9), (50, 50)]),
    "audio-spectrogram-transformer": (ONE_LAYER, "", [(1214, 1214)]),
    "mixtral": (ONE_LAYER | {"num_key_value_heads": 1}, "--seq 9", [(9, 9)]),
    "whisper": ({"encoder_layers": 1, "decoder_layers": 1}, "--seq 9 --decode", [(1, 9), (1, 1500)]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_model(run, kind):
    pytest.importorskip("transformers")
    fields, flags, lengths = KINDS[kind]
    write_config(fields | {"model_type": kind})
    sites = run(f"report hf:model --json {flags}").sites
    assert sorted((site["query_shape"][1], site["key_shape"][1]) for site in sites) == lengths


def imported_by(*arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    return done.stdout, set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))


def test_help_needs_no_torch(tmp_path):
    (script := tmp_path / "fuseattn").write_text("from fuseattn.cli.main import run\nrun()")
    for command in (["-m", "fuseattn"], ["-mfuseattn", "report"], [script, "verify"]):
        out, modules = imported_by(*command, "--help")
        assert out.startswith("Usage: fuseattn") and max(map(len, out.splitlines())) <= 80
        assert "click" in modules and "torch" not in modules


def test_stdout_holds_only_the_result_and_may_close_early(tmp_path):
    (script := tmp_path / "fuseattn").write_text(
        "import os\nfrom fuseattn.cli import main, terminal\n"
        "main.main = lambda _: os.system('echo noise') or terminal.show(['result']) or 0\nmain.run()"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "result\n", "noise\n")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, script], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "noise\n")


def test_any_other_import_registers_the_operators():
    out, modules = imported_by("-c", "import fuseattn, torch; print(torch.ops.fuseattn.attention)")
    assert out == "fuseattn.attention\n" and "click" not in modules


def test_options_are_the_backends(run):
    line = "report models.py:stack --seq 256 --json --option variant=decode"
    sites = run(f'{line} --option exclude=["layers.[12]","pool"] --strict').sites
    assert [site["variant"] for site in sites] == ["decode", None, None, "decode", None]
    assert run(f"{line} --option exclude=layers.0 --option strict=true").status == 1


def test_options_reach_an_archive(run):
    layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(16, 2, 16) for _ in range(2))).eval()
    torch.export.save(torch.export.export(layers, (torch.randn(9, 2, 16),)), "layers.pt2")
    sites = run("report layers.pt2 --json --option exclude=0 --option strict=True").sites
    assert [site["fused"] for site in sites] == [False, True]


def test_a_projection_on_ranks(run):
    causal, declined = run("report models.py:stack --seq 65536 --ranks 4 --json").sites[-2:]
    assert declined["on_ranks"] is None and causal["on_ranks"]["exchange"] == "all-to-all"
    assert causal["on_ranks"]["bytes_sent"] == 2 * (16 + 4) * 16384 * 128 * 2 * 3 // 4
    slow = run("report models.py:stack --seq 65536 --ranks 4 --json --option link_bandwidth=1e9").sites[0]
    assert slow["on_ranks"]["seconds"] > 10 * causal["on_ranks"]["seconds"]
    assert re.search(r"On 16 ranks .*\n.*\nlayers\.\* +ring ", run("report models.py:stack --ranks 16").out)
    assert "link_bandwidth" in run("report models.py:stack --option link_bandwidth=fast").err
