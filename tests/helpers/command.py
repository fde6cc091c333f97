"""Runs the command line in this process."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from fuseattn.cli.main import main

TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def sites(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.out)["sites"]

    @property
    def snapshot(self):
        """Without what a new fit of the cost model would change, and so without the columns' widths."""
        assert max(map(len, self.out.splitlines())) <= 80
        text = re.sub(r"(?m)^(  (?:Variant +\w+|Kernel)).*(\n {12}.*)*", r"\1 ...", self.out)
        text = re.sub(r"[\d.,]+ [num]?s\b", "TIME", text)
        text = re.sub(r"\.py:\d+", ".py:LINE", text)
        return re.sub(r"(?<=\S)  +", "  ", re.sub(r"-{4,}", "----", text))


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """The working folder is an empty one, but for a copy of factories.py named models.py."""
    (tmp_path / "models.py").write_text(Path(__file__).with_name("factories.py").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(variable, raising=False)

    def call(line):
        capsys.readouterr()
        return Result(main(line.split()), *capsys.readouterr())

    return call


def write_config(fields, encoding="utf-8", newline="\n"):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(fields, indent=2), encoding, newline=newline)
