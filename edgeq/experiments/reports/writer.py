"""Writes the HTML page, and the Markdown, CSV and JSON beside it."""

import base64
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import jinja2
import msgspec
from markupsafe import Markup

from edgeq import __version__
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.document import Block, Figure
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.outline import SECTIONS
from edgeq.experiments.reports.plots import use_plot_style
from edgeq.experiments.reports.spreadsheet import CSV_SIGNATURES, encode_csv
from edgeq.experiments.reports.verdicts import VERDICTS
from edgeq.utils.errors import require
from edgeq.utils.files import has_signature, require_replaceable, write_atomically

FORMAT = 1
_SUFFIXES = (".html", ".md", ".csv", ".json")


@dataclass(frozen=True)
class ReportFiles:
    """The paths of a report.

    Attributes:
        html: The standalone page, with its figures embedded.
        markdown: The same content as Markdown, which links to `figures`.
        csv: A row for each run and loop.
        json: The answers, the claims and all records.
        figures: The directory of SVG files. It exists only if there are figures.
    """

    html: Path
    markdown: Path
    csv: Path
    json: Path
    figures: Path


def _get_files(path: Path) -> ReportFiles:
    stem = path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path
    return ReportFiles(*(Path(f"{stem}{suffix}") for suffix in (*_SUFFIXES, "-figures")))


def has_existing_files(path: Path) -> bool:
    """Return whether any file of a report at `path` exists."""
    return any(map(os.path.lexists, vars(_get_files(path)).values()))


def require_replaceable_files(path: Path) -> None:
    """Raise `EdgeqError` if a report at `path` would replace a file that is not a report's."""
    files = _get_files(path)
    for file, is_report_file in (
        (files.html, _is_report_page),
        (files.markdown, lambda file: has_signature(file, b"# edgeq report\n")),
        (files.csv, lambda file: has_signature(file, *CSV_SIGNATURES)),
        (files.json, lambda file: has_signature(file, b'{"edgeq_report":')),
    ):
        require_replaceable(file, "a report's", is_report_file)
    require(
        not os.path.lexists(files.figures) or (files.figures.is_dir() and files.json.exists()),
        f"this would write to {files.figures}, which is not a report's; choose another --out",
    )


def _is_report_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>edgeq report</title>" in file.read(1024)


def write_report(path: Path, analysis: Analysis, papers: Analysis) -> ReportFiles:
    """Write `analysis` as a report at `path`, and delete an earlier report's stale figures.

    The sections about the papers show `papers` instead.
    """
    files, results = _get_files(path), analysis.results
    with use_plot_style():
        sections = [each.build(papers if each.is_about_papers else analysis) for each in SECTIONS]
    sections = [section for section in sections if section["blocks"]]
    file_names = _name_figures(block for section in sections for block in section["blocks"])
    html = jinja2.Environment(
        loader=jinja2.PackageLoader("edgeq.experiments.reports"),
        autoescape=jinja2.select_autoescape(),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    html.globals |= {"verdicts": VERDICTS, "version": __version__}
    html.globals["get_type"] = lambda block: type(block).__name__
    html.filters["inline"] = lambda figure: base64.b64encode(figure.svg).decode()
    html.filters["link"] = lambda figure: Markup(
        quote(os.fsencode(f"{files.figures.name}/{file_names[figure]}"))
    )
    markdown = html.overlay(finalize=_escape_markdown)
    contents = {
        files.json: _encode_json(analysis),  # first: it marks the figures directory as a report's
        files.csv: encode_csv([*results.runs, *results.loops]),
        **{files.figures / name: figure.svg for figure, name in file_names.items()},
        files.markdown: markdown.get_template("report.md").render(sections=sections).encode(),
        files.html: html.get_template("report.html").render(sections=sections).encode(),
    }
    stale_figures = _find_linked_figures(files) - contents.keys()
    for target, data in contents.items():
        with write_atomically(target) as file:
            file.write(data)
    for target in stale_figures:
        target.unlink()
    return files


def _find_linked_figures(files: ReportFiles) -> set[Path]:
    """Return the figures that the existing Markdown links to. Any other file is the user's."""
    text = files.markdown.read_bytes() if files.markdown.exists() else b""
    return {path for path in files.figures.glob("*.svg") if f"/{path.name})".encode() in text}


def _name_figures(blocks: Iterable[Block]) -> dict[Figure, str]:
    figures = (figure for row in blocks if isinstance(row, list) for figure in row if figure)
    return {
        figure: f"{stem}_{number}.svg" if number > 1 else f"{stem}.svg"
        for stem, members in group_by(figures, lambda figure: figure.file_stem).items()
        for number, figure in enumerate(members, 1)
    }


def _escape_markdown(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return re.sub(r"[\\`*_\[\]<>|#~$&]", r"\\\g<0>", " ".join(str(value).split()))


def _encode_json(analysis: Analysis) -> bytes:
    results = analysis.results
    content = {
        "edgeq_report": __version__,
        "format": FORMAT,
        "summaries": analysis.summaries,
        "answers": analysis.answers,
        "claims": analysis.claims,
        **vars(results) | {"runs": [replace(run, motion=None) for run in results.runs]},
    }
    return msgspec.json.encode(content, enc_hook=float) + b"\n"
