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


def assert_the_demo_gains(printed):
    plain, declining, wrong = (
        line for line in printed.splitlines() if re.search(r"0\.\d{3}", line)
    )
    _, decided, trained = map(float, re.findall(r"0\.\d{3}", plain))
    assert plain.endswith("no gain")
    assert 0 < trained < 1.25 * decided
    usual, decided, trained = map(float, re.findall(r"0\.\d{3}", declining)[:3])
    assert "the decision" in declining
    assert 0 < decided < 0.7 * usual
    assert trained < 1.25 * decided
    usual, decided, trained = map(float, re.findall(r"0\.\d{3}", wrong)[:3])
    assert "the loss" in wrong
    assert 0 < trained < 0.75 * decided


def test_the_wheel_holds_every_module_and_the_command(site):
    def modules(folder):
        return {path.relative_to(folder) for path in (folder / "convfy").rglob("*.py")}

    assert modules(site) == modules(ROOT / "src")
    assert "demo" in run_command(site, "--help")


def test_the_demo_shows_both_gains(capsys):
    main(["demo"])
    assert_the_demo_gains(capsys.readouterr().out)


@pytest.mark.full
def test_the_demo_runs_from_a_wheel_on_the_kernels(site):
    assert_the_demo_gains(run_command(site, "demo"))
    # The demo has no cost matrix.
    rows = "".join(f"{row % 7},{'abc'[row % 3]}\n" for row in range(60))
    (site.parent / "table.csv").write_text(f"x,y\n{rows}")
    (site.parent / "costs.csv").write_text(",a,b,c\na,0,1,4\nb,9,0,1\nc,2,6,0\n")
    run_command(site, "compare", "table.csv", "--label", "y", "--costs", "costs.csv")
    compiled = " ".join(file.name for file in site.rglob("*.nbi"))
    assert all(name in compiled for name in ("zero_one", "reject", "cost_matrix"))
