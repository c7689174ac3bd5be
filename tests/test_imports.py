"""The library's imports point one way. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter

import pytest

from toy_book import CHECKOUT

LIBRARY = CHECKOUT / "lib" / "adapterbook"
FILES = {
    ".".join(path.relative_to(LIBRARY).with_suffix("").parts).removesuffix(".__init__"): path
    for path in LIBRARY.rglob("*.py")
}
EVERYWHERE = {"errors", "formats", "exits"}
#: The parts that each part may import, beside itself.
ALLOWED = {
    "methods": set(),
    "analysis": {"methods"},
    "baselines": {"methods"},
    "data": set(),
    "runs": {"data", "methods", "analysis", "baselines"},
    "report": {"runs"},
    "compare": {"report", "runs", "data", "methods"},
    "apply": {"compare", "runs", "data"},
    "book": {"report", "runs", "data"},
    "cli": {"apply", "book", "compare", "runs", "data"},
}
#: A report reads records and settings. It cannot reach whatever trains.
FOR_REPORTS = {
    f"runs.{name}" for name in ("record", "tuning", "registry", "settings", "places", "files")
}


def imported(path):
    """Yield the modules that a file imports: ours without their prefix, and the others whole."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("adapterbook.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("adapterbook.")
                yield name if name in FILES else name.rpartition(".")[0]


GRAPH = {name: set(imported(path)) for name, path in FILES.items()}


def part(module):
    return module.partition(".")[0]


def reached_from(name):
    return {other for module in GRAPH if part(module) == name for other in GRAPH[module]}


def test_every_folder_has_its_place():
    assert {part(name) for name in FILES if "." in name} <= set(ALLOWED)


@pytest.mark.parametrize("name", ALLOWED)
def test_a_part_imports_only_those_below_it(name):
    ours = {part(module) for module in reached_from(name) if module in FILES}
    assert ours <= {name, *ALLOWED[name], *EVERYWHERE}


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({name: GRAPH[name] & FILES.keys() for name in FILES}).prepare()


def test_a_report_cannot_train():
    assert {module for module in reached_from("report") if part(module) == "runs"} <= FOR_REPORTS


@pytest.mark.parametrize("name", ["data", "report", "book", "cli"])
def test_what_needs_no_model_imports_no_torch(name):
    assert not {"torch", "transformers", "peft"} & set(map(part, reached_from(name)))
