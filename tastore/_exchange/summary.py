"""An array, or records, as a notebook shows them."""

from html import escape

from tastore._array.blocks import Stored
from tastore._exchange.facts import gather_facts, labelled

_MAX_SHARDS = 16  # A notebook asks after every cell, so only a small index is read.
_MAX_TEXT = 500
_CELL = 'style="text-align: left"'


def summary_html(stored: Stored) -> str:
    try:
        lines = labelled(gather_facts(stored, _MAX_SHARDS))
    except (OSError, ValueError):  # Closed, deleted or damaged; the plain form says which.
        return f"<pre>{_as_html(repr(stored))}</pre>"
    rows = "".join(
        f"<tr><th {_CELL}>{label}</th><td {_CELL}><code>{_as_html(text)}</code></td></tr>"
        for label, text in lines
    )
    return f"<table><caption {_CELL}>{type(stored).__name__}</caption>{rows}</table>"


def _as_html(text: str) -> str:
    """Text goes in ``code`` or ``pre``, where a notebook does not take ``$`` for mathematics."""
    shortened = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…"
    return escape(shortened.encode(errors="backslashreplace").decode())
