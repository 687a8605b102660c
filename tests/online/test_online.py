"""Learning on the device: it adapts, it rolls back bad weights, and a seed reproduces it."""

import multiprocessing
import os
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from fake_envs import Catch
from helpers import CATCH, PONG, cli_json
from online_helpers import generate_actions, get_trainer, read_learner_weights, wait_for_learner

import edgeq
from edgeq import EdgeqError, OnlineAgent
from edgeq.inference.loading import load_incumbent
from edgeq.online import scoring
from edgeq.online.device_trainer import DeviceTrainer
from edgeq.online.learner import OnnxLearner
from edgeq.online.learner_thread import LearnerThread
from edgeq.online.scheduler import Origin
from edgeq.online.selector import Candidate
from edgeq.storage.bundle import read_bundle
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.utils import memory


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(scoring, "BLOCK_STEPS", 30)


def test_it_recovers_from_a_shift_and_what_it_learned_is_an_ordinary_bundle(catch_bundle, tmp_path):
    env = "fake_envs:ReversedCatch-v0"
    shift = {"env": env, "brightness": 5}
    frozen = edgeq.evaluate(catch_bundle, episodes=200, **shift).mean
    options = {"buffer": "2k", "epsilon": 0.1, "learning_rate": 1e-3, "update_every": 8}
    for steps in (8_000, 13_000, 25_000):  # the evidence takes longer on some processors
        result = edgeq.run(catch_bundle, learn=True, steps=steps, out="loop", **options, **shift)
        if result.swaps["kept"]:
            break
    assert result.swaps["kept"] >= 1
    assert result.updates == pytest.approx((steps - 1000) / 8, abs=3)

    device = {"cwd": tmp_path, "without": ["torch", "onnx", "ale_py"]}
    learned = cli_json("eval", "loop", "--env", env, "--episodes", 200, **device)
    assert "brightness" in learned["protocol"]
    assert learned["mean"] > frozen + 0.3
    path = cli_json("export", "loop", "--int8", "--episodes", 0, **device)["path"]
    assert edgeq.evaluate(path, env=env, episodes=200).scores == learned["scores"]
    assert edgeq.doctor(path).healthy
    assert edgeq.profile(path, buffer=100, updates=2).rows[0]["transitions"] == 100
    assert edgeq.run(path, learn=True, env=CATCH, steps=100, buffer=100).updates > 0


def test_memory_does_not_grow_over_many_updates_swaps_and_saves(catch_bundle):
    # In a new process, since what earlier tests left in the heap moves the RSS by megabytes.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        trial_count, rss_bytes = pool.apply(record_rss_during_trials, [catch_bundle])
    assert trial_count > 15
    # 2 MiB is less than one set of weights.
    assert min(rss_bytes[-1000:]) < min(rss_bytes[1000:2000]) + 2**21


def record_rss_during_trials(bundle):
    scoring.BLOCK_STEPS = 3
    with OnlineAgent(bundle, buffer=200, update_every=16, checkpoint_seconds=0.5) as agent:
        rss_bytes = []
        for _ in generate_actions(agent, 5000):
            rss_bytes.append(memory.get_rss_bytes())
            backoff = agent.selector.scheduler.state.learner
            backoff.remaining = min(backoff.remaining, 60)
    return agent.selector.swaps.kept + agent.selector.swaps.rolled_back, rss_bytes


def test_a_seed_reproduces_a_loop_and_dense_only_freezes_the_convolutions(catch_bundle):
    def learn_weights(seed, **options):
        options |= {"env": CATCH, "steps": 200, "buffer": 200, "seed": seed}
        return read_learner_weights(edgeq.run(catch_bundle, learn=True, **options).path)

    first, base_weights = learn_weights(1), read_bundle(catch_bundle).graphs["policy"].values()
    np.testing.assert_equal(learn_weights(1, checkpoint_seconds=0.01), first)
    assert not np.array_equal(learn_weights(2)["hidden.bias"], first["hidden.bias"])
    for name, array in learn_weights(1, dense_only=True).items():
        assert np.array_equal(array, base_weights[name]) == name.startswith(("convs", "background"))


def corrupt_candidates(monkeypatch, weight_name, value):
    """Fill the weight `weight_name` of every candidate with `value`."""
    original = DeviceTrainer.create_candidate

    def create_candidate(trainer, replay):
        trainer.average_weights[f"weights/{weight_name}"].fill(value)
        return original(trainer, replay)

    monkeypatch.setattr(DeviceTrainer, "create_candidate", create_candidate)


def test_weights_that_do_not_fit_replay_never_act(catch_bundle, monkeypatch, short_trials):
    with OnlineAgent(catch_bundle, buffer=500, update_every=50) as agent:
        corrupt_candidates(monkeypatch, "head.out.bias", 5)
        assert not any(agent.selector.candidate for _ in generate_actions(agent, 700))
    assert edgeq.status().swaps["screened_out"] == 1


def test_bad_weights_are_rolled_back_within_200_steps(catch_bundle, monkeypatch):
    monkeypatch.setattr(DeviceTrainer, "screen", lambda *_: True)
    with OnlineAgent(catch_bundle, out="loop", update_every=50) as agent:
        incumbent = agent.selector.incumbent
        corrupt_candidates(monkeypatch, "hidden.weight", 0)
        on_trial = [agent.selector.candidate is not None for _ in generate_actions(agent, 2200)]
        assert agent.selector.incumbent is incumbent
    assert 200 <= sum(on_trial) <= 200 * 6 / 5 + 1  # an episode's first image is not a step
    assert (agent.selector.swaps.kept, agent.selector.swaps.rolled_back) == (0, 1)
    assert load_incumbent(LoopDirectory(Path("loop"))).graphs == read_bundle(catch_bundle).graphs


def test_a_learner_that_keeps_losing_is_reset_to_the_incumbent(catch_bundle, monkeypatch):
    monkeypatch.setattr(scoring, "BLOCK_STEPS", 10)
    monkeypatch.setattr("edgeq.online.learning_session.MAX_LOSING_STREAK", 2)
    with OnlineAgent(catch_bundle, out="loop", buffer=100, update_every=50) as agent:
        get_trainer(agent).learner.weights["hidden.weight"] += 0.5
        corrupt_candidates(monkeypatch, "hidden.weight", 0)
        for _ in generate_actions(agent, 2000):
            if agent.selector.swaps.losing_streak == 2:
                break
        list(generate_actions(agent, 60))
    base_weights = read_bundle(catch_bundle).graphs["policy"].values()["hidden.weight"]
    saved_weights = read_learner_weights("loop")["hidden.weight"]
    np.testing.assert_allclose(saved_weights, base_weights, atol=0.003)


def raise_error(*_):
    raise RuntimeError("simulated failure")


@pytest.mark.parametrize("failure", ["nan weights", "update error"])
def test_a_failing_learner_never_reaches_the_actions(
    catch_bundle, monkeypatch, short_trials, failure
):
    with OnlineAgent(catch_bundle, learn=False, epsilon=0.01) as frozen:
        expected = list(generate_actions(frozen, 900))
    with OnlineAgent(catch_bundle, out="loop", buffer=100, update_every=50) as agent:
        if failure == "nan weights":
            corrupt_candidates(monkeypatch, "convs.0.bias", np.nan)
        else:
            monkeypatch.setattr(OnnxLearner, "update", raise_error)
        assert list(generate_actions(agent, 900)) == expected
    status = edgeq.status("loop")
    assert status.learning["stopped"]
    assert "learning has stopped" in status.problems[-1]
    assert all(np.isfinite(array).all() for array in read_learner_weights("loop").values())


def test_a_candidate_that_gives_a_nan_is_rolled_back_immediately(catch_bundle):
    with OnlineAgent(catch_bundle, learn=False, epsilon=0) as agent:
        expected = list(generate_actions(agent, 6))
        agent.selector.start_trial(
            Candidate(lambda *_: np.full((1, 3), np.nan), 4, Origin.LEARNER, {})
        )
        assert list(generate_actions(agent, 6)) == expected
        assert agent.selector.swaps.rolled_back == 1


def test_in_real_time_a_blocked_learner_delays_no_step_and_stores_no_false_transition(
    catch_bundle, monkeypatch
):
    release, train = threading.Event(), LearnerThread._train
    with OnlineAgent(catch_bundle, hz=15, buffer=1000) as agent:
        replay = get_trainer(agent).replay
        monkeypatch.setattr(LearnerThread, "_train", lambda *job: release.wait() and train(*job))
        monkeypatch.setattr(DeviceTrainer, "can_sample", True)  # so that the first job blocks
        for count in range(250):
            agent.step(np.full((84, 84), count, np.uint8))
        release.set()
        wait_for_learner(agent)
        for count in range(250, 255):
            agent.step(np.full((84, 84), count, np.uint8))
    assert edgeq.status().learning["dropped_steps"] > 100
    batch = replay.sample(2000, np.random.default_rng(0))
    assert np.diff(batch.next_windows[:, :, 0, 0].astype(int)).max() == 1
    assert batch.next_windows.max() == 254


@pytest.mark.parametrize("hz", [None, 15])
def test_in_real_time_the_learner_has_a_lower_priority_but_not_the_lowest(hz):
    """At niceness 19, busy processes starve it while it holds the GIL, which stalls the robot."""
    niceness = os.getpriority(os.PRIO_PROCESS, 0)  # on Linux, the calling thread's
    with (
        mock.patch("os.nice", wraps=os.nice) as nice,  # since the tests may be at 19 already
        OnlineAgent(PONG, learn=False, out="loop", hz=hz) as agent,
    ):
        executor = agent.session._thread._executor
        thread_niceness = executor.submit(os.getpriority, os.PRIO_PROCESS, 0).result()
    increment = sum(call.args[0] for call in nice.call_args_list)
    assert increment in (range(1, 11) if hz else [0])
    assert thread_niceness == min(niceness + increment, 19)
    assert os.getpriority(os.PRIO_PROCESS, 0) == niceness


def test_a_forbidden_action_is_never_taken_or_bootstrapped_from(catch_bundle):
    with OnlineAgent(catch_bundle, forbid=[1], epsilon=0.5, buffer=100) as agent:
        assert set(generate_actions(agent, 200)) == {0, 2}
        trainer = get_trainer(agent)
    batch = trainer.sample()
    before = trainer.learner.update(batch, 0)
    for group in ("weights", "target"):  # raise action 1 alone, through the dueling head
        trainer.learner.get_state()[f"{group}/head.out.bias"] += [10, 0, 30, 0]
    np.testing.assert_allclose(trainer.learner.update(batch, 0), before, atol=1e-4)


def test_a_resumed_loop_keeps_its_options_optimizer_replay_and_counters(catch_bundle):
    options = {"learn": True, "env": CATCH, "out": "loop"}
    first = edgeq.run(catch_bundle, steps=300, buffer=200, update_every=8, forbid="2", **options)
    with OnlineAgent(out="loop") as agent:
        trainer = get_trainer(agent)
        assert (agent.options.transitions, agent.options.forbid) == (200, "2")
        assert (len(trainer.replay), agent.counters.scores) == (200, first.scores)
        assert trainer.learner.get_state()["step"] == first.updates
        assert trainer.learner.get_state()["exp_avg_sq/hidden.weight"].any()
        with pytest.raises(EdgeqError, match="another edgeq"):
            OnlineAgent(out="loop")
        assert edgeq.status().running
    assert not edgeq.status().running
    second = edgeq.run(catch_bundle, steps=380, **options)
    assert (second.steps, second.updates) == (380, first.updates + 10)
    with pytest.raises(EdgeqError, match="began from another model"):
        edgeq.run(PONG, **options)


def test_invalid_arguments_are_named_in_the_error(catch_bundle, catch_run):
    for arguments, message in [
        ({"memroy": "1GB"}, "did you mean 'memory'"),
        ({"actions": 4}, "trained with the actions"),
        ({"actions": ["UP", "DOWN", "STAY"]}, "trained with the actions"),
        ({"forbid": "0,1,2"}, "every action"),
        ({"safe_action": "BRAKE"}, "unknown action"),
        ({"learn": False, "buffer": "1k"}, "add --learn"),
        ({"model": catch_run}, "needs a bundle"),
    ]:
        with pytest.raises(EdgeqError, match=message):
            OnlineAgent(**{"model": catch_bundle} | arguments)
    assert not Path("runs").exists()
    with OnlineAgent(catch_bundle, learn=False) as agent:
        with pytest.raises(EdgeqError, match="trained from 48x40"):
            agent.step(np.zeros((480, 640, 3), np.uint8))
        with pytest.raises(EdgeqError, match="finite"):
            agent.step(np.zeros((84, 84), np.uint8), float("nan"))


def test_what_a_loop_learned_keeps_its_forbidden_and_safe_actions(catch_bundle):
    edgeq.run(catch_bundle, learn=True, env=CATCH, steps=20, forbid=1, safe_action=2, out="loop")
    for model in ("loop", edgeq.export("loop", episodes=0).path):
        assert edgeq.Policy.load(model).q_values(Catch().reset(seed=0)[0])[1] == -np.inf
        assert "never 1" in edgeq.evaluate(model, env=CATCH, episodes=1).protocol
        with OnlineAgent(model, learn=False, epsilon=0.5) as agent:
            assert (set(generate_actions(agent, 100)), agent.safe_action) == ({0, 2}, 2)
    with OnlineAgent("loop", learn=False, epsilon=0.5, forbid="") as agent:
        assert set(generate_actions(agent, 100)) == {0, 1, 2}


def test_a_loop_with_fractional_options_resumes(catch_bundle):
    options = {"memory": 2.3 * 2**30, "brightness": 12.5, "dead_band": 2.5, "update_every": 2.5}
    edgeq.run(catch_bundle, learn=True, env=CATCH, out="loop", steps=5, **options)
    assert edgeq.run(learn=True, env=CATCH, out="loop", steps=9).steps == 9


def test_numpy_numbers_are_options_like_any_other(catch_bundle):
    with OnlineAgent(catch_bundle, hz=np.float32(15), forbid=[np.int64(1)], out="loop") as agent:
        list(generate_actions(agent, 10))
    assert edgeq.status("loop").deadlines["hz"] == 15
    with OnlineAgent(out="loop", hz=np.inf) as agent:
        assert agent.options.hz is None
