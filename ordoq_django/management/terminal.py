"""Renders tables and diagnostics for a terminal of a given width."""

import textwrap
from collections.abc import Iterator

from django.core.management.color import Style
from django.utils.text import capfirst

from ..core.text import escape_unprintable
from ..monitoring.diagnostics import Diagnostic
from ..monitoring.display import Table

_INDENT = "  "
_GAP = "  "


def draw_table(table: Table, width: int, style: Style) -> Iterator[str]:
    header = [column.removeprefix(">") for column in table.columns]
    body = [[escape_unprintable(str(cell)) for cell in row.cells.values()] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    available_width = width - len(_INDENT) - len(_GAP) * (len(widths) - 1)
    while sum(widths) > available_width and max(widths) > 8:
        widths[widths.index(max(widths))] = max(max(widths) - (sum(widths) - available_width), 8)

    def format_line(cells: list[str]) -> str:
        fitted = (
            _truncate_start(cell, column_width).rjust(column_width)
            if column.startswith(">")
            else _truncate_start(cell, column_width).ljust(column_width)
            for cell, column_width, column in zip(cells, widths, table.columns, strict=True)
        )
        return (_INDENT + _GAP.join(fitted)).rstrip()

    colorize = {"warning": style.WARNING, "error": style.ERROR}
    yield style.MIGRATE_HEADING(table.caption)
    yield style.MIGRATE_LABEL(format_line(header))
    for row, cells in zip(table.rows, body, strict=True):
        yield colorize.get(row.severity, str)(format_line(cells))
        indent = _INDENT * 3
        yield from textwrap.wrap(
            escape_unprintable(row.note),
            width,
            initial_indent=indent,
            subsequent_indent=indent,
            max_lines=3,
            break_on_hyphens=False,
        )


def draw_diagnostic(diagnostic: Diagnostic, width: int, style: Style) -> Iterator[str]:
    advice = diagnostic.advice
    if diagnostic.action:
        advice += f" Run: ordoq_control {diagnostic.action} {diagnostic.target}"
    elif diagnostic.jobs:
        advice += f" See: ordoq_status --jobs {diagnostic.jobs.state}"
    text = escape_unprintable(f"{capfirst(diagnostic.text)}. {advice.strip()}")
    colorize = style.ERROR if diagnostic.severity == "error" else style.WARNING
    lines = textwrap.wrap(
        text, width, subsequent_indent=_INDENT, max_lines=5, break_on_hyphens=False
    )
    return map(colorize, lines)


def _truncate_start(text: str, column_width: int) -> str:
    """Shorten `text` from the start, because the end of a dotted path is more informative."""
    return text if len(text) <= column_width else f"...{text[3 - column_width :]}"
