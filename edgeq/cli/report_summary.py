"""The text that `edgeq report` prints."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING

from edgeq.cli.output import format_table
from edgeq.utils.units import MIB

if TYPE_CHECKING:
    from edgeq.experiments.reports.answers import Answer
    from edgeq.experiments.reports.report import Report

_LINE_WIDTH = 100


def format_report(result: Report) -> str:
    """Format the result of `report`: each task's summary, and its best model for each budget."""
    sections = []
    for task, paragraphs in result.summaries.items():
        lines = (textwrap.fill(each, _LINE_WIDTH, break_on_hyphens=False) for each in paragraphs)
        sections.append("\n".join([f"{task}:", *lines]))
        if rows := [_format_answer(answer) for answer in result.answers if answer.task == task]:
            sections.append(format_table([["memory", "best model", "score", "needs"], *rows]))
    sections.append(f"Wrote {result.files.html}, with Markdown, CSV and JSON beside it.")
    return "\n\n".join(sections)


def _format_answer(answer: Answer) -> list[str]:
    if not (choice := answer.choice or answer.acting_choice):
        return [answer.budget, "none is known to fit", "-", "-"]
    name = choice.name + " (acts only)" * (answer.choice is None)
    size = "about " * choice.estimated + f"{math.ceil(choice.required_bytes / MIB):,} MiB"
    return [answer.budget, name, str(choice.score), size]
