"""A table of formatted values, for an HTML page or for plain text."""

import io
import sys
import textwrap
from dataclasses import dataclass

TEXT_WIDTH = 100
_MAX_COLUMNS_WITH_DETAILS = 4


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: list[str]
    rows: dict[str, list[str]]
    """The cells by row label. A cell's second line is a detail, such as an interval, which wide text tables omit."""
    highlighted_row: str | None = None

    def render_text(self) -> str:
        """Return plain text at the table's natural width, whatever the terminal's, so no value is truncated."""
        # Local, because the torch-free install has no rich and imports this module.
        from rich.console import Console
        from rich.table import Table as RichTable

        table = RichTable("", box=None, pad_edge=False)
        for column in self.columns:
            table.add_column(column, justify="right")
        detail_column_count = max((sum("\n" in cell for cell in cells) for cells in self.rows.values()), default=0)
        for label, cells in self.rows.items():
            show_details = detail_column_count <= _MAX_COLUMNS_WITH_DETAILS
            table.add_row(label, *(_flatten_cell(cell, show_details) for cell in cells))
        Console(
            file=(buffer := io.StringIO()),
            width=sys.maxsize,
            force_terminal=False,
            force_jupyter=False,
            markup=False,
            emoji=False,
        ).print(table)
        caption = textwrap.wrap(f"{self.title}. {self.note}", TEXT_WIDTH)
        return "\n".join([*caption, *map(str.rstrip, buffer.getvalue().splitlines())])


def _flatten_cell(cell: str, show_details: bool) -> str:
    value, _, detail = cell.partition("\n")
    return f"{value} ({detail})" if detail and show_details else value
