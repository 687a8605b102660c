"""Q-learning from stored experience alone."""

from edgeq.envs.base import Envs
from edgeq.training import rounds
from edgeq.training.methods import RoundBasedMethod
from edgeq.training.run_state import Round


class OfflineQLearning(RoundBasedMethod):
    """Conservative Q-learning. No episode is played, so the last round's weights are the policy."""

    needs_envs = False

    def create_evaluator(self, envs: Envs | None) -> rounds.RoundEvaluator:
        """Give the rounds no merit."""
        return lambda _: Round(None)
