"""Sets of models that derive from the same demonstrations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from edgeq.envs.base import Task
from edgeq.experiments.reports import formatting
from edgeq.experiments.reports.comparisons import describe_evaluation
from edgeq.experiments.reports.grouping import group_by, group_by_recipe, group_by_task
from edgeq.experiments.reports.intervals import compute_mean, compute_pooled_mean
from edgeq.experiments.reports.learning import ScoreScale
from edgeq.experiments.results.records import Run
from edgeq.rl.episodes import DemoSummary

_IMITATION_NAMES = {"bc": "BC", "dagger": "DAgger"}
_PLAYER_ORDER = {"bc": 1, "dagger": 2, "random": 3}  # the original demonstrations are 0


@dataclass(eq=False)
class ModelResult:
    """The runs of one model.

    Attributes:
        method: The `method` setting.
        player: The policy that produced its initial data, such as `human` or `random`.
        variant: The settings that distinguish it from other models with this method.
        runs: One run for each seed.
    """

    method: str
    player: str
    variant: str
    runs: list[Run]

    @property
    def is_q_network(self) -> bool:
        """Whether it learned values, and not by imitation."""
        return self.method not in _IMITATION_NAMES

    @property
    def label(self) -> str:
        """Its legend entry. A Q-network is named for its initial data."""
        source = self.player if self.is_q_network else self.method
        return ", ".join(filter(None, [_IMITATION_NAMES.get(source, source), self.variant]))

    @property
    def name(self) -> str:
        """Its name in tables, such as `BC` or `Q from BC`."""
        return f"Q from {self.label}" if self.is_q_network else self.label

    @property
    def scores(self) -> list[float]:
        """The mean score of each evaluated seed."""
        return [run.mean_score for run in self.runs if run.mean_score is not None]

    @property
    def mean_score(self) -> float:
        """The mean of `scores`."""
        return compute_mean(self.scores)

    @property
    def update_count(self) -> float:
        """The mean number of updates in a run."""
        return compute_mean(run.updates or 0 for run in self.runs)


class WarmStartComparison:
    """The models that derive from one set of demonstrations, and the baselines for them.

    Args:
        task: The environment and protocol of all `runs`.
        inputs: Labels for the inputs that distinguish `runs` from others of their environment.
        demos: The original demonstrations, if there were any.
        runs: Finished runs.

    Attributes:
        models: Imitation first, then Q-networks by recipe and initial data.
        scored_models: Those that were evaluated.
        variant: Labels for its inputs and its demonstrations.
        scale: The scores of a random policy and of the best known one. `Analysis` sets it.
        constant_score: The mean score of the best constant action, if it was measured.
        expert_score: Likewise, of DAgger's expert.
    """

    def __init__(
        self, task: Task, inputs: list[str], demos: DemoSummary | None, runs: list[Run]
    ) -> None:
        self.task, self.demos = task, demos
        self.models = sorted(
            _group_by_model(runs),
            key=lambda m: (m.is_q_network, m.method, m.variant, _PLAYER_ORDER.get(m.player, 0)),
        )
        self.scored_models = [model for model in self.models if model.scores]
        self._runs = [run for model in self.models for run in model.runs]
        self.scale = ScoreScale()
        self.constant_score = compute_pooled_mean(run.held_scores for run in self._runs)
        self.expert_score = compute_pooled_mean(run.expert_scores for run in self._runs)
        source = [f"{demos.episodes:,} {demos.player} episodes"] if demos else []
        self.variant = inputs + source
        self.title = formatting.format_title(
            task, *["full frames"] * task.full_frames, *self.variant
        )

    def describe(self, *, training: bool = False) -> str:
        """Return how the scores were measured, or with `training` the learning curves."""
        episodes = "training" if training else describe_evaluation(self._runs)
        seeds = formatting.format_seed_counts(*(len(model.runs) for model in self.models))
        hosts = formatting.join_unique(run.host for run in self._runs)
        return f"{self.task}; {episodes}; {seeds}; on {hosts}."


def compare_warm_starts(runs: Iterable[Run]) -> list[WarmStartComparison]:
    """Group the finished runs that used demonstrations, or a method other than DQN."""
    eligible = (run for run in runs if run.is_warm_start and run.is_finished)
    comparisons = [
        WarmStartComparison(task, inputs, demos, members)
        for task, inputs, task_runs in group_by_task(eligible)
        for demos, members in group_by(task_runs, lambda run: run.basis or run.demos).items()
    ]
    return sorted(comparisons, key=lambda c: (str(c.task), c.demos.episodes if c.demos else 0))


def _group_by_model(runs: list[Run]) -> Iterator[ModelResult]:
    for method, method_runs in group_by(runs, lambda run: run.settings.method).items():
        for _, variant, members in group_by_recipe(method_runs, _get_conditions):
            players = group_by(members, lambda run: run.demos.player if run.demos else "nothing")
            for player, player_runs in players.items():
                teachers = group_by(player_runs, lambda run: run.teaching)
                for checksum, model_runs in teachers.items():
                    labels = variant + [f"teaching {checksum}"] * (len(teachers) > 1)
                    seeds = {run.seed: run for run in model_runs}
                    yield ModelResult(method, player, ", ".join(labels), list(seeds.values()))


def _get_conditions(run: Run) -> dict[str, str]:
    settings = run.settings
    return {
        "state": formatting.format_state(settings),
        "buffer": formatting.format_buffer(settings),
    }
