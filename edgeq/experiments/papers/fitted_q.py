"""Fitted Q-iteration, as in Bhardwaj and Chen's DINK."""

from edgeq.envs.base import Envs
from edgeq.training import rounds
from edgeq.training.methods import RoundBasedMethod


class FittedQIteration(RoundBasedMethod):
    """Each round fits the previous round's targets, and its episodes may then join the data."""

    def create_evaluator(self, envs: Envs | None) -> rounds.RoundEvaluator:
        """Score each round on episodes in `envs`."""
        assert envs is not None
        return rounds.create_episode_evaluator(envs, None)
