"""No module imports itself in a circle, and the benchmarks do not import the tests."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def statements(node):
    """All that may run, also inside functions. Two classes that hold each other name each other for mypy."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test).endswith("TYPE_CHECKING")):
            yield child
            yield from statements(child)


def import_graph(package):
    """For each module in the folder `package`, the modules that it imports."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in package.rglob("*.py")
    }
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in statements(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import, which this test cannot follow"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in files else node.module for member in members}
    return graph


def test_the_package_has_no_import_circle():
    graph = import_graph(ROOT / "src" / "skipscope")
    assert "skipscope.theory.state" in graph["skipscope.theory.signal"]
    TopologicalSorter(graph).prepare()


def test_a_circle_is_found_although_its_import_is_deferred(tmp_path):
    (package := tmp_path / "toy").mkdir()
    (package / "a.py").write_text("from toy import b")
    (package / "b.py").write_text("def late():\n    import toy.a")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(package)).prepare()


def test_the_benchmarks_do_not_import_the_tests():
    imported = set().union(*import_graph(ROOT / "benchmarks").values())
    assert "tests" not in {name.partition(".")[0] for name in imported}
