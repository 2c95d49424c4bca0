import subprocess
import sys

import pytest

from clip_distill.eval.report.table import Table


def test_columns_are_aligned_by_display_width():
    table = Table("Title", "Note.", ["Top-1", "Size"], {"cat": ["5.0\n4.0-6.0", "1 MB"], "猫猫": ["100.0", ""]})
    assert table.render_text().splitlines() == [
        "Title. Note.",
        "              Top-1  Size",
        "cat   5.0 (4.0-6.0)  1 MB",
        "猫猫          100.0",
    ]


def test_markup_and_emoji_codes_are_rendered_literally():
    text = "[red]a[/red] [/] :cat:"
    assert Table(text, "", [text], {text: [text]}).render_text().count(text) == 4


@pytest.mark.parametrize("terminal_type", ["xterm-256color", "dumb"])
def test_output_is_independent_of_the_terminal(terminal_type, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal_type}.items():
        monkeypatch.setenv(name, value)
    table = Table("Title", "Note.", ["Mean recall"] * 30, {"a long label": ["123,456.789\nomitted"] * 30})
    assert table.render_text().splitlines()[1:] == [
        " " * 12 + "  Mean recall" * 30,
        "a long label" + "  123,456.789" * 30,
    ]


def test_import_does_not_require_rich():
    script = "import sys; sys.modules['rich'] = None; import clip_distill.eval.report.table"
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0
