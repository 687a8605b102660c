"""Trials and their schedule, step by step on simulated rewards."""

import itertools

import msgspec
import numpy as np
import pytest

from edgeq.envs.base import Step
from edgeq.online.deadlines import DeadlineStats
from edgeq.online.options import LoopOptions
from edgeq.online.scheduler import Origin, TrialState
from edgeq.online.scoring import Block
from edgeq.online.selector import Candidate, PolicySelector
from edgeq.online.trial import TrialResult, judge_candidate, judge_retest

BASE = Candidate(None, 1, Origin.BASE, {})


class Loop:
    """A selector whose learner has a new candidate whenever one is due."""

    def __init__(self, seed=0):
        self.selector, self.rng = PolicySelector(BASE, np.zeros(1)), np.random.default_rng(seed)
        self.swaps, self.episode_steps = self.selector.swaps, 0

    def run(self, steps, base, learned, deployed=None):
        """Return the origin of each step's policy, and whether it was on trial.

        A policy maps the generator and the episode's step count to (reward, terminal).
        """
        selector, actors = self.selector, []
        policies = {Origin.BASE: base, Origin.LEARNER: learned, Origin.DEPLOYMENT: deployed}
        for _ in range(steps):
            if selector.needs_candidate:
                selector.consider(Candidate(None, 1, Origin.LEARNER, {}), has_passed=True)
            origin = (selector.candidate or selector.incumbent).origin
            actors.append((origin, selector.candidate is not None))
            self.episode_steps += 1
            reward, terminal = policies[origin](self.rng, self.episode_steps)
            self.episode_steps *= not terminal
            selector.observe(Step(None, [reward], [False], [terminal], [terminal]))
        return actors


def make_noisy(mean):
    return lambda rng, _: (rng.normal(mean), False)


def make_constant(reward):
    return lambda *_: (reward, False)


def make_episodic(mean_steps, reward=1.0):
    return lambda rng, _: (reward, rng.random() < 1 / mean_steps)


def get_periods(actors, *, on_trial):
    """Return the length of each trial, or of each period between two."""
    groups = itertools.groupby(is_trial for _, is_trial in actors)
    return [len(list(steps)) for is_trial, steps in groups if is_trial == on_trial]


@pytest.mark.parametrize("seed", range(3))
def test_a_worse_candidate_acts_for_200_steps_and_a_better_one_wins_its_second_trial(seed):
    actors = Loop(seed).run(4000, make_noisy(1), make_noisy(0))
    assert get_periods(actors, on_trial=True) == [200, 200]
    loop = Loop(seed)
    assert get_periods(loop.run(4400, make_noisy(1), make_noisy(2)), on_trial=True) == [1000, 1000]
    assert (loop.swaps.kept, loop.selector.incumbent.origin) == (1, Origin.LEARNER)


@pytest.mark.parametrize("reward", [0, 1, -1])
def test_failing_trials_back_off_and_no_evidence_promotes_nothing(reward):
    loop = Loop()
    actors = loop.run(100_000, make_constant(reward), make_constant(reward))
    waits = get_periods(actors, on_trial=False)[:-1]
    assert waits == [1300, 2000, 4000, 8000, 16_000, 32_000]
    assert (loop.swaps.kept, loop.swaps.rolled_back, loop.swaps.trial_steps) == (0, 6, 6000)


def test_no_evidence_promotes_nothing_against_learned_weights_either():
    loop = Loop()
    loop.run(4400, make_constant(-1), make_constant(0))
    incumbent = loop.selector.incumbent
    assert loop.selector.scheduler.state.adapting_blocks
    loop.selector.scheduler.state.incumbent.clear()  # its trace still held the base's penalties
    loop.run(10_000, make_constant(-1), make_constant(0))
    assert loop.swaps.rolled_back >= 4
    assert (loop.swaps.kept, loop.selector.incumbent) == (1, incumbent)


def test_one_lucky_reward_in_each_trial_promotes_nothing():
    loop, counter = Loop(), itertools.count()
    loop.run(20_000, make_constant(0), lambda *_: (1e6 * (next(counter) % 1000 == 500), False))
    assert loop.swaps.rolled_back >= 3
    assert loop.swaps.kept == 0


def test_evidence_too_weak_for_two_trials_is_pooled_over_more():
    loop = Loop()
    actors = loop.run(30_000, make_noisy(1), make_noisy(1.09))
    promotion_step = actors.index((Origin.LEARNER, False))
    assert len(get_periods(actors[:promotion_step], on_trial=True)) > 2


def test_a_learner_that_improves_late_is_not_held_back_by_its_earlier_trials():
    rng = np.random.default_rng(0)
    incumbent, early, late = (
        [Block(score, score, 0) for score in rng.normal(mean, 5, count)]
        for mean, count in ((6, 90), (7, 100), (65, 20))
    )
    result = judge_candidate(late[10:], early + late[:10], incumbent, needs_significance=True)
    assert result is TrialResult.BETTER


def test_a_small_gain_on_a_large_offset_is_promoted_and_starts_no_adaptation():
    actors = (loop := Loop()).run(30_000, make_noisy(100), make_noisy(102))
    assert (loop.swaps.kept, loop.selector.scheduler.state.adapting_blocks) == (1, 0)
    promotion_step = actors.index((Origin.LEARNER, False))
    assert get_periods(actors[promotion_step:], on_trial=False)[0] == 16_000


def test_a_gain_too_small_to_prove_backs_off():
    loop = Loop()
    loop.run(100_000, make_constant(1), make_constant(1.003))
    assert (loop.swaps.kept, loop.swaps.trial_steps <= 10_000) == (0, True)


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        pytest.param(make_episodic(20), make_episodic(200), id="survival"),
        pytest.param(make_episodic(60, -1.0), make_episodic(20, -1.0), id="a cost for each step"),
    ],
)
def test_episode_length_decides_when_the_reward_per_step_is_equal(worse, better):
    for base, learned, expected in ((worse, better, Origin.LEARNER), (better, worse, Origin.BASE)):
        (loop := Loop()).run(20_000, base, learned)
        assert loop.selector.incumbent.origin is expected


def make_timed(reward_step, reward):
    return lambda _, step: (reward * (step == reward_step), step == 20)


@pytest.mark.parametrize(
    ("base", "learned"),
    [
        pytest.param(
            lambda _, step: (1.0, step >= 1000),
            lambda _, step: (2.0, step >= 250),
            id="faster, but it crashes sooner",
        ),
        pytest.param(make_timed(2, 1.0), make_timed(19, 0.5), id="a smaller reward, later"),
    ],
)
def test_a_higher_score_per_step_does_not_promote_worse_episodes(base, learned, monkeypatch):
    (loop := Loop()).run(30_000, base, learned)
    assert loop.swaps.kept == 0
    monkeypatch.setattr("edgeq.online.trial.compare_episode_returns", lambda *_: 0)
    (loop := Loop()).run(30_000, base, learned)
    assert loop.swaps.kept > 0


def test_conditions_that_improve_during_a_trial_promote_nothing():
    loop = Loop()
    loop.run(1300, make_noisy(0), make_noisy(0))
    loop.run(20_000, make_noisy(1), make_noisy(1))
    assert loop.swaps.kept == 0


def test_trials_restart_when_rewards_fall_and_the_base_returns_when_the_shift_ends():
    loop = Loop()
    loop.run(40_000, make_noisy(1), make_noisy(0.5))
    assert loop.selector.scheduler.state.learner.remaining > 100
    actors = loop.run(30_000, make_noisy(-1), make_noisy(0.5))
    assert actors.index((Origin.LEARNER, False)) < 6000
    assert loop.swaps.base_retests >= 2
    assert loop.swaps.base_restored == 0
    assert actors.count((Origin.BASE, True)) == 200 * loop.swaps.base_retests

    actors = loop.run(10_000, make_noisy(1), make_noisy(0))
    assert actors.index((Origin.BASE, False)) < 8000
    assert (loop.selector.incumbent.origin, loop.swaps.base_restored) == (Origin.BASE, 1)


def test_a_retest_that_the_base_wins_is_not_counted_as_kept():
    loop = Loop()
    loop.run(4400, make_constant(0), make_constant(1))
    loop.selector.scheduler.state.adapting_blocks = 0
    loop.run(12_000, make_constant(2), make_constant(1))
    assert loop.selector.incumbent.origin is Origin.BASE
    assert (loop.swaps.kept, loop.swaps.base_restored) == (1, 1)


@pytest.mark.parametrize(("expected_score", "trial_count"), [(120, 3), (400, 10)])
def test_a_policy_far_below_its_own_values_is_tested_without_backoff(expected_score, trial_count):
    loop = Loop()
    loop.selector.scheduler.state.expected_score = expected_score  # it scores 100
    actors = loop.run(15_000, make_constant(1), make_constant(1))
    assert len(get_periods(actors, on_trial=True)) == trial_count


def test_a_retest_is_not_held_against_what_the_incumbent_earned_before_an_undetected_fall():
    rng = np.random.default_rng(0)
    earlier, fallen, base = (
        [Block(score, score, 0) for score in rng.normal(mean, 1, count)]
        for mean, count in ((0.7, 170), (-1, 30), (0.7, 10))
    )
    assert judge_retest(base, [], earlier + fallen).is_promotion
    assert not judge_retest(base, [], fallen + earlier).is_promotion


@pytest.mark.parametrize("seed", range(5))
def test_the_base_returns_soon_when_a_shift_ends_and_a_weak_incumbent_hardly_notices(seed):
    (loop := Loop(seed)).run(10_000, make_noisy(1), make_noisy(0))
    loop.run(50_000, make_noisy(-1), make_noisy(0))
    assert loop.selector.incumbent.origin is Origin.LEARNER
    assert (Origin.BASE, False) in loop.run(10_000, make_noisy(0.2), make_noisy(0))


@pytest.mark.parametrize("seed", range(5))
def test_a_slight_fall_retests_the_base_no_more_than_twice_in_10k_steps(seed):
    (loop := Loop(seed)).run(30_000, make_noisy(0), make_noisy(1))
    loop.selector.scheduler.state.adapting_blocks = 0
    loop.run(30_000, make_noisy(0), make_noisy(1))
    retest_count = loop.swaps.base_retests
    loop.run(10_000, make_noisy(0), make_noisy(0.92))
    assert loop.swaps.base_retests - retest_count <= 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("mean", "is_shortfall"), [(0.06, True), (0.1, False)])
def test_a_shortfall_is_found_in_rewards_too_noisy_for_the_first_blocks(seed, mean, is_shortfall):
    loop = Loop(seed)
    state = loop.selector.scheduler.state
    state.expected_score = 20  # so the limit is a mean reward of 0.1
    loop.run(15_000, *[lambda rng, _: (rng.normal(mean, 0.6), False)] * 2)
    assert (state.adapting_blocks > 0, state.expected_score) == (is_shortfall, None)


@pytest.mark.parametrize(
    ("mean", "expected", "steps"),
    [(1, TrialResult.ACCEPTED, 2000), (2, TrialResult.ACCEPTED, 2000), (0, TrialResult.WORSE, 200)],
)
def test_a_deployed_model_is_accepted_unless_it_is_worse(mean, expected, steps):
    loop = Loop()
    loop.selector.set_deployed(Candidate(None, 1, Origin.DEPLOYMENT, {}))
    loop.run(3400, make_noisy(1), None, make_noisy(mean))
    assert (loop.selector.deployment_result, loop.swaps.trial_steps) == (expected, steps)


def test_a_stored_state_continues_the_schedule():
    loop, resumed = Loop(), Loop()
    loop.run(12_000, make_constant(1), make_constant(1))
    stored = msgspec.json.encode(loop.selector.scheduler.state)
    resumed.selector.scheduler.state = msgspec.json.decode(stored, type=TrialState)
    actors = resumed.run(10_000, make_constant(1), make_constant(1))
    assert get_periods(actors, on_trial=False)[0] == 18_300 - 12_000 + 300  # and a new warm-up


@pytest.mark.parametrize(("later_reward", "factor"), [(1, 0.1), (2, 0.1), (0, 1)])
def test_the_learning_rate_decays_until_rewards_fall(later_reward, factor):
    loop, options = Loop(), LoopOptions()
    loop.selector.scheduler.stable_blocks = 1000
    loop.run(6000, make_noisy(1), make_noisy(-5))
    loop.run(3000, make_noisy(later_reward), make_noisy(-5))
    rate = options.get_learning_rate(100 * loop.selector.scheduler.stable_blocks)
    assert rate == pytest.approx(factor * options.learning_rate)


def test_a_rare_crash_is_no_change_of_conditions():
    (loop := Loop()).run(60_000, make_episodic(5000), make_episodic(5000))
    assert loop.selector.scheduler.stable_blocks == 600 - 3


def test_latency_percentiles_are_never_understated():
    seconds, deadlines = np.random.default_rng(0).lognormal(-7, 1, 5000), DeadlineStats()
    for latency in seconds:
        deadlines.record(latency)
    summary = deadlines.summarize()
    assert 0.999 <= summary["p99_ms"] / np.percentile(seconds * 1e3, 99) <= 1.06
    assert summary["worst_ms"] == round(seconds.max() * 1e3, 3)
