"""Every Python block of the README and the docs runs; a page's blocks share their names."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("example", ["torch_costs.py", "jax_costs.py"])
def test_examples_that_need_no_download(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example))
    bayes, ours = map(float, re.findall(r"\d\.\d{4}", capsys.readouterr().out))
    assert 0 < ours < 2 * bayes


def test_the_tutorial_shows_the_tested_task():
    example = (ROOT / "examples" / "label_ranking.py").read_text()
    task = example[example.index("@dataclass") : example.index("if __name__")].strip()
    assert task in (ROOT / "docs" / "extending.md").read_text()
