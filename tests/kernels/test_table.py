"""The table is the one place that knows the kernels."""

import re
from importlib import import_module
from pathlib import Path

import convfy
from convfy._kernels.table import TABLE

PACKAGE = Path(convfy.__file__).parent


def test_the_table_lists_each_task_module_of_the_cpu():
    modules = [path.stem for path in (PACKAGE / "_kernels" / "cpu").glob("[a-z]*.py")]
    tasks = {
        name
        for name in modules
        if "\ndef stages_for("
        in Path(import_module(f"convfy._kernels.cpu.{name}").__file__).read_text()
    }
    assert tasks - {"two_by_two"} == {row.cpu for row in TABLE.values()}


def test_no_front_end_names_a_kernel():
    importers = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if re.search(r"_kernels\.(cpu|triton)", path.read_text())
    }
    assert importers == {"_kernels"}
