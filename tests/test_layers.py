"""Imports run one way, and nothing reaches past the layer below it."""

import ast
import graphlib

import pytest

from tests.support import ROOT

CORE = ["_model", "_format", "_platform", "_folders", "_kernel", "_engine", "_publish", "_links"]
CORE += ["_rules", "_array"]
# What is built on the public classes may use them, the interface of blocks, and plain words.
OUTWARD = ["_model", "_rules", "_array.blocks", "_array.assembly", "_array.tensor_array"]
OUTWARD += ["_array.stored", "_array.linked", "_array.records.records", "_array.records.stored"]
ALLOWED = {part: CORE[:position] for position, part in enumerate(CORE)} | {
    "_platform": ["_model"],
    "_rules": ["_model"],
    "gradients": ["_model", "_rules", "_array"],
    "raw_ops": ["_model", "_rules", "_array"],
    "_exchange": OUTWARD,
    "records": [*OUTWARD, "_exchange"],
    "_cli": [*OUTWARD, "_exchange"],
    "torch": [*OUTWARD, "gradients", "raw_ops"],
    "tensorflow": [*OUTWARD, "gradients", "raw_ops"],
    "__main__": ["_cli"],
    "": [*OUTWARD, "_exchange", "gradients", "raw_ops", "records"],
}
# The one way up: methods such as to_arrow import their exchange when they are called.
CALLS_EXCHANGE = {"_array.tensor_array", "_array.records.records", "_array.stored"}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts[1:])
    .removesuffix("__init__")
    .rstrip("."): file
    for file in (ROOT / "tastore").rglob("*.py")
}


def imports(module, source, on_load=False):
    """The package's own modules that `source` imports, anywhere or only as it loads."""
    tree, found = ast.parse(source), set()
    for node in tree.body if on_load else ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            folders = FILES[module].relative_to(ROOT).parts[:-1]
            package = folders[: len(folders) + 1 - node.level] if node.level else ()
            base = ".".join(filter(None, [*package, node.module]))
            members = {f"{base}.{alias.name}" for alias in node.names}
            found |= {name if name.removeprefix("tastore.") in FILES else base for name in members}
    return {name[len("tastore.") :] for name in found if name.split(".")[0] == "tastore"}


def forbidden(module, source):
    part, on_load = module.split(".")[0], imports(module, source, on_load=True)
    return sorted(
        name
        for name in imports(module, source)
        if not any(f"{name}.".startswith(f"{layer}.") for layer in [part, *ALLOWED[part]])
        and not (module in CALLS_EXCHANGE and name.startswith("_exchange") and name not in on_load)
    )


def test_each_layer_imports_only_those_below_it():
    found = {module: forbidden(module, file.read_text()) for module, file in FILES.items()}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("_engine.store", "import tastore"),
        ("_engine.store", "from tastore import open"),
        ("_engine.store", "def late():\n    from .._array import handle"),
        ("_format.log", "from tastore._platform import system"),
        ("_array.tensor_array", "from tastore._exchange import zarr"),
        ("_exchange.zarr", "from tastore._array.handle import Handle"),
        ("torch", "from tastore._engine.view import View"),
    ],
)
def test_an_import_from_the_wrong_layer_is_noticed(module, source):
    assert forbidden(module, source)


def test_only_the_core_touches_a_handle():
    outward = [
        module
        for module in FILES
        if module.split(".")[0] in ("_exchange", "_cli", "torch", "tensorflow")
    ]
    assert len(outward) > 40
    assert [module for module in outward if "._handle" in FILES[module].read_text()] == []


def test_no_modules_import_each_other():
    graph = {
        module: imports(module, file.read_text(), on_load=True) & FILES.keys()
        for module, file in FILES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
