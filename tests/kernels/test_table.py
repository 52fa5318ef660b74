"""The table is the one place that knows the kernels."""

import re
from pathlib import Path

import convfy
from convfy._kernels.table import TABLE

PACKAGE = Path(convfy.__file__).parent


def test_the_table_lists_each_task_module_of_the_cpu():
    files = (PACKAGE / "_kernels" / "cpu").glob("*.py")
    modules = {path.stem for path in files if "\ndef stages_for(" in path.read_text()}
    assert modules == {row.cpu for row in TABLE.values()}


def test_no_front_end_names_a_kernel():
    importers = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if re.search(r"_kernels\.(cpu|triton)", path.read_text())
    }
    assert importers == {"_kernels"}
