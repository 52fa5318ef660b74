"""Every code block of the README and the docs runs; a page's blocks share their names and files."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_command(line):
    words, environment = shlex.split(line, comments=True), dict(os.environ)
    environment["PATH"] = f"{sys.prefix}/bin{os.pathsep}{environment['PATH']}"
    if words[0] == "make":
        # In this environment in place of a new one, and without running the tests inside a test.
        words += [f"--directory={ROOT}", f"VENV={sys.prefix}", f"DEMO_VENV={sys.prefix}"]
        words += [f"--old-file={sys.prefix}/{name}" for name in ("ready", "demo-ready")]
        environment["PYTEST_ADDOPTS"] = "--markers"  # this reads the options and ends
    subprocess.run(words, env=environment, check=True)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
            continue
        if language == "math":
            continue
        assert language == "sh"
        for line in block.splitlines():
            run_command(line)


@pytest.mark.parametrize("example", ["torch_costs.py", "jax_costs.py"])
@pytest.mark.full(when=lambda case: case.example == "jax_costs.py")
def test_examples_that_need_no_download(example, capsys):
    with jax.enable_x64(False):
        names = runpy.run_path(str(ROOT / "examples" / example))
    assert len(re.findall(r"\d\.\d{4}", capsys.readouterr().out)) == 2
    task, labels = names["task"], np.asarray(names["y_test"])
    bayes, ours = (task.loss(np.asarray(names[name]), labels) for name in ("bayes", "ours"))
    # As good as cross-entropy on the same rows, to within two standard errors.
    assert (ours - bayes).mean() < 2 * (ours - bayes).std() / np.sqrt(len(labels))
    assert ours.mean() < 0.3


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_export_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "digits.onnx")])
    runpy.run_path(str(ROOT / "examples" / "onnx_reject.py"))
    assert "agrees with torch on 100%" in capsys.readouterr().out


def test_the_tutorial_shows_the_tested_task():
    example = (ROOT / "examples" / "label_ranking.py").read_text()
    task = example[example.index("@dataclass") : example.index("if __name__")].strip()
    assert task in (ROOT / "docs" / "extending.md").read_text()
