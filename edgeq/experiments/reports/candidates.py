"""The models that an answer chooses from, with their scores, memory and latency."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from edgeq.envs.base import Task
from edgeq.envs.layout import ObservationLayout
from edgeq.experiments.reports.comparisons import RunComparison, describe_runs
from edgeq.experiments.reports.formatting import format_buffer, format_state
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.intervals import Estimate, compute_mean, estimate_mean
from edgeq.experiments.reports.sources import Results
from edgeq.experiments.reports.warm_starts import WarmStartComparison
from edgeq.experiments.results.records import Measurement, Run
from edgeq.profiling.estimates import compute_min_budget
from edgeq.utils.units import MIB

MIN_BUFFER = 1_000  # the fewest transitions that a buffer is extrapolated down to


@dataclass(frozen=True)
class Latency:
    """The time to choose an action.

    Attributes:
        p50_us: Its median, in microseconds.
        p99_us: Its 99th percentile, which must fit in the control period.
        host: The machine that measured it.
    """

    p50_us: float
    p99_us: float
    host: str


class Candidate:
    """One model, or the seeds of one setting.

    Args:
        runs: One run for each seed.
        labels: The main settings, such as its state and its buffer.
        variant: Labels for the other settings that distinguish it.

    Attributes:
        is_evaluated: Whether its scores are from evaluation episodes, and not from training.
        sample: The mean score of each seed that has one.
    """

    def __init__(self, runs: Iterable[Run], labels: list[str], variant: Sequence[str] = ()) -> None:
        self.runs, self.labels, self.variant = list(runs), labels, variant
        self.task, self.is_study = self.runs[0].task, any(run.study for run in self.runs)
        self.is_evaluated = any(run.mean_score is not None for run in self.runs)
        scores = ((r, r.mean_score if self.is_evaluated else r.final_score) for r in self.runs)
        scored = [(run, score) for run, score in scores if score is not None]
        self._scored_runs, self.sample = [run for run, _ in scored], [score for _, score in scored]

    @property
    def name(self) -> str:
        """The settings of a study's cells, or else the path of its first run."""
        if self.is_study:
            return ", ".join([*self.labels, *self.variant])
        return self.runs[0].name + f" and {len(self.runs) - 1} more" * (len(self.runs) > 1)

    @cached_property
    def score(self) -> Estimate:
        """The mean score across seeds."""
        return estimate_mean(self.sample)

    @property
    def episode_scores(self) -> list[float]:
        """The evaluation episodes of a single model. For several seeds there are none."""
        return self._scored_runs[0].scores.get("fp32", []) if len(self.sample) == 1 else []

    @cached_property
    def shown_score(self) -> Estimate:
        """`score`, with a single model's interval across its episodes."""
        return replace(estimate_mean(self.episode_scores or self.sample), seeds=len(self.sample))

    @property
    def int8_score(self) -> float | None:
        """The mean score in int8, if it was measured."""
        means = [compute_mean(run.scores["int8"]) for run in self.runs if run.scores.get("int8")]
        return compute_mean(means) if means else None

    @property
    def rank(self) -> tuple[bool, float]:
        """Its sort key. A training score ranks below any evaluation: they are not comparable."""
        return self.is_evaluated, self.score.mean

    def describe(self) -> str:
        """Return how its score was measured."""
        return describe_runs(self._scored_runs, [len(self.sample)], training=not self.is_evaluated)

    @cached_property
    def measurements(self) -> list[Measurement]:
        """The rows of its profiles, or else the estimates from its bundles.

        A model's score holds with any buffer on the device. A study tests the effect of the
        buffer's size, so its cells count only at their own.
        """
        rows = [
            row
            for run in self.runs
            for row in run.measurements
            if not self.is_study or row.buffer == run.buffer or not run.settings.learns_on_device
        ]
        return rows or [run.estimate for run in self.runs if run.estimate]

    @property
    def hosts(self) -> set[str]:
        """The machines that its memory and latency come from."""
        latency = self.get_latency(())
        return {each.host for each in (*self.measurements, latency) if each}

    def list_configurations(self, hosts: Sequence[str], *, learning: bool) -> list[Measurement]:
        """Return the worst seed's row for each buffer and layout, on the first of `hosts` with any.

        Without `learning`, the rows are those of a process that only acts, and have no replay.
        """
        rows = _select_host(self.measurements, hosts)
        can_learn = self.runs[0].settings.learns_on_device
        if learning and not can_learn:
            return []
        if not learning:
            rows = [_remove_learner(row) for row in rows if row.acting_bytes or not can_learn]
        # With a limit in bytes, the seeds of a study have different numbers of transitions.
        groups = group_by(rows, lambda row: learning and (row.storage, self.is_study or row.buffer))
        return [
            max(each, key=lambda r: (not r.estimated, r.peak_bytes)) for each in groups.values()
        ]

    def find_fit(self, budget: int, hosts: Sequence[str], *, learning: bool) -> Measurement | None:
        """Return the configuration with the largest buffer within `budget` bytes, if any fits."""
        rows = self.list_configurations(hosts, learning=learning)
        if learning and not self.is_study and all(row.required_bytes > budget for row in rows):
            rows = [_shrink_buffer(row, budget) for row in rows]
        fitting = (row for row in rows if row.required_bytes <= budget)
        return max(fitting, key=lambda row: (row.buffer, -row.peak_bytes), default=None)

    def find_smallest(self, hosts: Sequence[str], *, learning: bool) -> Measurement | None:
        """Return the configuration that needs the least memory, if any is known."""
        rows = self.list_configurations(hosts, learning=learning)
        if learning and not self.is_study:
            rows = [_shrink_buffer(row, 0) for row in rows]
        return min(rows, key=lambda row: row.required_bytes, default=None)

    def get_latency(self, hosts: Sequence[str]) -> Latency | None:
        """Return the median over the timed rows of the first of `hosts` that has any."""
        timed = [row for run in self.runs for row in run.measurements if row.act_us]
        timed = timed or [r.estimate for r in self.runs if r.estimate and r.estimate.act_us]
        if not (rows := _select_host(timed, hosts)):
            return None
        p50 = median(row.act_us or 0 for row in rows)
        return Latency(p50, median(row.act_p99_us or p50 for row in rows), rows[0].host)


def _select_host(rows: list[Measurement], hosts: Sequence[str]) -> list[Measurement]:
    """Return the `rows` of one host, and prefer the earliest in `hosts`."""
    by_host = group_by(rows, lambda row: row.host)
    return next((by_host[host] for host in (*hosts, *by_host) if host in by_host), [])


def _remove_learner(row: Measurement) -> Measurement:
    peak_bytes = row.acting_bytes or row.peak_bytes
    budget_bytes = compute_min_budget(peak_bytes)
    return replace(row, replay_bytes=None, peak_bytes=peak_bytes, budget_bytes=budget_bytes)


def _shrink_buffer(row: Measurement, budget: int) -> Measurement:
    """Extrapolate `row` to the largest buffer within `budget` bytes, or else to `MIN_BUFFER`."""
    if not (replay_bytes := row.replay_bytes) or row.buffer <= MIN_BUFFER:
        return row

    def resize(buffer: int) -> Measurement:
        size = replay_bytes * buffer // row.buffer
        peak = max(MIB, row.peak_bytes - replay_bytes + size)
        resized = replace(row, buffer=buffer, replay_bytes=size, peak_bytes=peak, estimated=True)
        return replace(resized, budget_bytes=row.budget_bytes and compute_min_budget(peak, size))

    sizes = range(MIN_BUFFER, row.buffer, MIN_BUFFER)
    count = bisect_right(sizes, budget, key=lambda buffer: resize(buffer).required_bytes)
    return resize(sizes[max(0, count - 1)])


def collect_candidates(
    results: Results,
    comparisons: Iterable[RunComparison],
    warm_starts: Iterable[WarmStartComparison],
) -> Iterator[Candidate]:
    """Yield every model in `results`, with seeds grouped as in `comparisons` and `warm_starts`."""
    for comparison in comparisons:
        for group in comparison.groups:
            labels = [group.state, f"buffer {group.size}"]
            yield Candidate(group.records.values(), labels, comparison.variant)
    for warm_start in warm_starts:
        for model in warm_start.models:
            yield Candidate(model.runs, [model.name], warm_start.variant)
    for run in (*(run for run in results.runs if not run.is_finished), *results.extra_models):
        yield Candidate(
            [run], [format_state(run.settings), f"buffer {format_buffer(run.settings)}"]
        )


def get_protocol(task: Task) -> str:
    """Return a key that is equal for tasks that differ only in a model's inputs and outputs."""
    return str(replace(task, layout=ObservationLayout(), render=False, action_grid=None))
