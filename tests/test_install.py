"""The built wheel runs the demo away from the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from convfy.cli import main

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which the wheel is installed."""
    python, folder = [sys.executable, "-m"], tmp_path_factory.mktemp("wheel")
    build = ["build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run([*python, *build], check=True, capture_output=True)
    install = ["pip", "install", "--no-deps", "--no-compile", "--target", folder / "site"]
    subprocess.run([*python, *install, *folder.glob("*.whl")], check=True, capture_output=True)
    return folder / "site"


def run_command(site, *words):
    environment = os.environ | {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": ""}
    command = [site / "bin" / "convfy", *words]
    return subprocess.check_output(command, cwd=site.parent, env=environment, text=True)


def assert_the_demo_learned(printed):
    for task in ("accuracy", "cost matrix", "reject"):
        line = next(line for line in printed.splitlines() if line.startswith(task))
        _, bayes, ours = map(float, re.findall(r"0\.\d{4}", line)[:3])
        assert 0 < ours < 1.25 * bayes


def test_the_wheel_holds_every_module_and_the_command(site):
    def modules(folder):
        return {path.relative_to(folder) for path in (folder / "convfy").rglob("*.py")}

    assert modules(site) == modules(ROOT / "src")
    assert "demo" in run_command(site, "--help")


def test_the_demo_learns(capsys):
    main(["demo"])
    assert_the_demo_learned(capsys.readouterr().out)


@pytest.mark.full
def test_the_demo_runs_from_a_wheel_on_the_kernels(site):
    assert_the_demo_learned(run_command(site, "demo"))
    compiled = " ".join(file.name for file in site.rglob("*.nbi"))
    assert all(name in compiled for name in ("zero_one", "reject", "cost_matrix"))
