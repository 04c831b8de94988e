"""Reports that read well in a terminal and in a notebook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

Rows = Sequence[tuple[str, str]]


class Report:
    """Shows a title, rows and advice."""

    _report: Callable[..., tuple[str, Rows, str]]

    def __repr__(self) -> str:
        title, rows, advice = self._report()
        width = max((len(label) for label, _ in rows), default=0)
        return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in rows), advice])

    def _repr_html_(self) -> str:
        title, rows, advice = self._report()
        cell = '<td style="text-align:left">{}</td>'
        body = "".join(f"<tr>{''.join(map(cell.format, map(escape, row)))}</tr>" for row in rows)
        return f"<p><b>{escape(title)}</b></p><table>{body}</table><p>{escape(advice)}</p>"


class Text(str):
    """A string that shows as its lines, with no quotes, when it is a cell's result."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self)}</pre>"
