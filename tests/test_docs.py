"""Every code block of the README and the docs runs; a page's blocks share their names and files."""

import os
import re
import runpy
import shlex
import subprocess
import sys

import jax
import numpy as np
import pytest

from tools.outputs import PageRunner
from tools.pages import DOCS, IMAGE, PAGES, ROOT, TUTORIALS, blocks_in

NUMBER = re.compile(r"-?\d+(?:\.(\d+))?")
KERAS_PAGE = DOCS / "faq.md"


def run_command(line):
    words, environment = shlex.split(line, comments=True), dict(os.environ)
    environment["PATH"] = f"{sys.prefix}/bin{os.pathsep}{environment['PATH']}"
    if words[0] == "make":
        # In this environment in place of a new one, and without running the tests inside a test.
        words += [f"--directory={ROOT}", f"VENV={sys.prefix}", f"DEMO_VENV={sys.prefix}"]
        words += [f"--old-file={sys.prefix}/{name}" for name in ("ready", "demo-ready")]
        environment["PYTEST_ADDOPTS"] = "--markers"  # this reads the options and ends
    subprocess.run(words, env=environment, check=True)


def assert_same_output(printed, shown):
    """The words must agree, and the numbers up to what rounding on another processor can do."""
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    for found, expected in zip(NUMBER.finditer(printed), NUMBER.finditer(shown), strict=True):
        last_digits = 2.5 * 10.0 ** -len(expected[1]) if expected[1] else 0
        assert float(found[0]) == pytest.approx(float(expected[0]), rel=0.005, abs=last_digits)


def test_another_output_is_noticed():
    assert_same_output("cost 0.412 of 9", "cost 0.411 of 9")
    for printed in ("cost 0.420 of 9", "cost 0.411 of 8", "gain 0.411 of 9"):
        with pytest.raises(AssertionError):
            assert_same_output(printed, "cost 0.411 of 9")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks_in(page) and page != KERAS_PAGE],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
@pytest.mark.filterwarnings(
    "ignore::PendingDeprecationWarning:shap",
    "ignore:.*LeafSpec:FutureWarning",  # from inside torch's exporter
)
def test_code_blocks_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = PageRunner(page)
    for language, block in blocks_in(page):
        assert language in ("python", "text", "sh", "math")
        if language == "python":
            runner.run(block)
        elif language == "text":
            assert_same_output(runner.printed, block)
        elif language == "sh":
            for line in block.splitlines():
                run_command(line)
    if page in TUTORIALS:
        assert len(runner.figures) == len(IMAGE.findall(page.read_text("utf-8"))) > 0


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.full(when=lambda case: case.backend == "torch")
def test_the_keras_recipe_learns(backend, tmp_path):
    """Keras picks its back end on import, so each needs a process of its own."""
    [(_, recipe)] = blocks_in(KERAS_PAGE)
    check = """
assert loss.task.loss(decisions, y).mean() < 0.12  # rejecting every row costs 0.2
assert abs(model.evaluate(X, y, verbose=0) - loss(scores, y).mean()) < 1e-4
"""
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    program = f"import keras; keras.utils.set_random_seed(0)\n{recipe}{check}"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


@pytest.mark.full
def test_the_jax_example(capsys):
    with jax.enable_x64(False):
        names = runpy.run_path(str(ROOT / "examples" / "jax_costs.py"))
    assert len(re.findall(r"\d\.\d{4}", capsys.readouterr().out)) == 2
    task, labels = names["task"], np.asarray(names["y_test"])
    bayes, ours = (task.loss(np.asarray(names[name]), labels) for name in ("bayes", "ours"))
    # As good as cross-entropy on the same rows, to within two standard errors.
    assert (ours - bayes).mean() < 2 * (ours - bayes).std() / np.sqrt(len(labels))
    assert ours.mean() < 0.3
