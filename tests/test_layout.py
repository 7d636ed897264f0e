"""The source keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
from pathlib import Path

import grimp

import jaxagents
from jaxagents.support.garbage import safe_parsing

ROOT = Path(jaxagents.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))


def test_every_module_class_and_public_function_has_a_docstring():
    lacking = []
    for file in FILES:
        with safe_parsing():
            module = ast.parse(file.read_text())
        classes = [node for node in ast.walk(module) if isinstance(node, ast.ClassDef)]
        owners = [module, *(node for node in classes if not node.name.startswith("_"))]
        functions = [
            node
            for owner in owners
            for node in owner.body
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            and not node.name.startswith("_")
            and "overload" not in map(ast.unparse, node.decorator_list)
        ]
        bare = [node for node in (module, *classes, *functions) if not ast.get_docstring(node)]
        lacking += [f"{file.relative_to(ROOT)} {getattr(node, 'name', '')}" for node in bare]
    assert lacking == []


def test_no_folder_is_a_store_room():
    folders = [file.parent for file in FILES if file.name != "__init__.py"]
    assert {folder.name for folder in folders if folders.count(folder) > 21} == set()


def test_no_import_is_in_a_cycle():
    graph = grimp.build_graph("jaxagents", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(FILES)
