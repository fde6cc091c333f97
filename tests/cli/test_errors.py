"""Bad input: one line, exit status 2 and no traceback."""

import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

import factories
from command import TINY_LLAMA, write_config
from fuseattn.cost.gpus import GPUS


def errors(run, *lines):
    transcript = []
    for line in lines:
        result = run(line)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
        transcript.append(f"$ {line}\n" + re.sub(r"(torch|transformers) \d[\w.+]+", r"\1 VERSION", result.err))
    return "".join(transcript).replace(", ".join(GPUS), "GPUS")


def test_flags(run):
    flags = "--seq 0", "--batch -1", "--gpu H300", "--dtype int8", "--json --show graph"
    plots = "--plot tiles.txt", "--plot nowhere/tiles.png"
    assert_expected_inline(
        errors(run, *(f"report models.py:head {flag}" for flag in (*flags, *plots))),
        """\
$ report models.py:head --seq 0
error: --seq must be at least 1, not 0
$ report models.py:head --batch -1
error: --batch must be at least 1, not -1
$ report models.py:head --gpu H300
error: unknown GPU 'H300'; choose from GPUS, v5p, v6e
$ report models.py:head --dtype int8
error: unknown dtype 'int8'; choose from float16, bfloat16, float32
$ report models.py:head --json --show graph
error: --show prints text, so it cannot go with --json
$ report models.py:head --plot tiles.txt
error: cannot plot to tiles.txt: its name must end in one of .png, .svg, .pdf
$ report models.py:head --plot nowhere/tiles.png
error: cannot plot to nowhere/tiles.png: no such folder
""",
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [("report", "TARGET"), ("report x:y --seq many", "many"), ("report x:y --sqe 1", "--sqe"), ("reprot", "reprot")],
)
def test_usage(run, line, cause):
    assert cause in errors(run, line).splitlines()[1]


def test_factories(run):
    Path("broken.py").write_text("import no_such_package")
    names = "missing", "ODD_NAME", "raises", "exits", "only_a_model", "mismatched", "head --decode"
    targets = "gpt2", "models.py", "absent.py:build", "absent.module:build", "broken.py:build"
    lines = (f"report {target}" for target in (*targets, *(f"models.py:{name}" for name in names)))
    assert_expected_inline(
        errors(run, *lines, "verify models.py:raises", "bench absent.py:build"),
        """\
$ report gpt2
error: 'gpt2' is not file.py:factory, module:factory, hf:NAME_OR_FOLDER or a .pt2 file
$ report models.py
error: name the function that builds the model, as in models.py:factory
$ report absent.py:build
error: no such file: absent.py
$ report absent.module:build
error: cannot import 'absent.module': ModuleNotFoundError: No module named 'absent'
$ report broken.py:build
error: cannot import broken.py: ModuleNotFoundError: No module named 'no_such_package'
$ report models.py:missing
error: models.py has no factory named 'missing'
$ report models.py:ODD_NAME
error: models.py:ODD_NAME must be a function that returns (model, inputs), not str
$ report models.py:raises
error: models.py:raises failed: ValueError: no checkpoint in \\x1b[1mthat folder
$ report models.py:exits
error: models.py:exits failed: SystemExit: 3
$ report models.py:only_a_model
error: models.py:only_a_model must return (model, inputs), not Linear
$ report models.py:mismatched
error: cannot trace models.py:mismatched: ValueError: expected a batch
$ report models.py:head --decode
error: --decode cannot apply: models.py:head has no parameter named decode
$ verify models.py:raises
error: models.py:raises failed: ValueError: no checkpoint in \\x1b[1mthat folder
$ bench absent.py:build
error: no such file: absent.py
""",
    )


def test_archives(run):
    model, example = factories.no_attention()
    torch.export.save(torch.export.export(model, (example,)), "whole.pt2")
    Path("cut.pt2").write_bytes(Path("whole.pt2").read_bytes()[:1000])
    lines = "report absent.pt2", "report cut.pt2", "report whole.pt2 --seq 8"
    assert_expected_inline(
        errors(run, *lines),
        """\
$ report absent.pt2
error: no such file: absent.pt2
$ report cut.pt2
error: cut.pt2 is truncated, or is no archive from torch.export.save
$ report whole.pt2 --seq 8
error: --seq cannot apply: a .pt2 archive has the shapes and types that it was exported with
""",
    )
    with zipfile.ZipFile("other.pt2", "w") as other:
        other.writestr("notes.txt", "")
    assert_expected_inline(
        errors(run, "report other.pt2"),
        """\
$ report other.pt2
error: other.pt2 is damaged, or is no archive that torch VERSION can load on this machine (--debug shows why)
""",
    )


def test_configs(run):
    pytest.importorskip("transformers")
    transcript = errors(run, "report hf:", "report hf:./absent", "report hf:.")
    remote = {"model_type": "mine", "auto_map": {"AutoConfig": "remote.Config"}}
    for fields, flag in [
        ([], ""),
        ({"model_type": "lama"}, ""),
        (remote, ""),
        ({"model_type": "vit", "num_hidden_layers": 1}, " --seq 8"),
        ({"model_type": "vit", "num_hidden_layers": 1}, " --decode"),
    ]:
        write_config(fields)
        transcript += errors(run, f"report hf:model{flag}")
    Path("model/config.json").write_text('{"model_type": "lla')
    assert_expected_inline(
        transcript + errors(run, "report hf:model"),
        """\
$ report hf:
error: name a model or a folder after hf:
$ report hf:./absent
error: no such folder: absent
$ report hf:.
error: no config.json in .
$ report hf:model
error: the config of model names no model_type
$ report hf:model
error: unknown model type 'lama' for transformers VERSION; did you mean 'llama'?
$ report hf:model
error: model type 'mine' needs remote code, which hf: never runs; build it in a factory
$ report hf:model --seq 8
error: --seq cannot apply: the config sets the size of ViTModel's pixel_values
$ report hf:model --decode
error: --decode cannot apply: ViTModel keeps no cache of keys
$ report hf:model
error: cannot read the config of model: JSONDecodeError: Unterminated string starting at: line 1 column 16 (char 15)
""",
    )


def test_a_model_that_needs_its_weights(run):
    pytest.importorskip("transformers")
    write_config(
        {"model_type": "switch_transformers", "num_layers": 2, "num_sparse_encoder_layers": 1, "num_experts": 2}
    )
    assert errors(run, "report hf:model --seq 8").endswith("build it in a factory\n")


def test_remote_code_never_runs(run):
    pytest.importorskip("transformers")
    write_config(TINY_LLAMA | {"architectures": None, "auto_map": {"AutoConfig": "x.Config", "AutoModel": "x.Model"}})
    Path("model/x.py").write_text("raise SystemExit('remote code ran')")
    assert len(run("report hf:model --json --seq 8").sites) == 2


def test_missing_extras(run, monkeypatch):
    for package in ("transformers", "matplotlib"):
        monkeypatch.setitem(sys.modules, package, None)
    assert_expected_inline(
        errors(run, "report hf:model", "report models.py:head --plot tiles.png"),
        """\
$ report hf:model
error: an hf: target needs transformers: pip install 'fuseattn[hf]'
$ report models.py:head --plot tiles.png
error: --plot needs matplotlib: pip install 'fuseattn[plot]'
""",
    )


def test_debug_shows_the_traceback(run):
    result = run("report models.py:raises --debug")
    assert result.status == 2 and "Traceback" in result.err and ", in raises\n" in result.err


def test_options(run):
    settings = (
        "strict",
        "varient=decode",
        "variant=fast",
        "strict=yes",
        "exclude=[pool]",
        "exclude=a --option exclude=b",
    )
    assert_expected_inline(
        errors(run, *(f"report models.py:head --option {setting}" for setting in settings)),
        """\
$ report models.py:head --option strict
error: --option takes NAME=VALUE, not 'strict'
$ report models.py:head --option varient=decode
error: unknown option 'varient' (did you mean 'variant'?). fuseattn's options are mode, variant, strict, \
take_over_sdpa, batch_invariant, fp8_prefill, exclude, link_bandwidth, calibrate.
$ report models.py:head --option variant=fast
error: unknown variant 'fast'; the variants are 'prefill' and 'decode'
$ report models.py:head --option strict=yes
error: the option 'strict' takes True or False, not 'yes'
$ report models.py:head --option exclude=[pool]
error: the value of --option exclude is not valid JSON: Expecting value: line 1 column 2 (char 1)
$ report models.py:head --option exclude=a --option exclude=b
error: --option sets exclude twice; write a list as exclude='["one", "other"]'
""",
    )
