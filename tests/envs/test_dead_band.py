from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from fake_envs import Catch
from helpers import CATCH, QUICK, cli, cli_json
from hypothesis import given
from hypothesis import strategies as st

import edgeq
from edgeq import OnlineAgent, Policy
from edgeq.envs.dead_band import DeadBand
from edgeq.envs.factory import open_task_env
from edgeq.inference.loading import load_incumbent
from edgeq.rl.acting import State
from edgeq.specs import DQN_FRAMES
from edgeq.storage.loop_directory import LoopDirectory

NOISY = "fake_envs:NoisyCatch-v0"


@given(st.integers(0, 127), st.lists(st.tuples(st.integers(0, 255), st.booleans()), max_size=30))
def test_a_pixel_is_held_until_it_changes_by_more_than_the_dead_band(levels, pixels):
    band, held = DeadBand(levels, DQN_FRAMES), None
    for value, first in [(7, True), *pixels]:
        held = value if first or abs(value - held) > levels else held
        frames = band.apply_dead_band(np.full((1, 84, 84), value, np.uint8), np.array([first]))
        assert (frames == held).all()


@pytest.fixture(scope="module")
def dead_band_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("dead_band") / "run"
    return edgeq.train(NOISY, dead_band=40, steps=400, out=out, **QUICK).path


def test_a_policy_filters_frames_as_training_does(dead_band_run):
    policy, env = Policy.load(dead_band_run), Catch(noise=50)
    with closing(open_task_env(policy.task, NOISY)) as envs:
        frames = [envs.reset(np.array([3])).frames[0]] * 4
        images = [env.reset(seed=3)[0]]
        for _ in range(4):
            frames.append(envs.step(np.array([0])).frames[0])
            images.append(env.step(0)[0])
    assert (frames[-1] == frames[-2]).mean() > 0.9
    *_, values = (policy.q_values(image, executed_action=0) for image in images)
    state = State(np.array(frames[-4:])[None], np.zeros((1, 4), np.int64), np.ones(1, bool))
    np.testing.assert_array_equal(values, policy.q_function(state)[0])


def test_the_dead_band_is_stored_with_the_model_and_shown_in_the_protocol(dead_band_run):
    assert "dead band 40" in edgeq.evaluate(dead_band_run, env=CATCH, episodes=1).protocol
    assert (
        "dead band"
        not in edgeq.evaluate(dead_band_run, env=NOISY, episodes=1, dead_band=0).protocol
    )
    with pytest.raises(edgeq.EdgeqError, match="dead band 40"):
        edgeq.train(NOISY, out=dead_band_run, dead_band=8)


def test_the_dead_band_shrinks_a_loops_replay_and_survives_a_resume(catch_bundle, tmp_path):
    def measure_replay_bytes(out, **options):
        env = Catch(noise=50)
        with OnlineAgent(catch_bundle, out=out, **options) as agent:
            for _ in range(400):
                agent.step(env.reset()[0])
        return edgeq.status(out).learning["replay_bytes"]

    assert measure_replay_bytes("lossy", dead_band=40) < measure_replay_bytes("lossless") / 2
    assert load_incumbent(LoopDirectory(Path("lossy"))).task.dead_band == 40
    resumed = cli_json("run", "--learn", "--out=lossy", "--env", NOISY, "--steps=410", cwd=tmp_path)
    assert "dead band 40" in resumed["protocol"]


@pytest.mark.parametrize("levels", [-1, 128])
def test_a_band_out_of_range_is_refused(levels, tmp_path):
    result = cli("eval", "--dead-band", levels, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.endswith(
        f"the dead band must be from 0 to 127 gray levels, not {levels}\n"
    )
