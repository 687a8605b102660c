"""`edgeq deploy`: a loop changes its model and keeps its replay, live or stopped."""

import random
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, PONG, ROOT, cli, cli_json, in_process, start, wait_for
from online_helpers import (
    PowerCutDisk,
    generate_actions,
    get_smallest_cap,
    get_trainer,
    read_files,
    wait_for_learner,
)
from released import unpack

import edgeq
from edgeq import EdgeqError, OnlineAgent, Policy
from edgeq.envs.base import Step
from edgeq.envs.layout import ObservationLayout
from edgeq.inference.loading import load_model
from edgeq.inference.quantizer import GraphBuilder
from edgeq.online.scheduler import Origin
from edgeq.online.scoring import Block
from edgeq.online.selector import Candidate, PolicySelector
from edgeq.online.selftest import compute_expected_values
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.storage.deployments import Deployments, MemoryChange, compute_digest
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.utils.files import lock_path
from edgeq.utils.units import MIB

PONG_DIFF, PONG_AUGMENTED = (ROOT / "export" / f"{name}.edgeq" for name in ("pong-diff", "pong"))
FRAMES = np.random.default_rng(0).integers(80, 90, (7, 84, 84), dtype=np.uint8)
RARE_UPDATES = {"buffer": 1000, "update_every": 128}


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr("edgeq.online.scoring.BLOCK_STEPS", 5)
    monkeypatch.setattr("edgeq.online.scoring._DISCOUNT", 0.0)
    monkeypatch.setattr("edgeq.online.loop_thread.POLL_PERIOD_SECONDS", 0)


@pytest.fixture(scope="module")
def bad_bundle(catch_bundle):
    """The Catch model without its hidden layer's weights, so that it ignores the ball."""
    bundle, path = read_bundle(catch_bundle), catch_bundle.with_name("bad.edgeq")
    weights = bundle.graphs["policy"].values()
    weights["hidden.weight"] = np.zeros_like(weights["hidden.weight"])
    arrays = bundle.arrays | {f"weights/{name}": array for name, array in weights.items()}
    graphs = {"policy": bundle.graphs["policy"].with_values(weights)}
    graphs["policy_int8"] = GraphBuilder.of(bundle).build(arrays)
    bundle = replace(bundle, graphs=bundle.graphs | graphs)
    write_bundle(replace(bundle, arrays=bundle.arrays | compute_expected_values(bundle)), path)
    return path


def get_digest(model):
    return compute_digest(load_model(Path(model)))


def get_state(loop="loop"):
    return edgeq.status(loop).deployment["state"]


def step_until(agent, condition, learned_reward=0.0):
    """Step with a reward for learned weights alone, and wait for each job."""
    for count in range(2000):
        if condition():
            return
        acting = agent.selector.candidate or agent.selector.incumbent
        agent.step(FRAMES[count % 7], learned_reward * (acting.origin is Origin.LEARNER))
        wait_for_learner(agent)
    pytest.fail("the condition never held")


def generate_steps(agent, count):
    """Play Catch, and wait for each job."""
    return (wait_for_learner(agent) for _ in generate_actions(agent, count))


def assert_acts_like(agent, model):
    policy = Policy.load(model)
    for frame in FRAMES:
        agent.step(frame, executed_action=0)
        expected = policy.q_values(frame, executed_action=0)
    actual = agent.selector.compute_q_values(agent._actor._window.state)[0]
    np.testing.assert_array_equal(actual, expected)


def test_a_live_loop_takes_another_kind_of_model_and_a_rollback_restores_what_it_learned(
    short_trials, monkeypatch
):
    monkeypatch.setattr("edgeq.online.device_trainer.DeviceTrainer.screen", lambda *_: True)
    write_bundle(replace(read_bundle(PONG_AUGMENTED), reward_scale=2.0), Path("new.edgeq"))
    with OnlineAgent(PONG_DIFF, out="loop", buffer=200, update_every=20) as agent:
        selector, trainer = agent.selector, get_trainer(agent)
        step_until(agent, lambda: selector.swaps.kept, learned_reward=1.0)
        learned = selector.incumbent.arrays
        assert edgeq.deploy("new.edgeq", "loop").running
        step_until(agent, lambda: selector.deployed, learned_reward=1.0)
        selector.scheduler.state.incumbent.clear()  # so that both earn nothing from now on
        step_until(agent, lambda: selector.incumbent.is_base)
        assert_acts_like(agent, "new.edgeq")
        assert (get_state(), get_digest("loop")) == ("kept", get_digest("new.edgeq"))
        assert load_model(Path("loop")).reward_scale == agent.counters.reward_scale == 2

        update_count = agent.counters.updates
        step_until(agent, lambda: agent.counters.updates > update_count)
        assert (len(trainer.replay), trainer.replay.rows > 300) == (200, True)
        assert trainer.replay.sample(1, np.random.default_rng()).windows.shape[1] == 4
        assert "context.weight" in trainer.learner.weights

        edgeq.deploy(loop_dir="loop", rollback=True)
        step_until(agent, lambda: not selector.incumbent.is_base)
        np.testing.assert_equal(selector.incumbent.arrays, learned)
        assert_acts_like(agent, "loop")
    status = edgeq.status("loop")
    assert (status.deployment["state"], status.problems) == ("rolled back", [])
    assert load_model(Path("loop")).reward_scale is None
    assert Path("loop/base.edgeq").read_bytes() == PONG_DIFF.read_bytes()
    with pytest.raises(EdgeqError, match="was rolled back already"):
        edgeq.deploy(loop_dir="loop", rollback=True)


@pytest.mark.parametrize("options", [RARE_UPDATES, {"learn": False}], ids=["learning", "acting"])
def test_a_worse_model_is_rejected_and_a_pending_one_can_be_withdrawn(
    catch_bundle, bad_bundle, short_trials, options
):
    with OnlineAgent(catch_bundle, out="loop", **options) as agent:
        edgeq.deploy(bad_bundle, "loop")
        list(generate_steps(agent, 700))
        assert (get_state(), agent.selector.deployed) == ("rejected", None)
        edgeq.deploy(bad_bundle, "loop")
        assert any(agent.selector.deployed for _ in generate_steps(agent, 300))
        edgeq.deploy(loop_dir="loop", rollback=True)
        assert not all(agent.selector.deployed for _ in generate_steps(agent, 300))
    assert "bad.edgeq was rejected, since it did worse" in edgeq.status("loop").problems[0]
    assert get_digest("loop") == get_digest(catch_bundle)
    assert not [*Path("loop").glob("deployed-*")]


@pytest.mark.parametrize(
    "mode", [("--learn", "--update-every", 128), ()], ids=["learning", "acting"]
)
def test_a_service_takes_a_model_while_it_runs_and_restarts_on_it_after_kills(
    catch_bundle, bad_bundle, tmp_path, mode
):
    command = ("run", bad_bundle, "--env", CATCH, "--out", "loop", *mode)
    device, rng = {"cwd": tmp_path, "without": ["torch", "onnx"]}, random.Random(0)
    process = start(*command, **device)
    wait_for(Path("loop/status.json").exists, process)
    assert cli_json("deploy", catch_bundle, "loop", **device)["running"]
    time.sleep(rng.uniform(0, 0.3))
    process.kill()
    process.communicate()
    process = start(*command, **device)
    wait_for(lambda: not [*Path("loop").glob("deployed-*")], process)
    process.kill()
    assert "damaged" not in process.communicate()[1]
    assert (get_state(), get_digest("loop")) == ("kept", get_digest(catch_bundle))
    steps = max(edgeq.status("loop").steps, edgeq.status("loop").saved_steps) + 300
    assert np.mean(cli_json(*command, "--steps", steps, **device)["scores"][-40:]) > 0.5
    assert in_process("deploy", "--rollback", "loop").returncode == 0
    assert get_digest("loop") == get_digest(bad_bundle)


def test_a_power_cut_after_any_sync_leaves_one_model_whole(short_trials, monkeypatch, caplog):
    Path("card").mkdir()
    options = {"out": "card/loop", "buffer": 100, "update_every": 50}
    with monkeypatch.context() as patch:
        disk = PowerCutDisk("card", patch)
        with OnlineAgent(PONG_DIFF, **options) as agent:
            step_until(agent, lambda: agent.counters.steps == 100)
        disk.snapshots.clear()
        edgeq.deploy(PONG, "card/loop")
        with OnlineAgent(PONG_DIFF, **options) as agent:
            step_until(agent, lambda: agent.selector.incumbent.window == 4)
        edgeq.deploy(loop_dir="card/loop", rollback=True)
    windows = []
    for card in disk.write_states():
        with OnlineAgent(PONG_DIFF, **options | {"out": card / "loop"}) as agent:
            windows.append(agent.selector.incumbent.window)
            assert len(get_trainer(agent).replay) >= 90
            assert get_trainer(agent).learner.weights["convs.0.weight"].shape[1] in (1, 4)
        shutil.rmtree(card)
    assert "damaged" not in caplog.text
    assert "".join(map(str, windows)).strip("2").strip("4") == ""
    assert (windows[0], max(windows), windows[-1]) == (2, 4, 2)


def test_a_model_that_does_not_match_is_refused_by_name_and_nothing_changes(catch_bundle):
    edgeq.run(catch_bundle, learn=True, env=CATCH, out="loop", steps=5)
    files, bundle = read_files("loop"), read_bundle(catch_bundle)
    bundle = replace(bundle, graphs={"policy": bundle.graphs["policy"]})
    small = bundle.graphs["policy"].with_values(
        {name: 0 * array for name, array in bundle.graphs["policy"].values().items()}
    )
    bundle, task = replace(bundle, graphs={"policy": small}), bundle.task
    cropped = ObservationLayout(crop=(0, 0, 20, 20))
    for changes, message in [
        ({"task": replace(task, actions=("0", "2", "1"))}, "has the actions ('0', '2', '1')"),
        ({"task": replace(task, layout=cropped)}, "has the crop (0, 0, 20, 20), and loop has None"),
        ({"task": replace(task, action_repeat=2)}, "has the action repeat 2, and loop has 1"),
        ({"task": replace(task, forbidden=("1",))}, "restart the loop with --forbid 1"),
        ({"settings": replace(bundle.settings, clip_rewards=True)}, "has clip_rewards True"),
        ({}, "fails its self-test"),
    ]:
        write_bundle(replace(bundle, **changes), Path("other.edgeq"))
        result = in_process("deploy", "other.edgeq", "loop")
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert result.stderr.startswith("edgeq: other.edgeq ")
        assert message in result.stderr
    for arguments, message in [
        ("loop other.edgeq", "the first argument is a bundle"),
        ("missing.edgeq loop", "does not exist"),
        ("other.edgeq elsewhere", "holds no loop"),
        ("--rollback loop", "nothing has been deployed"),
        ("--rollback other.edgeq loop", "takes no model"),
        ("", "name the model"),
    ]:
        assert message in in_process("deploy", *arguments.split()).stderr
    assert read_files("loop") == files


def test_a_model_of_another_game_is_refused():
    OnlineAgent(PONG, learn=False, out="loop").close()
    with pytest.raises(EdgeqError, match="was trained on SpaceInvaders, and loop runs Pong"):
        edgeq.deploy(ROOT / "export" / "space-invaders-stack.edgeq", "loop")


def write_variant(path, **settings):
    bundle = read_bundle(PONG_DIFF)
    write_bundle(replace(bundle, settings=replace(bundle.settings, **settings)), Path(path))
    return path


def test_stored_replay_keeps_its_reward_clipping_through_a_deployment_or_a_rollback():
    unclipped = write_variant("unclipped.edgeq", clip_rewards=False)
    OnlineAgent(unclipped, learn=False, out="loop").close()
    edgeq.deploy(PONG_DIFF, "loop")  # there is no replay yet
    deployments = Deployments(Path("loop"))
    deployments.commit(deployments.read_records()[-1], None)
    OnlineAgent(out="loop", buffer=100).close()
    OnlineAgent(out="loop", learn=False).close()
    files = read_files("loop")
    with pytest.raises(EdgeqError, match="has clip_rewards False"):
        edgeq.deploy(unclipped, "loop")
    with pytest.raises(EdgeqError, match=r"previous\.edgeq has clip_rewards False"):
        edgeq.deploy(loop_dir="loop", rollback=True)
    assert read_files("loop") == files


def test_a_rollback_to_a_model_that_the_loop_cannot_load_is_refused(monkeypatch):
    with OnlineAgent(PONG_DIFF, learn=False, out="loop") as agent:
        deployments, bundle = Deployments(Path("loop")), read_bundle(PONG_DIFF)
    deployments.add(bundle, "new.edgeq", bundle, (MemoryChange(), MemoryChange()))
    deployments.commit(deployments.read_records()[-1], None)
    LoopDirectory(Path("loop")).describe(agent.task, {}, learns=True)
    monkeypatch.setattr(type(bundle.settings), "learns_on_device", False)
    with pytest.raises(EdgeqError, match=r"previous\.edgeq cannot learn on the device"):
        edgeq.deploy(loop_dir="loop", rollback=True)
    Path("loop/previous.edgeq").unlink()
    with pytest.raises(EdgeqError, match=r"previous\.edgeq is missing"):
        edgeq.deploy(loop_dir="loop", rollback=True)
    assert get_state() == "kept"


def test_a_wrapped_game_takes_its_own_model_and_rejects_a_corrupt_copy():
    task = replace(read_bundle(PONG_DIFF).task, env="my:Pong-v0", is_atari=False)
    task = replace(task, action_repeat=1, pooled_pictures=1)
    with OnlineAgent(PONG_DIFF, learn=False, out="loop", task=task) as agent:
        edgeq.deploy(PONG_DIFF, "loop")
        (path,) = Path("loop").glob("deployed-*")
        with zipfile.ZipFile(path) as archive, path.open("r+b") as file:
            file.seek(archive.getinfo("play.zst").header_offset + 1000)  # not needed to act
            file.write(b"corrupt")
        agent.step(FRAMES[0])
        wait_for_learner(agent)
        assert get_state() == "rejected"
    assert "is damaged" in edgeq.status("loop").problems[0]


def test_a_deployment_waits_for_another_one():
    deployments = Deployments(Path())

    def take_lock():
        with deployments.lock():
            pass

    with ThreadPoolExecutor(1) as executor, deployments.lock():
        future = executor.submit(take_lock)
        assert wait([future], timeout=0.3).not_done
    future.result()


def test_a_larger_model_is_refused_or_fits_in_the_memory_cap(tmp_path):
    command = ("run", PONG_DIFF, "--learn", "--update-every", 128, "--out", "loop")
    command += ("--sticky", 1)  # no action has an effect, so both models score the same
    cap_mib = get_smallest_cap(*command)
    cli_json(*command, "--memory", f"{cap_mib}MiB", "--steps", 10, cwd=tmp_path)
    with pytest.raises(EdgeqError, match="does not fit in the --memory") as refusal:
        edgeq.deploy(PONG_AUGMENTED, "loop")
    cap_mib = int(str(refusal.value).partition("the loop with ")[2].partition("MiB")[0]) + 1
    cli_json(*command, "--memory", f"{cap_mib}MiB", "--steps", 20, cwd=tmp_path)
    edgeq.deploy(PONG_AUGMENTED, "loop")
    result = cli(*command, "--steps", 4800, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    status = edgeq.status("loop")
    assert status.deployment["state"] == "kept"
    assert status.swaps["trial_steps"] > 2000  # a candidate of the new learner has acted too
    assert status.memory["peak_rss_bytes"] <= cap_mib * MIB


def test_a_pending_model_is_checked_against_the_cap_of_a_loop_that_has_begun_to_learn(tmp_path):
    command = ("run", PONG_DIFF, "--update-every", 128, "--out", "loop")
    cap_mib = get_smallest_cap(*command, "--learn")
    cli_json("run", PONG_DIFF, "--out", "loop", "--steps", 10, cwd=tmp_path)
    edgeq.deploy(PONG_AUGMENTED, "loop")
    (record,) = Deployments(Path("loop")).read_records()
    assert record.learning_change.resident_bytes > 4 * MIB  # as its four frames need
    result = cli(*command, "--learn", "--memory", f"{cap_mib + 1}MiB", "--steps", 600, cwd=tmp_path)
    assert (result.returncode, get_state()) == (0, "rejected")
    assert "the memory cap is" in result.stderr


def test_a_rollback_to_a_model_that_exceeds_a_lowered_cap_is_refused(tmp_path):
    command = ("run", PONG_DIFF, "--learn", "--out", "loop")
    cli_json(*command, "--memory", "200MiB", "--steps", 10, cwd=tmp_path)
    deployments, bundle = Deployments(Path("loop")), read_bundle(PONG_DIFF)
    deployments.add(bundle, "new.edgeq", bundle, (MemoryChange(), MemoryChange(-150 * MIB)))
    deployments.commit(deployments.read_records()[-1], None)
    with pytest.raises(EdgeqError, match=r"previous\.edgeq does not fit in the --memory"):
        edgeq.deploy(loop_dir="loop", rollback=True)
    assert get_state() == "kept"


def test_only_a_running_loop_needs_memory_for_both_models_to_roll_back(tmp_path):
    cli_json("run", PONG_DIFF, "--out", "loop", "--memory", "200MiB", "--steps", 10, cwd=tmp_path)
    deployments, bundle = Deployments(Path("loop")), read_bundle(PONG_DIFF)
    deployments.add(bundle, "new.edgeq", bundle, (MemoryChange(0, 150 * MIB), MemoryChange()))
    deployments.commit(deployments.read_records()[-1], None)
    with lock_path(Path("loop")), pytest.raises(EdgeqError, match="or stop the loop first"):
        edgeq.deploy(loop_dir="loop", rollback=True)
    assert edgeq.deploy(loop_dir="loop", rollback=True).state == "rolled back"


def test_a_released_loop_takes_a_model_and_keeps_its_replay(short_trials):
    unpack("release-0.2.0.tar.xz")
    edgeq.deploy("model.edgeq", "loop")
    with OnlineAgent("model.edgeq", out="loop", update_every=50) as agent:
        step_until(agent, lambda: Path("loop/previous.edgeq").exists())
    status = edgeq.status("loop")
    assert (status.deployment["state"], status.learning["demonstrated"]) == ("kept", 15)


def test_after_a_restart_a_worse_model_acts_for_200_steps_as_at_any_other_time():
    policy = Candidate(None, 1, Origin.BASE, {})
    selector = PolicySelector(policy, np.zeros(1))
    selector.scheduler.state.incumbent = [Block(100, 100, 0)] * 50  # as a checkpoint restores it
    selector.set_deployed(policy._replace(origin=Origin.DEPLOYMENT))
    for _ in range(1000):
        selector.observe(Step(*np.zeros((5, 1))))
        if selector.deployment_result:
            break
    assert selector.swaps.trial_steps == 200
