"""The built wheel runs the demo away from the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_the_demo_runs_from_a_wheel_on_the_kernels(tmp_path):
    python, target = [sys.executable, "-m"], tmp_path / "site"
    build = ["build", "--wheel", "--no-isolation", "--outdir", tmp_path, Path(__file__).parents[1]]
    subprocess.run([*python, *build], check=True, capture_output=True)
    install = ["pip", "install", "--no-deps", "--target", target, *tmp_path.glob("*.whl")]
    subprocess.run([*python, *install], check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": str(target), "NUMBA_CACHE_DIR": ""}
    printed = subprocess.check_output(
        [target / "bin" / "convfy", "demo"], cwd=tmp_path, env=environment, text=True
    )
    for task in ("accuracy", "cost matrix", "reject"):
        line = next(line for line in printed.splitlines() if line.startswith(task))
        _, bayes, ours = map(float, re.findall(r"0\.\d{4}", line)[:3])
        assert 0 < ours < 1.25 * bayes
    compiled = " ".join(file.name for file in target.rglob("*.nbi"))
    assert all(name in compiled for name in ("zero_one", "reject", "cost_matrix"))
