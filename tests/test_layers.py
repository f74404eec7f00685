"""Imports run one way."""

import ast
import graphlib

from tests.support import ROOT

# What each part of the package may import, beside itself.
STORAGE = {"_model", "_format", "_platform", "_folders", "_engine", "_publish"}
CORE = STORAGE | {"_rules", "_array"}
BELOW = {
    "_model": set(),
    **dict.fromkeys(STORAGE - {"_model"}, STORAGE),
    "_rules": {"_model"},
    "_array": CORE,
    "_cli": CORE | {"_exchange"},
    "__main__": {"_cli"},
    "__init__": CORE | {"_exchange", "raw_ops", "gradients"},
}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in (ROOT / "tastore").rglob("*.py")
}


def imports(module):
    """The package's own modules that this one imports as it loads."""
    found = set()
    for node in ast.parse(FILES[module].read_text()).body:
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return {name for name in found if name in FILES}


def test_each_layer_imports_only_those_below_it():
    upward = []
    for module in FILES:
        part = module.split(".")[1]
        allowed = BELOW.get(part, CORE | {"gradients", "raw_ops"}) | {part}
        upward += [(module, name) for name in imports(module) if name.split(".")[1] not in allowed]
    assert upward == []


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter({module: imports(module) for module in FILES})
    assert len(list(order.static_order())) == len(FILES) > 0
