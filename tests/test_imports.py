"""No files import each other in a circle. Imports inside functions and for type checkers count too."""

import graphlib

import pytest

grimp = pytest.importorskip("grimp")


def test_no_file_imports_itself_through_others():
    graph = grimp.build_graph("portensor", "portensor_conformance", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
