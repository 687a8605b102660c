"""When trials run: exponential backoff, pooled evidence, and a restart when rewards change."""

from dataclasses import dataclass, field
from enum import Enum, auto

from edgeq.online.scoring import Block, compare_scores, compute_relative_gain
from edgeq.online.trial import TrialResult, judge_candidate, judge_deployment, judge_retest
from edgeq.utils.deserialize import Count, Finite

BASELINE_BLOCKS = 10  # the incumbent acts this long before a trial, unless the loop is adapting
HISTORY_BLOCKS = 200  # the most that are kept, of the incumbent and of each pool
ADAPTING_BLOCKS = 750
# A learner recovers much faster from its own steps, so the incumbent then gets few: these between
# two trials, once it has the blocks that a significant result needs.
_ADAPTING_INTERVAL_BLOCKS, _SIGNIFICANCE_BLOCKS = 3, 30
_ADAPTING_GAIN = 0.1  # a smaller one is fine-tuning, and no sign of a shift
_FINE_TUNED_BLOCKS = 160  # until the next trial after that, since little is left to gain
_CHANGE_WINDOWS = (10, 30, 60)  # blocks: for a large change soon, and a smaller one later
_CHANGE_PERIOD_BLOCKS = 5
_CHANGE_Z = 5.0
# A retest is cheap, so it follows a less certain fall too, and is regular while the loop adapts.
_RETEST_Z, _RETEST_BLOCKS = -3.0, 60
_SHORTFALL_Z, _SHORTFALL_FRACTION = 3.0, 0.5  # values are rarely twice the true returns
_SHORTFALL_BLOCKS = 100


class Origin(Enum):
    """Where a candidate comes from."""

    LEARNER = auto()
    BASE = auto()  # the loop's own bundle, retested after it was replaced
    DEPLOYMENT = auto()


# Blocks between trials. A failed retest is a policy that no longer works.
_INTERVAL_RANGES = {Origin.LEARNER: (BASELINE_BLOCKS, 320), Origin.BASE: (40, 1280)}


@dataclass
class Backoff:
    """The trials of one origin.

    Attributes:
        interval: The blocks between them, which doubles after a failure.
        remaining: The blocks until the next one.
        pool: The blocks of the latest ones, for as long as their mean is ahead of the incumbent's.
    """

    interval: Count = 0
    remaining: Count = 0
    pool: list[Block] = field(default_factory=list)


@dataclass
class TrialState:
    """All that a scheduler keeps across a restart.

    Attributes:
        incumbent: The incumbent's blocks under the current conditions.
        learner: The backoff of learned candidates.
        base: The backoff of the base policy's retests.
        adapting_blocks: The blocks until the loop is stable again. Until then, only a candidate
            that is worse backs off, and learned weights yield to any that are ahead.
        expected_score: From `estimate_score`, until the incumbent's first blocks are compared with
            it. That reveals a shift that was there from the start.
    """

    incumbent: list[Block] = field(default_factory=list)
    learner: Backoff = field(default_factory=Backoff)
    base: Backoff = field(default_factory=Backoff)
    adapting_blocks: Count = 0
    expected_score: Finite | None = None


class TrialScheduler:
    """Credits blocks to the incumbent or to a candidate, and says when a trial is due.

    Args:
        state: Updated in place.

    Attributes:
        origin: That of the candidate on trial, or None.
        stable_blocks: Blocks since the start, or since the incumbent's rewards fell significantly.
    """

    def __init__(self, state: TrialState) -> None:
        self.state, self.stable_blocks = state, 0
        self.origin: Origin | None = None
        self._blocks: list[Block] = []
        self._needs_significance, self._unchecked_count = True, 0

    @property
    def is_adapting(self) -> bool:
        """Whether the loop is recovering from a shift."""
        return self.state.adapting_blocks > 0

    def is_due(self, origin: Origin) -> bool:
        """Return whether a trial of a candidate from `origin` may begin."""
        if self.origin is not None or len(self.state.incumbent) < BASELINE_BLOCKS:
            return False
        return origin is Origin.DEPLOYMENT or self._get_backoff(origin).remaining == 0

    def begin_trial(self, origin: Origin, *, is_against_base: bool) -> None:
        """Credit the following blocks to a candidate from `origin`, abandoning any other."""
        self.origin, self._blocks = origin, []
        # Repeated tests would otherwise replace a proven policy with a worse one by chance.
        involves_base = is_against_base or origin is Origin.BASE
        self._needs_significance = involves_base or not self.is_adapting

    def add_block(self, block: Block) -> TrialResult | None:
        """Record `block`, and return the result if it ends a trial."""
        state = self.state
        self.stable_blocks += 1
        state.adapting_blocks = max(0, state.adapting_blocks - 1)
        if self.origin is None:
            self._add_incumbent_block(block)
            return None
        self._blocks.append(block)
        if self.origin is Origin.LEARNER:  # which take most blocks while the loop adapts
            state.base.remaining = max(0, state.base.remaining - 1)
        if self.origin is Origin.DEPLOYMENT:
            result = judge_deployment(self._blocks, state.incumbent)
        elif self.origin is Origin.BASE:
            result = judge_retest(self._blocks, state.base.pool, state.incumbent)
        else:
            pool = state.learner.pool
            result = judge_candidate(
                self._blocks, pool, state.incumbent, needs_significance=self._needs_significance
            )
        if result is not None:
            self.end_trial(result)
        return result

    def end_trial(self, result: TrialResult) -> None:
        """Schedule the next trial. A promoted candidate's blocks become the incumbent's."""
        state, origin, self.origin = self.state, self.origin, None
        if result.is_promotion:
            state.learner = Backoff()
            if origin is not Origin.LEARNER:
                state.base, state.adapting_blocks = Backoff(), 0
            elif result is TrialResult.BETTER and (
                compute_relative_gain(self._blocks, state.incumbent) > _ADAPTING_GAIN
            ):
                state.adapting_blocks = ADAPTING_BLOCKS
            elif not self.is_adapting:
                for backoff in (state.learner, state.base):
                    backoff.interval = backoff.remaining = max(backoff.interval, _FINE_TUNED_BLOCKS)
            state.incumbent, state.base.pool = self._blocks, []
        elif origin in _INTERVAL_RANGES:
            self._back_off(origin, result)
        has_baseline = not self._needs_significance or len(state.incumbent) >= _SIGNIFICANCE_BLOCKS
        is_brief = self.is_adapting and has_baseline
        interval = _ADAPTING_INTERVAL_BLOCKS if is_brief else BASELINE_BLOCKS
        for backoff in (state.learner, state.base):
            backoff.remaining = max(backoff.remaining, interval)

    def _get_backoff(self, origin: Origin) -> Backoff:
        return self.state.base if origin is Origin.BASE else self.state.learner

    def _back_off(self, origin: Origin, result: TrialResult) -> None:
        backoff, (shortest, longest) = self._get_backoff(origin), _INTERVAL_RANGES[origin]
        pool = [*backoff.pool, *self._blocks][-HISTORY_BLOCKS:]
        is_ahead = (
            result is not TrialResult.WORSE and compare_scores(pool, self.state.incumbent) > 0
        )
        backoff.pool = pool if is_ahead else []  # the learner may be better by its next trial
        if origin is Origin.BASE and self.is_adapting:
            longest = _RETEST_BLOCKS  # a weak incumbent's rewards would hide the end of the shift
        if origin is Origin.LEARNER and self.is_adapting and result is not TrialResult.WORSE:
            backoff.interval = shortest
        elif result is not TrialResult.PROMISING:
            backoff.interval = backoff.remaining = min(2 * max(backoff.interval, shortest), longest)

    def _add_incumbent_block(self, block: Block) -> None:
        state = self.state
        state.incumbent = [*state.incumbent[1 - HISTORY_BLOCKS :], block]
        for backoff in (state.learner, state.base):
            backoff.remaining = max(0, backoff.remaining - 1)
        self._detect_shortfall()
        self._unchecked_count += 1
        if self._unchecked_count == _CHANGE_PERIOD_BLOCKS:
            self._unchecked_count = 0
            self._detect_change()

    def _detect_shortfall(self) -> None:
        """Test again with each block, since noisy rewards need more than the first few."""
        state, block_count = self.state, len(self.state.incumbent)
        if state.expected_score is None or block_count < BASELINE_BLOCKS:
            return
        lowest = state.expected_score - _SHORTFALL_FRACTION * abs(state.expected_score)
        if compare_scores(state.incumbent, [Block(lowest, 0, 0)] * HISTORY_BLOCKS) < -_SHORTFALL_Z:
            state.adapting_blocks, state.expected_score = ADAPTING_BLOCKS, None
            state.learner.interval = state.learner.remaining = 0
        elif block_count >= _SHORTFALL_BLOCKS:
            state.expected_score = None

    def _detect_change(self) -> None:
        state = self.state
        for window in _CHANGE_WINDOWS:
            older, recent = state.incumbent[:-window], state.incumbent[-window:]
            z = compare_scores(recent, older) if len(older) >= BASELINE_BLOCKS else 0
            if z < _RETEST_Z and state.base.interval - state.base.remaining >= _RETEST_BLOCKS:
                state.base.remaining = 0
            if abs(z) > _CHANGE_Z:
                state.incumbent = recent[window // 2 :]  # the change may be inside the window
                state.learner, state.base = Backoff(), Backoff()
                if z < 0:
                    state.adapting_blocks, self.stable_blocks = ADAPTING_BLOCKS, 0
                return
