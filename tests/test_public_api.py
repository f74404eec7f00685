"""The public names and signatures. A release may add lines to public_api.txt, and change none."""

import importlib
import inspect

import pytest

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


def parameters(function):
    bare = inspect.Parameter.empty
    signature = inspect.signature(function)
    plain = [parameter.replace(annotation=bare) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=bare))


def describe(name, value):
    if inspect.ismodule(value) or isinstance(value, property):
        yield name
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + parameters(value)
        own_classes = [
            c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("tastore")
        ]
        for member in sorted({member for own in own_classes for member in vars(own)}):
            if not member.startswith("_") or member in PROTOCOLS:
                yield from describe(f"{name}.{member}", getattr(value, member))


def surface(name):
    module = importlib.import_module(name)
    items = [(f"{name}:{item}", getattr(module, item)) for item in sorted(module.__all__)]
    return [line for item in items for line in describe(*item)]


@pytest.mark.parametrize("name", MODULES)
def test_the_public_surface_is_the_pinned_one(name):
    if MODULES[name]:
        pytest.importorskip(MODULES[name])
    assert surface(name) == [line for line in PINNED if line.startswith(f"{name}:")]
