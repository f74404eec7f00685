"""Exchange and the command line build on the public class and on blocks alone."""

import ast

from tests.support import ROOT

ALLOWED = (
    "tastore._array.assembly",
    "tastore._array.blocks",
    "tastore._array.stored",
    "tastore._array.tensor_array",
    "tastore._cli",
    "tastore._exchange",
    "tastore._model",
    "tastore._rules",
)


def test_nothing_reaches_below_the_public_class_and_blocks():
    files = [*ROOT.glob("tastore/_exchange/**/*.py"), *ROOT.glob("tastore/_cli/*.py")]
    reaching = []
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tastore._"):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                reaching += [(file.name, name) for name in names if not name.startswith(ALLOWED)]
            elif isinstance(node, ast.Attribute) and node.attr in ("_handle", "_of"):
                reaching.append((file.name, node.attr))
    assert files and reaching == []
