"""The decision rules of a trial, which compares a candidate's blocks with the incumbent's."""

from collections.abc import Sequence
from enum import Enum, auto

from edgeq.online.scoring import Block, compare_episode_returns, compare_scores

TRIAL_BLOCKS = 10
DEPLOYMENT_BLOCKS = 20
_MIN_ROLLBACK_BLOCKS = 2
_MAX_PROMISING_BLOCKS = 40  # or a gain too small to prove would keep candidates acting

# In standard errors. benchmarks/promotion.py measures the error rates that they give.
_ROLLBACK_Z, _DEPLOYMENT_ROLLBACK_Z = -2.5, -4.0
_SIGNIFICANT_Z, _PROMISING_Z, _AHEAD_Z = 3.5, 1.5, 0.5
_SMALL_SAMPLE_Z = 30  # divided by the block count and added, since few blocks give a poor variance
_EPISODE_VETO_Z = -0.5
_DEPLOYMENT_FINAL_Z = -2.0


class TrialResult(Enum):
    """How a trial ended, from best to worst."""

    BETTER = auto()  # significantly; the candidate is promoted
    ACCEPTED = auto()  # promoted under a weaker rule
    PROMISING = auto()  # another trial follows soon
    INCONCLUSIVE = auto()
    WORSE = auto()

    @property
    def is_promotion(self) -> bool:
        """Whether the candidate replaces the incumbent."""
        return self in (TrialResult.BETTER, TrialResult.ACCEPTED)


def judge_candidate(
    blocks: Sequence[Block],
    earlier: Sequence[Block],
    incumbent: Sequence[Block],
    *,
    needs_significance: bool,
) -> TrialResult | None:
    """Return the result of a trial, or None if it continues.

    Args:
        blocks: The candidate's blocks so far.
        earlier: Those of earlier trials of the same learner or policy, which are pooled with them.
        incumbent: The incumbent's blocks under the current conditions.
        needs_significance: Whether being ahead is too little for a promotion.
    """
    if _is_behind(blocks, incumbent, _ROLLBACK_Z):
        return TrialResult.WORSE
    if len(blocks) < TRIAL_BLOCKS:
        return None
    pooled = [*earlier, *blocks]
    if compare_episode_returns(pooled, incumbent) < _EPISODE_VETO_Z:
        return TrialResult.INCONCLUSIVE
    pooled_z = compare_scores(pooled, incumbent)
    # The trend of an improving learner counts as variance in its whole pool.
    is_significant = any(
        _is_significant(each, incumbent) for each in (pooled, pooled[-2 * TRIAL_BLOCKS :])
    )
    if min(pooled_z, compare_scores(blocks, incumbent)) > _AHEAD_Z:
        # One trial alone cannot tell a better policy from a change of conditions as it began.
        if is_significant and (earlier or not needs_significance):
            return TrialResult.BETTER
        if not needs_significance:
            return TrialResult.ACCEPTED
    is_promising = pooled_z > _PROMISING_Z and len(pooled) < _MAX_PROMISING_BLOCKS
    return TrialResult.PROMISING if is_promising else TrialResult.INCONCLUSIVE


def judge_retest(
    blocks: Sequence[Block], earlier: Sequence[Block], incumbent: Sequence[Block]
) -> TrialResult | None:
    """Like `judge_candidate`, for the base policy, which needs less evidence to return.

    Only the incumbent's latest blocks count, since a shift may have ended undetected.
    """
    recent = incumbent[-2 * TRIAL_BLOCKS :]
    result = judge_candidate(blocks, earlier, recent, needs_significance=True)
    return TrialResult.ACCEPTED if result is TrialResult.PROMISING else result


def judge_deployment(blocks: Sequence[Block], incumbent: Sequence[Block]) -> TrialResult | None:
    """Like `judge_candidate`, for a model that the user chose: only a worse one fails."""
    if _is_behind(blocks, incumbent, _DEPLOYMENT_ROLLBACK_Z - _SMALL_SAMPLE_Z / len(incumbent)):
        return TrialResult.WORSE
    if len(blocks) < DEPLOYMENT_BLOCKS:
        return None
    z_score = min(compare_scores(blocks, incumbent), compare_episode_returns(blocks, incumbent))
    return TrialResult.WORSE if z_score < _DEPLOYMENT_FINAL_Z else TrialResult.ACCEPTED


def _is_significant(blocks: Sequence[Block], incumbent: Sequence[Block]) -> bool:
    threshold = _SIGNIFICANT_Z + _SMALL_SAMPLE_Z / min(len(blocks), len(incumbent))
    return compare_scores(blocks, incumbent) > threshold


def _is_behind(blocks: Sequence[Block], incumbent: Sequence[Block], z_score: float) -> bool:
    """An erratic candidate must not hide behind its own variance, so it is not used."""
    return (
        len(blocks) >= _MIN_ROLLBACK_BLOCKS
        and compare_scores(blocks, incumbent, is_conservative=False) < z_score
    )
