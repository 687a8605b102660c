"""`edgeq report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgeq.envs.safety import SafetyOptions
from edgeq.experiments.reports import writer
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.answers import Answer
from edgeq.experiments.reports.sources import gather
from edgeq.experiments.reports.verdicts import Claim
from edgeq.experiments.reports.writer import ReportFiles
from edgeq.utils.errors import require
from edgeq.utils.files import StrPath, reserve_output_file
from edgeq.utils.units import MIB, parse_size


@dataclass(frozen=True)
class Report:
    """The result of `report`.

    Attributes:
        files: The paths that were written.
        answers: For each task, the best model within each memory budget and on each Raspberry
            Pi. A task has none unless a scored model has a bundle or a profile.
        claims: The papers' claims that these results can test, with their verdicts.
        problems: The name and error message of each failed cell and each unreadable file.
        summaries: For each task, the answer for the smallest budget, as paragraphs of text.
    """

    files: ReportFiles
    answers: list[Answer]
    claims: list[Claim]
    problems: list[tuple[str, str]]
    summaries: dict[str, list[str]]


def report(
    *paths: StrPath,
    out: StrPath | None = None,
    memory: str | int | Sequence[str | int] = "120MiB,128MiB,256MiB",
    hz: float | None = None,
    claims: bool = False,
) -> Report:
    """Compare results, and write a standalone HTML page with Markdown, CSV and JSON beside it.

    It needs the `report` extra, and no torch. An unreadable file that is found by searching a
    directory is listed in `Report.problems`, and does not stop the report.

    Args:
        *paths: Studies, runs, bundles, loops and profiles, or directories to search for them.
            Default: the entries of the working directory, and everything under `runs/`.
        out: The path of the HTML page; the other files share its stem. Only an earlier report is
            replaced. Default: `runs/report.html`, numbered if that exists.
        memory: The memory budgets to find the best model for, as a sequence or a comma list.
            Each is a size such as `128MiB` or `0.5GB`, or a number of bytes, and at least 1 MiB.
        hz: The control rate. A model whose 99th percentile of latency exceeds its period is not
            chosen. Default: any latency is accepted.
        claims: Whether the page tests the papers' claims on all results, and not only on the
            papers' own studies. The JSON and `Report.claims` always do.

    Returns:
        The files, the best model for each budget, and the verdicts.

    Raises:
        EdgeqError: A named path is missing or unreadable, there are no results, a budget or
            `hz` is invalid, or `out` would replace a file that is not a report's.
    """
    sizes = str(memory).split(",") if isinstance(memory, str | int) else memory
    budgets = sorted(set(map(parse_size, sizes)))
    require(
        budgets and budgets[0] >= MIB,
        f"each memory budget needs its unit and at least 1 MiB, as in 128MiB,0.5GB; got {memory!r}",
    )
    hz = SafetyOptions(hz=hz).finite_hz
    if out is not None:
        writer.require_replaceable_files(Path(out))
    results = gather(paths)
    with reserve_output_file(out, "report", ".html", writer.has_existing_files) as path:
        analysis = Analysis(results, budgets, hz)
        papers = analysis if claims else analysis.select_paper_studies()
        files = writer.write_report(path, analysis, papers)
    tested = [claim for claim in analysis.claims if claim.findings]
    return Report(files, analysis.answers, tested, results.problems, analysis.summaries)
