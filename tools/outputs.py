"""Run the pages' Python, and write in what it prints and draws: python -m tools.outputs [PAGE ...].

A `text` block shows what the `python` block before it prints. In a tutorial, each `plt.show()`
gives the page's next image.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

from matplotlib import pyplot as plt

from tools.pages import BLOCK, IMAGE, PAGES, TUTORIALS


class PageRunner:
    """Runs the blocks of one page, which share their names."""

    def __init__(self, page):
        self.page, self.names = page, {"__name__": "docs"}
        self.figures, self.printed = [], ""
        plt.switch_backend("agg")

    def run(self, code):
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            mock.patch.object(plt, "show", self._keep_figure),
        ):
            exec(compile(code, self.page.name, "exec"), self.names)
        self.printed = "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())

    def _keep_figure(self):
        self.figures.append(plt.gcf())
        plt.close()


def refresh(page):
    runner = PageRunner(page)

    def refreshed(block):
        language, code = block.groups()
        if language == "python":
            runner.run(code)
        return f"```text\n{runner.printed}```" if language == "text" else block[0]

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        text = BLOCK.sub(refreshed, page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    if page in TUTORIALS:
        for figure, path in zip(runner.figures, IMAGE.findall(text), strict=True):
            figure.savefig(page.parent / path, dpi=110)


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        if "```text" in page.read_text("utf-8"):
            refresh(page)
