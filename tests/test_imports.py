"""No module of the project imports itself through others, even inside a function or for types."""

from graphlib import CycleError, TopologicalSorter

import grimp

PACKAGES = ("tokendyno", "reports", "harness", "workloads", "engine_ref", "studies", "benchmarks")


def import_cycle(*packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_the_project_has_no_import_cycle():
    assert import_cycle(*PACKAGES) is None


def test_a_cycle_through_a_function_and_a_type_is_found(tmp_path, monkeypatch):
    package = tmp_path / "circular"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("def f():\n    import circular.b\n")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    import circular.a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_cycle("circular")) == {"circular.a", "circular.b"}
