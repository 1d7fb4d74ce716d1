"""The layers, and the naming that the code keeps to."""

import ast
import collections

from helpers import ROOT

# From the bottom up. A layer imports only those before it.
LAYERS = """_support _graph _files _targets _explain _evaluate _inputs _check _float16 _rewrite _pipeline _toolkit
_runtimes _diagnosis _report _torch _commands _cli""".split()  # noqa: SIM905
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for top in ("onnxfix", "passes")
    for path in (ROOT / top).rglob("*.py")
}
CLASSES = [node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]


def layers_imported_by(tree):
    modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    modules += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    return {module.split(".")[1] for module in modules if module.startswith("onnxfix.")}


def test_a_layer_imports_only_those_below_it():
    upward = [
        (str(path), layer)
        for path, tree in TREES.items()
        if path.parts[0] == "onnxfix" and len(path.parts) > 2
        for layer in layers_imported_by(tree)
        if LAYERS.index(layer) > LAYERS.index(path.parts[1])
    ]
    assert upward == []


def test_passes_import_only_the_toolkit():
    imported = {
        layer for path, tree in TREES.items() if path.parts[0] == "passes" for layer in layers_imported_by(tree)
    }
    assert imported == {"_toolkit"}


def test_no_two_classes_have_one_name():
    assert [name for name, count in collections.Counter(node.name for node in CLASSES).items() if count > 1] == []


def test_each_public_class_has_a_docstring():
    assert [node.name for node in CLASSES if not node.name.startswith("_") and not ast.get_docstring(node)] == []
