"""Reading the manual's pages, for the tests, the figures and the site."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
TUTORIALS = sorted((DOCS / "tutorials").glob("*.md"))

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
IMAGE = re.compile(r"^!\[.*\]\((.*)\)$", re.MULTILINE)
TABLE = re.compile(r"^<!-- (\w+) -->\n((?:\|.*\n)*\|.*)", re.MULTILINE)


def blocks_in(page):
    """Return the language and the content of each fenced block. `page` may start from docs/."""
    return BLOCK.findall((DOCS / page).read_text("utf-8"))


def tables_in(page):
    """Return the Markdown of each table that has its name in a comment above it."""
    return dict(TABLE.findall((DOCS / page).read_text("utf-8")))


def class_in(page, name):
    """Return a class that a page defines, in a block that holds the imports that it needs."""
    [code] = (code for _, code in blocks_in(page) if f"class {name}(" in code)
    names = {"__name__": __name__}
    exec(code, names)
    return names[name]
