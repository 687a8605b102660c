"""Selects the policy that acts: the incumbent, or a candidate on trial."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from edgeq.envs.base import Step
from edgeq.inference.session import QFunction
from edgeq.online.scheduler import Origin, TrialScheduler, TrialState
from edgeq.online.scoring import BlockScorer
from edgeq.online.trial import TrialResult
from edgeq.rl.acting import QValues, State
from edgeq.storage.model import Model
from edgeq.utils.arrays import Array, NamedArrays
from edgeq.utils.deserialize import Count
from edgeq.utils.errors import EdgeqError


class Candidate(NamedTuple):
    """A policy that can act. It is never modified after start-up, so both threads may hold it.

    Attributes:
        q_function: The policy.
        window: The frames in its state.
        origin: Where it comes from.
        arrays: `weights/...` and `calibration/...`, from which it can be rebuilt. The base policy
            needs none, so it holds those that the learner is reset to: at first its own weights,
            and after a retest those of the policy that it replaced.
    """

    q_function: QValues
    window: int
    origin: Origin
    arrays: NamedArrays

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the policy of `model`, as a base policy without arrays."""
        return cls(QFunction(model.get_policy_graph()), model.settings.window, Origin.BASE, {})

    @property
    def is_base(self) -> bool:
        """Whether it is the policy of the loop's bundle."""
        return self.origin is Origin.BASE


@dataclass
class SwapCounts:
    """The outcomes of trials since the loop first started. `Status.swaps` describes them."""

    kept: Count = 0
    rolled_back: Count = 0
    screened_out: Count = 0
    losing_streak: Count = 0
    base_retests: Count = 0
    base_restored: Count = 0
    trial_steps: Count = 0


class PolicySelector:
    """Runs trials on the control thread, where a swap is one assignment.

    The base policy is never dropped. Once replaced it is retested, which undoes a promotion by
    chance and restores it when the old conditions return.

    Args:
        base_policy: The policy of the loop's bundle.
        action_mask: Added to the Q-values: shape (actions,), -inf where forbidden and else 0.

    Attributes:
        deployed: A deployed model whose trial has not begun, or has not been concluded on disk.
        deployment_result: The result of its trial. If that is a promotion, it goes on acting.
    """

    def __init__(self, base_policy: Candidate, action_mask: Array) -> None:
        self.action_mask, self.swaps, self._scorer = action_mask, SwapCounts(), BlockScorer()
        self.scheduler = TrialScheduler(TrialState())
        self.base_policy = self.incumbent = base_policy
        self.candidate: Candidate | None = None
        self.deployed: Candidate | None = None
        self.deployment_result: TrialResult | None = None
        self._recent_loss_count = 0

    @property
    def needs_candidate(self) -> bool:
        """Whether a trial of the learner's weights is due."""
        return self.deployed is None and self._is_due(Origin.LEARNER)

    @property
    def window(self) -> int:
        """The most frames that any of its policies takes."""
        return max(self.incumbent.window, self.deployed.window if self.deployed else 0)

    def start_trial(self, candidate: Candidate) -> None:
        """Let `candidate` act until it is promoted or rolled back."""
        self.candidate = candidate
        self.scheduler.begin_trial(candidate.origin, is_against_base=self.incumbent.is_base)
        self._scorer.restart_block()

    def consider(self, candidate: Candidate, *, has_passed: bool) -> None:
        """Start a trial of the learner's `candidate`, or back off if it failed its screening."""
        if not self.needs_candidate:  # another trial began while it was built
            return
        self.start_trial(candidate)
        if not has_passed:
            self.candidate = None
            self.scheduler.end_trial(TrialResult.WORSE)
            self.swaps.screened_out += 1
            self._count_loss(True)

    def pop_losses(self, count: int) -> bool:
        """Return whether `count` learned candidates in a row have lost since it last was true."""
        if has_lost := self._recent_loss_count >= count:
            self._recent_loss_count = 0
        return has_lost

    def set_incumbent(self, learned: Candidate | None) -> None:
        """Make `learned` the incumbent. With None, the base policy remains."""
        if learned is not None:
            # Free the weights that the base policy held for the learner's reset.
            self.incumbent, self.base_policy = learned, self.base_policy._replace(arrays={})

    def set_deployed(self, deployed: Candidate | None) -> None:
        """Abandon any trial, and test `deployed` next. With None, the incumbent acts."""
        if self.deployment_result and self.deployment_result.is_promotion:
            self.scheduler.state = TrialState()  # it holds the blocks of the withdrawn model
        self.deployed, self.deployment_result = deployed, None
        self.candidate = self.scheduler.origin = None
        self._scorer.restart_block()

    def replace_model(self, base_policy: Candidate, learned: Candidate | None) -> None:
        """Drop every policy of the previous model, after a deployment or a rollback."""
        if not (self.deployment_result and self.deployment_result.is_promotion):
            self.scheduler.state = TrialState()
        self.deployment_result, self.scheduler.stable_blocks = None, 0
        self._count_loss(False)
        self.set_deployed(None)
        self.base_policy = self.incumbent = base_policy
        self.set_incumbent(learned)

    def observe(self, step: Step) -> None:
        """Credit the reward of `step` to the acting policy, which may end a trial or start one."""
        if step.first[0] or self.deployment_result:
            return
        self.swaps.trial_steps += self.candidate is not None
        outcome = float(step.rewards[0]), bool(step.terminal[0]), bool(step.last[0])
        if (block := self._scorer.add_step(*outcome)) and (
            result := self.scheduler.add_block(block)
        ):
            self._apply_result(result)
        elif self.deployed is not None:
            if self._is_due(Origin.DEPLOYMENT):
                self.start_trial(self.deployed)
        elif not self.incumbent.is_base and self._is_due(Origin.BASE):
            self.start_trial(self.base_policy._replace(arrays=self.incumbent.arrays))

    def compute_q_values(self, state: State) -> Array:
        """Return masked Q-values, of shape (1, actions), for a `state` of `window` frames or more.

        A candidate whose Q-values are not finite is rolled back, and the incumbent answers.

        Raises:
            EdgeqError: The incumbent's Q-values are not finite.
        """
        policy = self.candidate or self.incumbent
        q_values = policy.q_function(state.select_newest(policy.window))
        if np.isfinite(q_values).all():
            masked: Array = q_values + self.action_mask
            return masked
        if self.candidate is None:
            raise EdgeqError("the policy's Q-values are not finite; check it with `edgeq doctor`")
        self.scheduler.end_trial(TrialResult.WORSE)
        self._scorer.restart_block()
        self._apply_result(TrialResult.WORSE)
        return self.compute_q_values(state)

    def close(self) -> None:
        """Free the policies."""
        self.candidate = self.deployed = None
        del self.base_policy, self.incumbent

    def _is_due(self, origin: Origin) -> bool:
        """After a restart, a trial in the scorer's warm-up would act without being judged."""
        return self._scorer.is_warm and self.scheduler.is_due(origin)

    def _apply_result(self, result: TrialResult) -> None:
        candidate, self.candidate, swaps = self.candidate, None, self.swaps
        assert candidate is not None
        if candidate.origin is Origin.DEPLOYMENT:
            self.deployment_result = result
            self.candidate = candidate if result.is_promotion else None
            return
        if candidate.is_base:
            swaps.base_retests += 1
            swaps.base_restored += result.is_promotion
            self.incumbent = candidate if result.is_promotion else self.incumbent
            return
        swaps.kept += result.is_promotion
        swaps.rolled_back += not result.is_promotion
        self._count_loss(result is TrialResult.WORSE)
        self.set_incumbent(candidate if result.is_promotion else None)

    def _count_loss(self, has_lost: bool) -> None:
        self.swaps.losing_streak = self.swaps.losing_streak + 1 if has_lost else 0
        self._recent_loss_count = self._recent_loss_count + 1 if has_lost else 0
