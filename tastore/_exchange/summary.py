"""An array as a notebook shows it."""

from html import escape

from tastore._array.tensor_array import TensorArray
from tastore._exchange.facts import gather_facts, labelled

_MAX_SHARDS = 16  # A notebook asks after every cell, so only a small index is read.
_MAX_TEXT = 500
_CELL = 'style="text-align: left"'


def summary_html(ta: TensorArray) -> str:
    try:
        lines = labelled(gather_facts(ta, _MAX_SHARDS))
    except (OSError, ValueError):  # Closed, deleted or damaged; the plain form says which.
        return f"<pre>{_as_html(repr(ta))}</pre>"
    rows = "".join(
        f"<tr><th {_CELL}>{label}</th><td {_CELL}><code>{_as_html(text)}</code></td></tr>"
        for label, text in lines
    )
    return f"<table><caption {_CELL}>TensorArray</caption>{rows}</table>"


def _as_html(text: str) -> str:
    """Text goes in ``code`` or ``pre``, where a notebook does not take ``$`` for mathematics."""
    shortened = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…"
    return escape(shortened.encode(errors="backslashreplace").decode())
