"""Whether models learned enough for a comparison between them to count as evidence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from edgeq.envs.base import Task
from edgeq.experiments.reports.intervals import compute_mean, estimate_mean, get_score_format

SCORE_MARGIN = 0.1  # a difference below this fraction of the gain over random play counts as none

# Mnih et al., "Human-level control through deep reinforcement learning", Extended Data Table 2.
# fmt: off
_DQN_SCORES = {
    "Alien": 3069, "Amidar": 739.5, "Assault": 3359, "Asterix": 6012, "Asteroids": 1629,
    "Atlantis": 85641, "BankHeist": 429.7, "BattleZone": 26300, "BeamRider": 6846, "Bowling": 42.4,
    "Boxing": 71.8, "Breakout": 401.2, "Centipede": 8309, "ChopperCommand": 6687,
    "CrazyClimber": 114103, "DemonAttack": 9711, "DoubleDunk": -18.1, "Enduro": 301.8,
    "FishingDerby": -0.8, "Freeway": 30.3, "Frostbite": 328.3, "Gopher": 8520, "Gravitar": 306.7,
    "Hero": 19950, "IceHockey": -1.6, "Jamesbond": 576.7, "Kangaroo": 6740, "Krull": 3805,
    "KungFuMaster": 23270, "MontezumaRevenge": 0, "MsPacman": 2311, "NameThisGame": 7257,
    "Pong": 18.9, "PrivateEye": 1788, "Qbert": 10596, "Riverraid": 8316, "RoadRunner": 18257,
    "Robotank": 51.6, "Seaquest": 5286, "SpaceInvaders": 1976, "StarGunner": 57997, "Tennis": -2.5,
    "TimePilot": 5947, "Tutankham": 186.7, "UpNDown": 8456, "Venture": 380, "VideoPinball": 42684,
    "WizardOfWor": 3393, "Zaxxon": 4977,
}
# fmt: on


@dataclass(frozen=True)
class ScoreScale:
    """The range of a task's scores.

    Attributes:
        random: The mean score of a random policy, if it is known.
        reference: The best score that is known to be reachable, if any.
        source: Whose score `reference` is.
    """

    random: float | None = None
    reference: float | None = None
    source: str = ""

    def check_learning(self, *samples: Sequence[float]) -> str | None:
        """Return a caveat unless one of `samples` is clearly above random play.

        It must beat random play significantly, and its mean must do so by `SCORE_MARGIN` of the
        reference's gain. Below that, a lead shows which model starts sooner, not which ends better.
        """
        if caveat := check_baseline(self.random, *samples):
            return caveat
        if self.random is None or self.reference is None:
            return None
        threshold = self.random + SCORE_MARGIN * max(0, self.reference - self.random)
        if max(map(compute_mean, samples)) >= threshold:
            return None
        return (
            f"barely learned: below {threshold:{get_score_format(threshold)}}, which is "
            f"{SCORE_MARGIN:.0%} of the way from random play to {self.source}'s "
            f"{self.reference:{get_score_format(self.reference)}}"
        )


def create_scale(task: Task, random: float | None, scores: Sequence[float]) -> ScoreScale:
    """Return the scale from `random` to the best of `scores` and any published score for `task`."""
    references = [(score, "the best model") for score in scores]
    game = re.sub(r"^(ale_py:)?(ALE/)?|(NoFrameskip)?-v\d+$", "", task.env)
    if game in _DQN_SCORES:
        references.append((_DQN_SCORES[game], "the 2015 DQN"))
    return ScoreScale(random, *max(references)) if references else ScoreScale(random)


def check_baseline(
    baseline: float | None, *samples: Sequence[float], name: str = "random play"
) -> str | None:
    """Return a caveat if no sample is significantly above `baseline`, the score of `name`.

    Equal scores are no evidence if nothing was learned. Too few seeds have a caveat of their own.
    """
    if baseline is None:
        return f"no score of {name} to compare with"
    lower_limits = (estimate_mean(sample).low for sample in samples)
    is_above = any(limit is None or limit > baseline for limit in lower_limits)
    return None if is_above else f"not shown to beat {name}"
