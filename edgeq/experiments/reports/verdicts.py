"""Verdicts, from an effect's interval and a threshold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from edgeq.experiments.reports.intervals import MIN_SEEDS, Estimate

SUPPORTED, REFUTED, INCONCLUSIVE = VERDICTS = "supported", "refuted", "inconclusive"


@dataclass(frozen=True)
class Finding:
    """The test of one claim on one set of comparable results.

    Attributes:
        subject: The results that were tested, such as `Pong, compressed`.
        verdict: `supported`, `refuted` or `inconclusive`.
        effect: The measured quantity that `Claim.effect` describes.
        style: The format specification for `effect`, as in `format(effect, style)`.
        note: The values behind the effect, and any caveats.
    """

    subject: str
    verdict: str
    effect: Estimate
    style: str
    note: str = ""

    def add_caveat(self, caveat: str | None, only_if: str | None = None) -> Self:
        """Return an inconclusive copy with `caveat` in its note.

        Args:
            caveat: The reason to distrust the verdict. With None, nothing changes.
            only_if: The one verdict that the caveat invalidates. Default: any.
        """
        if not caveat:
            return self
        verdict = INCONCLUSIVE if only_if in (None, self.verdict) else self.verdict
        return replace(self, verdict=verdict, note="; ".join(filter(None, [self.note, caveat])))


@dataclass(frozen=True)
class Claim:
    """A paper's claim, and its tests.

    Attributes:
        title: The claim, as a sentence.
        effect: The quantity that is measured for it.
        rule: How the quantity's interval decides the verdict.
        findings: One test for each set of comparable results that is relevant to the claim.
    """

    title: str
    effect: str
    rule: str
    findings: list[Finding]


def collect_findings(
    judge: Callable[..., Iterable[Finding]], comparisons: Iterable[object], *arguments: str
) -> list[Finding]:
    """Return the findings of `judge(comparison, *arguments)` for all `comparisons`."""
    return [finding for comparison in comparisons for finding in judge(comparison, *arguments)]


def judge_above(
    subject: str, effect: Estimate, threshold: float, style: str, note: str = ""
) -> Finding:
    """Test that `effect` exceeds `threshold`. The other arguments are fields of the `Finding`."""
    finding = Finding(subject, INCONCLUSIVE, effect, style, note)
    if effect.low is None or effect.high is None:
        return finding.add_caveat(f"fewer than {MIN_SEEDS} seeds")
    if effect.low > threshold:
        return replace(finding, verdict=SUPPORTED)
    return replace(finding, verdict=REFUTED) if effect.high < threshold else finding


def judge_below(
    subject: str, effect: Estimate, threshold: float, style: str, note: str = ""
) -> Finding:
    """Test that `effect` is less than `threshold`, with the arguments of `judge_above`."""
    finding = judge_above(subject, effect, threshold, style, note)
    opposites = {SUPPORTED: REFUTED, REFUTED: SUPPORTED, INCONCLUSIVE: INCONCLUSIVE}
    return replace(finding, verdict=opposites[finding.verdict])
