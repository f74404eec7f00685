"""The public names, signatures and flags are those in public_api.txt, and docs/api.md has them.

A release may add lines to that file, and optional keywords to a line. It may change nothing else.
"""

import importlib
import inspect
import re

import pytest

import tastore
from tastore._cli import main
from tests.support import ROOT

PINNED = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
MODULES = {
    "tastore": None,
    "tastore.raw_ops": None,
    "tastore.records": None,
    "tastore.gradients": None,
    "tastore.torch": "torch",
    "tastore.tensorflow": "tensorflow",
}
PROTOCOLS = ["__len__", "__iter__", "__getitem__", "__getitems__", "__enter__", "__exit__"]
PROTOCOLS += ["__array__", "__arrow_c_stream__", "_repr_html_"]


def pinned(section):
    lines = [line.partition(":") for line in PINNED]
    return [rest for name, _, rest in lines if name == section]


def parameters(function):
    bare = inspect.Parameter.empty
    signature = inspect.signature(function)
    plain = [parameter.replace(annotation=bare) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=bare))


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    elif callable(value):
        yield name + parameters(value)
        yield from members(name, value) if inspect.isclass(value) else ()
    else:
        yield name


def members(name, class_):
    own = [base for base in class_.__mro__ if base.__module__.startswith("tastore")]
    names = {member for base in own for member in vars(base)}
    for member in sorted(names | set(getattr(class_, "__dataclass_fields__", ()))):
        if not member.startswith("_") or member in PROTOCOLS:
            yield from describe(f"{name}.{member}", getattr(class_, member, None))


def surface(module):
    names = {*module.__all__, *({"__version__"} & set(vars(module)))}
    return [line for name in sorted(names) for line in describe(name, getattr(module, name))]


def wrapped_surface(folder):
    """The classes that `wrap` returns are private, but their members are not."""
    from tastore.torch import wrap

    array = wrap(tastore.create(folder / "array", "float32"))
    records = wrap(tastore.records.create(folder / "records", {"x": "float32"}))
    return [*members("array", type(array)), *members("records", type(records))]


def command_line(capsys):
    def usage(*command):
        pytest.raises(SystemExit, main, [*command, "--help"])
        synopsis, _, rest = capsys.readouterr().out.partition("\n\n")
        return " ".join(synopsis.split()).partition("[-h]")[2], rest

    flag, lines = r"\[(--[^]]*)\]", []
    for command in ["", *sorted(re.findall(r"^    (\w+)", usage()[1], re.M))]:
        synopsis = usage(*command.split())[0]
        for part in re.sub(flag, "", synopsis), *sorted(re.findall(flag, synopsis)):
            lines.append(" ".join(f"{command} {part}".split()))
    return lines


@pytest.mark.parametrize("name", MODULES)
def test_the_public_surface_is_the_pinned_one(name):
    if MODULES[name]:
        pytest.importorskip(MODULES[name])
    assert surface(importlib.import_module(name)) == pinned(name)


def test_what_wrap_returns_has_the_pinned_members(tmp_path):
    pytest.importorskip("torch")
    assert wrapped_surface(tmp_path) == pinned("tastore.torch.wrap")


def test_the_commands_have_the_pinned_arguments(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    assert command_line(capsys) == pinned("command")


@pytest.mark.parametrize("name", MODULES)
def test_the_api_page_has_every_name_and_keyword(name):
    code = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs" / "api.md").read_text()))
    # The raw ops' keywords are TensorFlow's, and so are documented there.
    lines = [line.partition("(")[0] if "raw_ops" in name else line for line in pinned(name)]
    text = " ".join(line for line in lines if "._" not in line and " < " not in line)
    assert set(re.findall(r"[A-Za-z_]\w*", text)) - {"self", *re.findall(r"\w+", code)} == set()
