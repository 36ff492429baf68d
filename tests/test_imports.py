"""No module imports itself in a circle while it loads, and the benchmarks do not import the tests."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_on_import(node):
    """The statements under `node` that run when its module loads."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ast.unparse(child.test).endswith("TYPE_CHECKING"):
            child = ast.Module(child.orelse, [])
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
            yield from run_on_import(child)


def import_graph(package, statements=run_on_import):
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


def test_only_a_result_and_its_renderers_import_each_other_inside_functions():
    def anywhere(tree):
        functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
        return [*run_on_import(tree), *(node for function in functions for node in ast.walk(function))]

    package = ROOT / "src" / "skipscope"
    graph, results = import_graph(package, anywhere), "skipscope.report.results"
    graph[results] = import_graph(package)[results]
    TopologicalSorter(graph).prepare()


def test_a_circle_is_found_unless_its_import_is_deferred(tmp_path):
    (package := tmp_path / "toy").mkdir()
    (package / "a.py").write_text("from toy import b")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    import toy.a\ndef late():\n    import toy.a")
    TopologicalSorter(import_graph(package)).prepare()
    (package / "b.py").write_text("from toy.a import name")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(package)).prepare()


def test_the_benchmarks_do_not_import_the_tests():
    imported = set().union(*import_graph(ROOT / "benchmarks", ast.walk).values())
    assert "tests" not in {name.partition(".")[0] for name in imported}
