"""Gather the site's sources into build/site, for Zensical: python -m tools.site.

They keep their places in the repository, so the same links work there and on the site.
"""

import re
import shutil

import jupytext
from latex2mathml.converter import convert

from tools.pages import BLOCK, IMAGE, ROOT, TUTORIALS

FOLDER = ROOT / "build" / "site"
SOURCES = "*.md", "docs/**/*.*", "LICENSE", "CITATION.cff", "examples/*.py", "benchmarks/**/*.json*"
LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\.md[^()]*\)")


def with_mathml(text):
    """Write the formulas as MathML, which browsers render with no script."""

    def replace(block):
        if block[1] != "math":
            return block[0]
        return f'<div class="formula">{convert(block[2], display="block")}</div>'

    return BLOCK.sub(replace, text)


def notebook(text):
    """Return a tutorial as a notebook, without its stored output or its links to other pages."""

    def replace(block):
        return {"text": "", "math": f"$$\n{block[2]}$$"}.get(block[1], block[0])

    text = BLOCK.sub(replace, text.partition("\n## Next")[0])
    made = jupytext.reads(LINK.sub(r"\1", IMAGE.sub("", text)), "md")
    made.cells = [cell for cell in made.cells if cell.source.strip()]
    made.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return made


def gather():
    shutil.rmtree(FOLDER, ignore_errors=True)
    for source in (path for pattern in SOURCES for path in ROOT.glob(pattern)):
        target = FOLDER / source.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix != ".md":
            shutil.copyfile(source, target)
            continue
        text = source.read_text("utf-8")
        if source in TUTORIALS:
            jupytext.write(notebook(text), target.with_suffix(".ipynb"))
            offer = f"You can also [download it as a notebook]({source.stem}.ipynb)."
            text = text.replace("\n\n## ", f" {offer}\n\n## ", 1)
        target.write_text(with_mathml(text), "utf-8")


if __name__ == "__main__":
    gather()
