"""Imports run downward only, and in no circle. Those inside functions count too."""

import ast
import graphlib
import importlib.util

import pytest

from tests.processes import ROOT

PUBLIC = (
    "",
    "casting",
    "context",
    "gradients",
    "huggingface",
    "legacy",
    "policy",
    "scaler",
)
# From the bottom up, by the name that follows "mpt.".
LAYERS = [
    ("kernels",),
    ("engine",),
    ("optim",),
    PUBLIC,
    ("reporting",),
    ("bench", "audit", "gate"),
    ("cli",),
    ("__main__",),
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "mpt").rglob("*.py"))
}


def imported(source, package):
    """The dotted name of everything that is imported, be it a module or something in one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))


NAMES = {
    module: set(imported(path.read_text("utf-8"), ".".join(path.parent.relative_to(ROOT).parts)))
    for module, path in FILES.items()
}
GRAPH = {
    module: {name if name in FILES else name.rpartition(".")[0] for name in names if name.split(".")[0] == "mpt"}
    for module, names in NAMES.items()
}
# The one way up: `mpt.benchmark` loads on first use. tests/bench/test_callables.py checks that `import mpt` leaves it.
GRAPH["mpt"].remove("mpt.bench.callables")


def top(module):
    return f"{module}.".split(".")[1]


def importers_of(package):
    return {module for module, names in NAMES.items() if any(f"{name}.".startswith(f"{package}.") for name in names)}


@pytest.mark.parametrize(
    "line",
    [
        "import mpt.cli.info",
        "from mpt.cli import info as other",
        "from ..cli import info",
        "importlib.import_module('mpt.cli.info')",
    ],
)
def test_every_way_to_import_is_seen_inside_a_function(line):
    assert list(imported(f"def late():\n    {line}", "mpt.engine")) == ["mpt.cli.info"]


def test_the_top_of_the_package_holds_only_the_layers():
    assert {top(module) for module in FILES} == HEIGHTS.keys()


def test_every_imported_module_exists():
    assert [(module, other) for module in GRAPH for other in GRAPH[module] if other not in FILES] == []


def test_imports_run_downward():
    edges = [(module, other) for module in GRAPH for other in GRAPH[module]]
    assert [(module, other) for module, other in edges if HEIGHTS[top(other)] > HEIGHTS[top(module)]] == []


def test_no_modules_import_each_other():
    try:
        graphlib.TopologicalSorter(GRAPH).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_only_the_commands_parse_arguments():
    assert {top(module) for module in importers_of("argparse")} == {"cli"}


def test_nothing_shipped_imports_a_mock():
    assert importers_of("unittest") | importers_of("mock") == set()
