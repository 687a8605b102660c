"""The sections with the verdicts on the two papers' claims."""

from collections.abc import Iterator

from edgeq.experiments.reports.document import Block, Heading, Section, Table
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.intervals import MIN_SEEDS
from edgeq.experiments.reports.learning import SCORE_MARGIN
from edgeq.experiments.reports.verdicts import VERDICTS, Claim, Finding

_METHOD = (
    "Intervals are 95% t intervals across seeds, never across games, and a verdict needs "
    f"{MIN_SEEDS} seeds and the whole interval on one side of its bar. They are not corrected "
    "for the number of claims. A comparison of scores is inconclusive if the models barely "
    f"learned: if none got {SCORE_MARGIN:.0%} of the way from random play to the best known score."
)


def _generate_blocks(claims: list[Claim]) -> Iterator[Block]:
    tested = [claim for claim in claims if claim.findings]
    yield Table({"claim": c.title} | {v: _format_subjects(c, v) for v in VERDICTS} for c in tested)
    for claim in tested:
        yield Heading(claim.title)
        yield Table((_format_finding(claim, finding) for finding in claim.findings), claim.rule)
    if tested and (untested := [claim.title for claim in claims if not claim.findings]):
        yield f"These results do not bear on: {'. '.join(untested)}."


def _format_subjects(claim: Claim, verdict: str) -> str:
    """List the subjects with `verdict`. A common `prefix: ` is written once."""
    subjects = (f.subject.partition(": ") for f in claim.findings if f.verdict == verdict)
    entries = []
    for prefix, members in group_by(subjects, lambda parts: parts[0]).items():
        suffixes = ", ".join(suffix for *_, suffix in members if suffix)
        entries.append(f"{prefix}: {suffixes}" if suffixes else prefix)
    return "; ".join(entries) or "-"


def _format_finding(claim: Claim, finding: Finding) -> dict[str, str]:
    return {
        "where": finding.subject,
        "verdict": finding.verdict,
        f"{claim.effect} (95% interval)": format(finding.effect, finding.style),
        "seeds": str(finding.effect.seeds),
        "notes": finding.note,
    }


STATE_VERDICTS = Section(
    "Verdicts",
    'On the claims of Senecal, Khante and Hess, "Effect of State Presentation on Deep Q-Learning '
    f'Performance". {_METHOD}',
    lambda analysis: _generate_blocks(analysis.state_claims),
    is_about_papers=True,
)
WARM_START_VERDICTS = Section(
    "Verdicts on warm starts",
    'On the claims of Bhardwaj and Chen, "DINK: Differently Initialized Q-Networks", with the '
    f"controls that it lacks. {_METHOD}",
    lambda analysis: _generate_blocks(analysis.warm_start_claims),
    is_about_papers=True,
)
