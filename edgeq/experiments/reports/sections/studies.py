"""The sections on the studies that were read, and on the results that are missing."""

from collections.abc import Iterator

from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.document import Block, Section, Table


def _generate_studies(analysis: Analysis) -> Iterator[Block]:
    for study in analysis.results.studies:
        pending = f" {study.waiting} of its {study.cells} cells have not run yet."
        yield f"Study {study.name}. {study.about}{pending if study.waiting else ''}"


def _generate_problems(analysis: Analysis) -> Iterator[Block]:
    yield Table({"failed or left out": name, "why": why} for name, why in analysis.results.problems)


STUDIES = Section("Studies", "", _generate_studies)
PROBLEMS = Section("Missing results", "", _generate_problems)
