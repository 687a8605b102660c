"""Sets of runs, loops or timings that differ only in their state, buffer size and seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic

from edgeq.envs.base import Task
from edgeq.experiments.reports.formatting import (
    format_buffer,
    format_seed_counts,
    format_title,
    join_unique,
)
from edgeq.experiments.reports.grouping import Record, SeedGroup, group_by_recipe, group_by_seed
from edgeq.experiments.reports.intervals import compute_mean, compute_pooled_mean
from edgeq.experiments.reports.learning import ScoreScale, create_scale
from edgeq.experiments.results.inputs import describe_inputs
from edgeq.experiments.results.records import Loop, Run, Timing
from edgeq.rl.acting import EVAL_EPSILON
from edgeq.utils.progress import RECENT_EPISODE_COUNT
from edgeq.utils.units import format_count

_MAX_VARIANT_LABELS = 2


@dataclass(eq=False)
class Comparison(Generic[Record]):
    """Records with one task and recipe.

    Attributes:
        task: Their environment and protocol.
        variant: Labels for the inputs and settings that distinguish it within its environment.
        groups: Ordered by state, and then by decreasing buffer size.
        scale: The scores of a random policy and of the best known one.
    """

    task: Task
    variant: list[str]
    groups: list[SeedGroup[Record]]
    scale: ScoreScale = field(default_factory=ScoreScale)

    @property
    def title(self) -> str:
        """The heading for its tables and figures."""
        return format_title(self.task, *self.variant)

    @property
    def input_labels(self) -> list[str]:
        """The labels in `variant` that describe the task's inputs, and no setting."""
        return [label for label in describe_inputs(self.task) if label in self.variant]

    @property
    def records(self) -> list[Record]:
        """The records of all groups."""
        return [record for group in self.groups for record in group.records.values()]

    @property
    def states(self) -> list[str]:
        """The distinct state labels."""
        return list(dict.fromkeys(group.state for group in self.groups))

    @property
    def sizes(self) -> list[str]:
        """The distinct buffer size labels, largest first."""
        ordered = sorted(self.groups, key=lambda group: -group.transitions)
        return list(dict.fromkeys(group.size for group in ordered))

    @property
    def scored_groups(self) -> list[SeedGroup[Record]]:
        """The groups that have at least one score."""
        return [group for group in self.groups if group.scores]

    def get_groups(self, state: str) -> list[SeedGroup[Record]]:
        """Return the scored groups of `state`, largest buffer first."""
        return [group for group in self.scored_groups if group.state == state]

    def get_pairs(
        self, state: str = "diff", baseline: str = "stack"
    ) -> list[tuple[SeedGroup[Record], SeedGroup[Record]]]:
        """Return the groups of `state` and `baseline` at each common buffer size, largest first."""
        others = {group.size: group for group in self.get_groups(baseline)}
        return [(g, others[g.size]) for g in self.get_groups(state) if g.size in others]

    def format_seeds(self) -> str:
        """Return the range of the groups' seed counts."""
        return format_seed_counts(*(len(group.records) for group in self.groups))


class RunComparison(Comparison[Run]):
    """Finished DQN runs without demonstrations."""

    @property
    def is_evaluated(self) -> bool:
        """Whether the scores are from evaluation episodes, and not from the end of training."""
        return any(run.mean_score is not None for run in self.records)

    def describe(self, *, training: bool = False) -> str:
        """Return how the scores were measured, or with `training` the learning curves."""
        if training or not self.is_evaluated:
            return describe_runs(self.records, [len(g.records) for g in self.groups], training=True)
        return describe_runs(
            self.records, [len(g.scores) for g in self.scored_groups], training=False
        )

    @property
    def is_study(self) -> bool:
        """Whether any of the runs is a study's cell."""
        return any(run.study for run in self.records)

    @property
    def title(self) -> str:
        """The heading. Outside a study, a run's name replaces a long list of settings."""
        if self.is_study or len(self.variant) <= _MAX_VARIANT_LABELS:
            return super().title
        first, *others = self.records
        return format_title(self.task, first.name + f" and {len(others)} more" * bool(others))


class LoopComparison(Comparison[Loop]):
    """Device loops that a study evaluated before and after learning."""

    def describe(self) -> str:
        """Return how the scores were measured."""
        loops = self.records
        return (
            f"{self.task}; {join_unique((len(loop.scores) for loop in loops), 'or')} fresh games "
            f"a loop, epsilon {EVAL_EPSILON:g}, in the precision that it acts in; after "
            f"{format_count(loops[0].steps)} steps on the device loop; "
            f"{self.format_seeds()}; on {join_unique(loop.host for loop in loops)}."
        )


class TimingComparison(Comparison[Timing]):
    """Timed cells on one host, with one buffer size. Their scores are steps per second."""

    @property
    def was_exclusive(self) -> bool:
        """Whether the host was otherwise idle during every timing."""
        return all(timing.was_alone for timing in self.records)

    def describe(self) -> str:
        """Return how the speeds were measured."""
        first, load = self.records[0], "alone" if self.was_exclusive else "beside other work"
        return (
            f"{self.task}; the first {format_count(first.settings.steps)} steps, from when "
            f"learning begins; buffer {self.sizes[0]}; {self.format_seeds()}; "
            f"{load} on {first.host}."
        )


def describe_runs(runs: Sequence[Run], seed_counts: Sequence[int], *, training: bool) -> str:
    """Return how `runs` of one recipe were evaluated, or with `training` scored as they trained."""
    episodes = describe_evaluation(runs)
    if training:
        epsilon = runs[0].settings.final_epsilon
        episodes = f"the last {RECENT_EPISODE_COUNT} training games, at epsilon {epsilon:g} or more"
    length = runs[0].settings.steps if runs[0].is_finished else runs[0].steps
    duration = f"{runs[0].rounds} rounds" if runs[0].rounds else f"{format_count(length)} steps"
    seeds, hosts = format_seed_counts(*seed_counts), join_unique(run.host for run in runs)
    return f"{runs[0].task}; {episodes}; {duration}; {seeds}; on {hosts}."


def describe_evaluation(runs: Iterable[Run]) -> str:
    """Return the episode count and the epsilon of the evaluations of `runs`."""
    counts = join_unique((len(run.scores["fp32"]) for run in runs if "fp32" in run.scores), "or")
    return f"{counts} fresh games a run, epsilon {EVAL_EPSILON:g}"


def compare_runs(runs: Iterable[Run]) -> list[RunComparison]:
    """Group the finished DQN runs without demonstrations. `scale` is left unset."""
    comparisons = []
    eligible = (run for run in runs if run.is_finished and not run.is_warm_start)
    for task, variant, members in group_by_recipe(eligible):
        is_evaluated = any(run.mean_score is not None for run in members)
        get_score = attrgetter("mean_score" if is_evaluated else "final_score")
        comparisons.append(RunComparison(task, variant, group_by_seed(members, get_score)))
    return sorted(comparisons, key=lambda comparison: (-len(comparison.sizes), comparison.title))


def compare_loops(loops: Iterable[Loop]) -> list[LoopComparison]:
    """Group the loops that a study has evaluated."""

    def get_conditions(loop: Loop) -> dict[str, Any]:
        buffer, options = format_buffer(loop.settings), loop.options or "default"
        return {"trained with": buffer, "then": loop.steps, "options": options}

    comparisons = []
    evaluated = (loop for loop in loops if loop.frozen_scores)
    for task, variant, members in group_by_recipe(evaluated, get_conditions):
        groups = group_by_seed(members, lambda loop: compute_mean(loop.scores))
        random_score = compute_pooled_mean(loop.random_scores for loop in members)
        scale = create_scale(task, random_score, [group.score.mean for group in groups])
        comparisons.append(LoopComparison(task, variant, groups, scale))
    return comparisons


def compare_timings(timings: Iterable[Timing]) -> list[TimingComparison]:
    """Group timed cells."""

    def get_conditions(timing: Timing) -> dict[str, Any]:
        settings = timing.settings
        return {"on": timing.host, "buffer": format_buffer(settings), "in": settings.storage}

    return [
        TimingComparison(task, variant, group_by_seed(members, lambda t: t.steps_per_second))
        for task, variant, members in group_by_recipe(timings, get_conditions)
    ]
