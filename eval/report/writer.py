"""Write a report as JSON and HTML, and format its summary for the terminal."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from jinja2 import Environment, PackageLoader, StrictUndefined

from clip_distill.errors import ClipDistillError
from clip_distill.eval.examples import QueryExample
from clip_distill.eval.report import sections, verdict
from clip_distill.eval.report.schema import Report
from clip_distill.eval.report.table import TEXT_WIDTH
from clip_distill.filesystem import require_writable, write_text_atomically

REPORT_FILE_NAMES = ("report.json", "report.html", "examples.html")


def write_report(report: Report, examples: Mapping[str, list[QueryExample]], output_directory: Path) -> None:
    """Write `REPORT_FILE_NAMES`. Without `examples`, a stale `examples.html` is deleted."""
    from clip_distill.eval.report.plots import render_plots  # matplotlib is slow to import

    environment = Environment(
        loader=PackageLoader("clip_distill.eval.report", "."), autoescape=True, undefined=StrictUndefined
    )
    html = environment.get_template("report.html").render(
        report=report, sections=sections, verdict=verdict, plots=render_plots(report)
    )
    write_text_atomically(output_directory / "report.html", html)
    examples_path = output_directory / "examples.html"
    if examples:
        write_text_atomically(examples_path, environment.get_template("examples.html").render(examples=examples))
    else:
        examples_path.unlink(missing_ok=True)
    write_text_atomically(output_directory / "report.json", json.dumps(report, indent=2))


def format_summary(result: Mapping[str, object]) -> str:
    """Return the main tables and the recommendation. `result` is a `Report`, as the Python API returns it."""
    report = cast(Report, result)
    main_table = sections.build_main_table(report["sets"][0]).render_text()
    if len(report["speed"]) == 1:
        return main_table
    paragraphs = [sections.format_overlap(report), ". ".join(verdict.format_recommendation(report))]
    if "gate" in report:
        paragraphs.append(verdict.format_gate(report))
    wrapped = [textwrap.fill(paragraph, TEXT_WIDTH) for paragraph in paragraphs if paragraph]
    tables = [table.render_text() for table in verdict.build_decision_tables(report)]
    return "\n\n".join([main_table, *tables, *wrapped])


def validate_output_directory(output_directory: Path) -> None:
    """Raise unless `eval` can write there. The only files that it may replace are those of an earlier `eval`."""
    if (output_directory / "run.json").exists():
        raise ClipDistillError(f"{output_directory} is a run directory, with its own report. Choose another --out.")
    json_path = output_directory / "report.json"
    has_eval_report = json_path.exists() and b'"verdict"' in json_path.read_bytes()
    if not has_eval_report and any((output_directory / name).exists() for name in REPORT_FILE_NAMES):
        raise ClipDistillError(f"{output_directory} holds a report that eval did not write. Choose another --out.")
    require_writable(output_directory)
