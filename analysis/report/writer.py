"""Rendering of the self-contained HTML page, of each figure as PDF and PNG, and of each table as CSV and LaTeX."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from analysis.figures.style import render_figure
from analysis.metrics.diagnostics import findings
from analysis.metrics.matrices import is_matrix
from analysis.metrics.short_names import ShortNames
from analysis.metrics.titles import create_cell_titles
from analysis.report.galleries import Galleries, create_equal_linf_galleries, create_galleries
from analysis.report.html_tables import HtmlTable, create_html_table
from analysis.report.main_result import choose_main_figure, choose_main_table
from analysis.report.sections import MAX_FIGURE_COUNT, Section, create_sections
from analysis.results.cell_keys import sort_by_cell
from analysis.results.results import Results
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.png import encode_png
from analysis.storage.progress import Progress
from analysis.tables import to_csv, to_latex

_PAGE_FILE_NAME = "report.html"
_ATTACHMENT_DIRECTORY = "report"
_ATTACHMENT_LIST_FILE_NAME = f"{_ATTACHMENT_DIRECTORY}/.files.json"
_MAX_DISPLAYED_FINDING_COUNT = 20
_CSS_PIXELS_PER_INCH = 90


@dataclass(frozen=True)
class ReportSummary:
    """The path of a written report, and the findings and progress that it shows."""

    page_path: str
    findings: pd.DataFrame
    progress: Progress


@dataclass(frozen=True)
class _Image:
    stem: str
    description: str
    data_uri: str
    width: int


@dataclass(frozen=True)
class _RenderedSection:
    """A `Section` with short model names, in the form that the template requires."""

    name: str
    title: str
    description: str
    notes: list[str]
    table: HtmlTable
    is_matrix: bool
    images: list[_Image]
    omitted_figure_titles: list[str]


def write_report(results: Results) -> str:
    """Write `report.html` and `report/` into the first output directory of `results`, and return the page's path.

    Args:
        results: The results to report. It may be a subset returned by `Results.where`.
    """
    return generate_report(results).page_path


def generate_report(results: Results) -> ReportSummary:
    """Write the same files as `write_report`, and return the page's path with its findings and progress."""
    finding_table = findings(results)
    progress = results.runs.measure_progress()
    attachments = {"findings.csv": to_csv(finding_table).encode()}
    names = ShortNames(results.model_names)
    sections = [_render_section(section, names, attachments) for section in create_sections(results)]
    page = _render_page(results, names, finding_table, progress, sections)

    directory = results.output_directory
    _replace_attachments(directory, attachments)
    directory.write_file(_PAGE_FILE_NAME, page.encode())
    return ReportSummary(directory.format_path(_PAGE_FILE_NAME), finding_table, progress)


def _render_page(
    results: Results,
    names: ShortNames,
    finding_table: pd.DataFrame,
    progress: Progress,
    sections: list[_RenderedSection],
) -> str:
    cells = sort_by_cell(results.cells)
    titles = create_cell_titles(names.shorten_frame(cells))
    evenly_spaced_indices = np.unique(np.linspace(0, len(cells) - 1, MAX_FIGURE_COUNT).round().astype(int))
    gallery_cell_ids = cells["cell_id"].iloc[evenly_spaced_indices].tolist()
    elastic_cell_ids = cells.loc[cells["norm"] == "elastic", "cell_id"].tolist()[:MAX_FIGURE_COUNT]

    sections_by_name = {section.name: section for section in sections}
    main_name = choose_main_table(results, sections_by_name)
    main_figure_name = choose_main_figure(main_name, [section.name for section in sections if section.images])

    script = _read_resource("tables.js")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_read_resource("report.html.jinja")).render(
        style=_read_resource("report.css"),
        script=script,
        # The content security policy permits this script and no other.
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        main_section=sections_by_name.get(main_name),
        main_image=sections_by_name[main_figure_name].images[0] if main_figure_name else None,
        shortened_names={name: short_name for name, short_name in names.short_by_name.items() if name != short_name},
        runs=[(_get_run_name(directory), manifest) for directory, manifest in results.runs],
        progress=progress,
        is_subset=results.is_subset,
        cells=cells,
        image_count=results.tables.examples["index"].nunique(),
        victims=results.victims,
        findings=[
            (kind, next_step, list(map(names.shorten_text, rows["message"])))
            for (kind, next_step), rows in finding_table.groupby(["kind", "next_step"], sort=False)
        ],
        max_finding_count=_MAX_DISPLAYED_FINDING_COUNT,
        sections=sections,
        galleries=_render_galleries(create_galleries(results, gallery_cell_ids), titles),
        equal_linf_galleries=_render_galleries(create_equal_linf_galleries(results, elastic_cell_ids), titles),
        format_json=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    )


def _read_resource(file_name: str) -> str:
    return Path(__file__).with_name(file_name).read_text(encoding="utf-8")


def _get_run_name(directory: OutputDirectory) -> str:
    """Return the last path component, without the query string of a URI."""
    return directory.location.partition("?")[0].rpartition("/")[2]


def _render_section(section: Section, names: ShortNames, attachments: dict[str, bytes]) -> _RenderedSection:
    """Add the files of `section` to `attachments`. CSV files have the full model names, and all else the short ones."""
    table = names.shorten_frame(section.displayed_table)
    attachments[f"{section.name}.csv"] = to_csv(section.table).encode()
    attachments[f"{section.name}.tex"] = to_latex(table).encode()
    for number, figure_table in enumerate(section.figure_tables, start=1):
        attachments[f"{section.name}-{number}.csv"] = to_csv(figure_table).encode()
        attachments[f"{section.name}-{number}.tex"] = to_latex(names.shorten_frame(figure_table)).encode()
    images = []
    for number, figure in enumerate(section.figures, start=1):
        stem = f"{section.name}-{number}"
        png = render_figure(figure, "png")
        attachments[f"{stem}.png"] = png
        attachments[f"{stem}.pdf"] = render_figure(figure, "pdf")
        width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
        images.append(_Image(stem, f"{section.title}, figure {number}", _create_data_uri(png), width))
    return _RenderedSection(
        name=section.name,
        title=section.title,
        description=section.description,
        notes=section.notes,
        table=create_html_table(table),
        is_matrix=is_matrix(table),
        images=images,
        omitted_figure_titles=section.omitted_figure_titles,
    )


def _render_galleries(galleries: Galleries, titles: dict[str, str]) -> dict[str, list[tuple[str, str]]]:
    return {
        titles[cell_id]: [(caption, _create_data_uri(encode_png(image))) for caption, image in entries]
        for cell_id, entries in galleries.items()
    }


def _create_data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _replace_attachments(directory: OutputDirectory, attachments: dict[str, bytes]) -> None:
    """Write `attachments`, and delete the previous report's other files, which would appear to be current."""
    if directory.exists(_ATTACHMENT_LIST_FILE_NAME):
        for name in json.loads(directory.read_file(_ATTACHMENT_LIST_FILE_NAME)):
            # The pattern excludes paths outside the attachment directory.
            if name not in attachments and re.fullmatch(r"[\w-]+\.\w+", name):
                directory.delete_file(f"{_ATTACHMENT_DIRECTORY}/{name}")
    directory.write_file(_ATTACHMENT_LIST_FILE_NAME, json.dumps(list(attachments)).encode())
    for name, content in attachments.items():
        directory.write_file(f"{_ATTACHMENT_DIRECTORY}/{name}", content)
