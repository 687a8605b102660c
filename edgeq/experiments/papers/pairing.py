"""Shared parts of the claims' tests, which compare two samples with one value for each seed."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from edgeq.experiments.reports.grouping import Record, SeedGroup
from edgeq.experiments.reports.intervals import compute_mean, estimate_ratio
from edgeq.experiments.reports.verdicts import REFUTED, SUPPORTED, Finding, judge_below

LARGE_FRACTION = 0.25  # of the gain over a random policy
RATIO_FORMAT = ".3g"


def average_over_buffers(
    pairs: Sequence[tuple[SeedGroup[Record], SeedGroup[Record]]],
    get_values: Callable[[SeedGroup[Record]], Mapping[int, float]] = lambda group: group.scores,
) -> list[list[float]]:
    """Return a sample for each of two states, or no samples if either would be empty.

    Args:
        pairs: The two states' groups at each buffer size.
        get_values: Returns a group's value for each seed. A sample has each seed's mean over the
            buffer sizes, for the seeds that have a value at all of them.
    """
    samples = []
    for groups in zip(*pairs, strict=True):
        tables = [get_values(group) for group in groups]
        seeds = [seed for seed in tables[0] if all(seed in table for table in tables)]
        samples.append([compute_mean(table[seed] for table in tables) for seed in seeds])
    return samples if all(samples) else []


class Cost(NamedTuple):
    """The epochs or bytes that one seed needed to reach a score, or a bound on them."""

    value: float
    is_lower_bound: bool = False
    is_upper_bound: bool = False


def judge_cost_ratio(
    subject: str, diff: list[Cost], stack: list[Cost], threshold: float, note: str
) -> Finding:
    """Test that the ratio of the costs `diff` to `stack` is below `threshold`.

    A bound invalidates the verdict that its true value could overturn.
    """
    effect = estimate_ratio([cost.value for cost in diff], [cost.value for cost in stack])
    finding = judge_below(subject, effect, threshold, RATIO_FORMAT, note)
    for state, costs, if_higher, if_lower in (
        ("diff", diff, SUPPORTED, REFUTED),
        ("stack", stack, REFUTED, SUPPORTED),
    ):
        if any(cost.is_lower_bound for cost in costs):
            finding = finding.add_caveat(f"a {state} seed never got there", if_higher)
        if any(cost.is_upper_bound for cost in costs):
            finding = finding.add_caveat(f"a {state} seed may need less than was tried", if_lower)
    return finding
