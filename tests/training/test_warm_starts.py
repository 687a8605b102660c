"""Learning from demonstrations and from experts, on the desktop and on the device."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from helpers import CATCH, CHEAP, PONG, cli_json, random_batch, set_options

import edgeq
from edgeq import EdgeqError
from edgeq.config.presets import PRESETS
from edgeq.config.settings import Settings
from edgeq.conversion.train_step import build_train_step_graph
from edgeq.envs.factory import open_envs
from edgeq.envs.preprocessing import to_frame
from edgeq.experiments.results.study_directory import StudyDirectory, read_cell
from edgeq.experiments.studies.grid import Grid
from edgeq.experiments.studies.study_file import read_study_file
from edgeq.models.loss import td_loss
from edgeq.models.network import create_network
from edgeq.online.budget import MemoryBudget
from edgeq.online.learner import OnnxLearner
from edgeq.rl.acting import generate_random_steps, generate_steps
from edgeq.rl.demonstrations import DemoBuffer
from edgeq.rl.episodes import record_episodes
from edgeq.specs import ActionSpec
from edgeq.storage.demo_file import DemoFile, DemoWriter
from edgeq.storage.run_directory import RunDirectory
from edgeq.training import rounds
from edgeq.training.experts import LabelingWrapper, find_expert
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.utils.arrays import select_by_prefix
from edgeq.utils.units import MIB

SMALL = {"batch_size": 32, "round_updates": 40} | CHEAP


@pytest.fixture(scope="module")
def good(catch_bundle):
    out = catch_bundle.with_name("good.demos")
    return edgeq.record_demos(catch_bundle, env=CATCH, episodes=60, epsilon=0, out=out).path


@pytest.fixture(scope="module")
def poor(catch_bundle):
    out = catch_bundle.with_name("poor.demos")
    return edgeq.record_demos(random=True, env=CATCH, episodes=12, color=False, out=out).path


def score(model):
    return edgeq.evaluate(model, env=CATCH, episodes=50, epsilon=0).mean


def metrics(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


def catcher(image):
    """An expert for Catch, from its own colour image."""
    ball = np.flatnonzero((image[..., 0] == 200).any(axis=0))[0]
    paddle = np.flatnonzero(image[-1, :, 1] == 200)[0]
    return 0 if ball == paddle else 1 if ball < paddle else 2


def test_the_margin_and_the_squared_error_worked_by_hand():
    values, one = torch.tensor([[1.0, 3.0]]), torch.ones(1)
    settings = PRESETS["dink"].changed({"margin": 0.5})

    def loss(action, demonstrated):
        batch = (values, torch.tensor([action]), 4 * one, 0 * one, values, one, demonstrated * one)
        return td_loss(settings, lambda x: x, lambda x: x, batch)[0].item()

    assert (loss(0, 0), loss(0, 1), loss(1, 1)) == (9, 9 + 2.5, 1)


@pytest.mark.parametrize("margin", [0.6, 0])
def test_the_device_learns_from_demonstrations_as_the_desktop_does(margin):
    settings = Settings(state="diff", margin=margin, action_gap=margin, adam_epsilon=1e-5)
    batch = random_batch(np.random.default_rng(0), 2, 6)
    batch.ids[:16] = -1
    specs = settings.observation_spec, ActionSpec(tuple("ABCDEF"))
    desktop, plain = (
        TorchLearner(create_network(settings, *specs), settings, torch.device("cpu")) for _ in "ab"
    )
    device = OnnxLearner(
        build_train_step_graph(settings, *specs),
        select_by_prefix("weights", plain.get_state()),
        specs[0],
        settings,
    )
    for _ in range(3):
        errors = [desktop.update(PreparedBatch(batch), 1e-3), device.update(batch, 1e-3)]
        without = plain.update(PreparedBatch(batch._replace(ids=np.arange(32))), 1e-3)
    np.testing.assert_allclose(*errors, atol=2e-3)
    assert (np.abs(errors[0] - without).max() > 0.05) == bool(margin)


def test_all_demonstrations_stream_by_and_the_best_stay(poor):
    file = DemoFile(poor)
    held = DemoBuffer(file, Settings(buffer=20, n_step=1))
    assert sorted(each.score for each in file.summaries)[-3:] != [-1] * 3

    def rewards():
        return set(held.replay.sample(500, np.random.default_rng(0)).returns.tolist())

    assert (len(held.replay), rewards()) == (10, {0, -1})
    held.load_best_episodes()
    best = sorted(each.score for each in file.summaries)[-2:]
    assert (len(held.replay), rewards(), held.score) == (10, {0, *best}, np.mean(best))


def test_a_clone_needs_no_environment_and_is_an_ordinary_run(good, tmp_path):
    shutil.copy(good, "mine.demos")
    result = cli_json(
        "imitate",
        "bc",
        "--rounds",
        3,
        *set_options(CHEAP | {"round_updates": 40}),
        cwd=tmp_path,
        without=["fake_envs"],
    )
    run, rows = Path(result["path"]), metrics(Path(result["path"]))
    assert int(rows[0]["transitions"]) == 54 * 5  # six whole episodes are held out
    assert float(rows[-1]["accuracy"]) > 0.8
    edgeq.export(run, int8=True, env=CATCH, episodes=0, out="clone.edgeq")
    assert score("clone.edgeq") > 0.7
    assert edgeq.run("clone.edgeq", env=CATCH, learn=True, buffer=100, steps=200).updates > 0
    Path("mine.demos").unlink()
    assert len(edgeq.imitate(out=run, rounds=4).rounds) == len(metrics(run)) == 4


def test_a_clone_acts_where_a_hesitant_player_sometimes_does():
    """The player mostly stays, and moves three times in ten when the ball is elsewhere."""
    rng, envs = np.random.default_rng(0), open_envs(CATCH, 1, {"color": False})

    def hesitate(*_):
        return np.eye(3)[[catcher(envs.get_image()) * (rng.random() < 0.3)]]

    with Path("hesitant.demos").open("wb") as file:
        (writer := DemoWriter(file, syncing=False)).describe(envs.task, imported=False)
        for game in record_episodes(generate_steps(envs, hesitate, 1, 0, rng), envs, 400):
            writer.add(game)
    options = {"demos": "hesitant.demos", "rounds": 2, "round_updates": 80} | CHEAP
    balanced, plain = (
        score(edgeq.imitate(**options, **each).path) for each in ({}, {"balanced": False})
    )
    assert balanced > 0.5 > 0 > plain


def test_validation_takes_whole_episodes_that_the_seed_chooses(good):
    first, second = (
        rounds.choose_validation_episodes(DemoFile(good), replace(PRESETS["bc"], seed=n))
        for n in (0, 1)
    )
    assert len(first) == len(second) == 6
    assert first != second


def test_dagger_improves_a_poor_clone_and_keeps_its_best_round(poor, monkeypatch):
    monkeypatch.setitem(PRESETS, "bc", PRESETS["bc"].changed({"rounds": 1, "round_updates": 10}))
    options = {"expert": catcher, "env": CATCH, "eval_games": 30, "out": "run"}
    result = edgeq.imitate("dagger", demos=poor, rounds=7, **SMALL, **options)
    assert result.rounds[0].merit < 0
    assert result.updates == 6 * 40
    assert int(metrics(Path("run"))[0]["transitions"]) == 30 * 5  # the expert's labels alone
    assert score("run") > 0.7 > 0 > score("run/cloned")

    # A round that ruins the weights changes neither the run's policy nor its export.
    best = RunDirectory(Path("run")).read().graphs["policy"]
    monkeypatch.setattr(TorchLearner, "create_q_function", lambda _: lambda *_: np.zeros((1, 3)))
    assert edgeq.imitate("dagger", rounds=8, **options).rounds[-1].merit < 0
    assert RunDirectory(Path("run")).read().graphs["policy"] == best
    edgeq.export("run", episodes=0, out="best.edgeq")
    assert edgeq.storage.bundle.read_bundle(Path("best.edgeq")).graphs["policy"] == best
    with pytest.raises(EdgeqError, match="another expert"):
        edgeq.imitate("dagger", **options | {"expert": lambda image: 0})


def labels_and_steps(expert, env, count, **changes):
    envs = LabelingWrapper(open_envs(env, 1, changes), find_expert(expert))
    play = generate_random_steps(envs, np.random.default_rng(0))
    steps = [(next(play)[1], int(envs.previous_labels[0])) for _ in range(count + 1)]
    return [label for _, label in steps[1:]], [step for step, _ in steps[:-1]]


def test_a_bundle_labels_full_frames_through_its_own_skip_pooling_and_stack():
    labels, steps = labels_and_steps(PONG, "Pong", 240, full_frames=True)
    policy, images = edgeq.Policy.load(PONG, "fp32"), [step.frames[0] for step in steps]
    expected = [policy.act(images[n], images[n - 1]) for n in range(3, 240, 4)]
    assert labels[3::4] == expected
    assert len(set(expected)) > 2


def test_a_stable_baselines_model_gets_the_stack_that_it_observes():
    class Model:
        observation_space, seen = gymnasium.spaces.Box(0, 255, (2, 84, 84), np.uint8), []

        action_space = gymnasium.spaces.Discrete(3)

        def predict(self, observation, deterministic):
            self.seen.append(observation.copy())
            return np.array([2 * deterministic]), None

    labels, steps = labels_and_steps(Model(), CATCH, 3)
    assert labels == [2, 2, 2]
    _, gray_steps = labels_and_steps(lambda image: 0, CATCH, 3, color=False)
    assert steps[1].frames.shape == (1, 126, 84)  # the learner's are in color
    expected = [gray_steps[1].frames[0], gray_steps[2].frames[0]]
    np.testing.assert_allclose(Model.seen[2][0], expected, atol=1)
    with pytest.raises(EdgeqError, match="the expert sees whole images"):
        labels_and_steps(Model(), CATCH, 1, crop="0,0,20,20")
    with pytest.raises(EdgeqError, match="has the actions Discrete"):
        labels_and_steps(Model(), "fake_envs:Echo-v0", 1)
    with pytest.raises(EdgeqError, match="answered 3; it must give an index from 0 to 2"):
        labels_and_steps(lambda image: 3, CATCH, 1)


def test_a_warm_start_plays_well_at_once_within_its_buffer_and_resumes(good):
    options = {"env": CATCH, "copies": 8, "buffer": 400, "eval_every": 0, "batch_size": 32}
    options |= CHEAP | {"color": False}
    warm = edgeq.train(demos=good, pretrain=150, steps=320, out="warm", **options)
    cold = edgeq.train(steps=320 + 150 * 16, learning_starts=0, out="cold", **options)
    assert warm.updates == cold.updates
    assert np.mean(warm.scores) > 0.6 > np.mean(cold.scores)
    assert edgeq.train(CATCH, steps=640, out="warm").updates == 150 + 40
    assert 190 < int(metrics(Path("warm"))[-1]["transitions"]) <= 200
    with pytest.raises(EdgeqError, match="did not begin with"):
        edgeq.train(CATCH, demos=good, out="cold")


def test_a_long_file_is_read_only_as_far_as_the_buffer_keeps_it(good, monkeypatch):
    file, read = DemoFile(good), []
    monkeypatch.setattr(file, "read", lambda n: read.append(n) or DemoFile.read(file, n))
    (held := DemoBuffer(file, Settings(buffer=20))).load_best_episodes()
    assert (len(held.replay), held.score) == (10, 1)
    assert len(read) < 8


def test_demonstrations_give_way_before_the_cap_is_passed(monkeypatch):
    rng, resident = np.random.default_rng(0), [100 * MIB]
    monkeypatch.setattr("edgeq.utils.memory.get_tree_rss_bytes", lambda: resident[0] + demos.nbytes)
    own, demos = edgeq.ReplayBuffer(9999), edgeq.ReplayBuffer(9999)
    budget = MemoryBudget(124 * MIB, own, peak_before=2**60)
    for _ in range(600):
        demos.add(rng.integers(256, size=(84, 84), dtype=np.uint8))
    budget.hold(demos)
    assert len(demos) == 599
    resident[0] += 13 * MIB
    budget.hold(demos)
    assert own.max_bytes + demos.nbytes < 2.5 * MIB
    assert len(demos) > 100


def test_demonstrations_that_are_beaten_give_their_room_back(poor):
    options = {"copies": 8, "buffer": 200, "eval_every": 0, "batch_size": 32, "pretrain": 1}
    edgeq.train(CATCH, demos=poor, steps=1600, out="run", **options | CHEAP)
    assert (
        RunDirectory(Path("run")).open_checkpoints().read_newest().notes["counters"]["beat_demos"]
    )
    assert int(metrics(Path("run"))[-1]["transitions"]) > 190


def test_demonstrations_of_something_else_are_refused_before_anything_is_written(good):
    edgeq.record_demos(random=True, env="SpaceInvaders", episodes=1, out="other.demos")
    for fault, command in {
        "shows SpaceInvaders": lambda: edgeq.train("Pong", demos="other.demos", copies=1),
        "use demonstrations of Breakout": lambda: edgeq.train(
            "Breakout", demos="other.demos", copies=1
        ),
        "dead band": lambda: edgeq.train(CATCH, demos=good, dead_band=3),
        "--full-frames": lambda: edgeq.imitate(demos=good, preset="dink"),
        "needs 2 or more": lambda: edgeq.imitate(demos="other.demos"),
        "expert plays Pong": lambda: edgeq.imitate("dagger", demos="other.demos", expert=PONG),
        "with --demos": lambda: edgeq.train(preset="dink"),
        "imports no module": lambda: edgeq.train(demos=good),
        "shows fake_envs": lambda: edgeq.run(PONG, learn=True, demos=good, steps=1),
    }.items():
        with pytest.raises(EdgeqError, match=fault):
            command()
    assert not Path("runs").exists()


def test_the_device_keeps_demonstrations_inside_its_memory_and_across_a_resume(
    catch_bundle, tmp_path
):
    noisy = "fake_envs:NoisyCatch-v0"
    edgeq.record_demos(catch_bundle, env=noisy, episodes=500, out="noisy.demos")
    command = ("run", catch_bundle, "--learn", "--env", noisy, "--out", "loop", "--epsilon", 0.9)
    options = ("--memory", "130MiB", "--demos", "noisy.demos", "--update-every", 40, "--steps", 400)
    first = cli_json(*command, *options, cwd=tmp_path, without=["torch"])
    assert first["updates"] >= 9  # where a cold loop still waits for its buffer to fill
    Path("noisy.demos").unlink()
    learning = cli_json(*command, "--steps", 2400, cwd=tmp_path, without=["torch"])["learning"]
    assert 50 < learning["demonstrated"] < min(2500, learning["transitions"] * 0.7)
    assert max(first["learning"]["peak_rss_bytes"], learning["peak_rss_bytes"]) <= 130 * MIB


def test_fitted_q_iteration_on_the_flat_network_collects_every_fourth_epoch_and_exports():
    edgeq.record_demos(random=True, env=CATCH, full_frames=True, episodes=20, out="full.demos")
    changes = {"network": "flat-256", "rounds": 4, "round_updates": 3, "learning_rate": 1e-4}
    run = edgeq.train(CATCH, preset="dink", demos="full.demos", batch_size=16, **changes).path
    assert [int(row["transitions"]) for row in metrics(run)] == [100, 100, 100, 120]
    bundle = edgeq.export(run, int8=True, episodes=0).path
    image = gymnasium.make(CATCH).reset(seed=0)[0]
    fp32, int8 = (edgeq.Policy.load(bundle, each).q_values(image) for each in ("fp32", "int8"))
    weights = RunDirectory(run).read().graphs["policy"].values()
    hidden = (to_frame(image, shape=(210, 160)) - weights["background"]).ravel() / 64
    for layer in ("hidden", "head.second.0", "head.out"):
        matrix = weights[f"{layer}.weight"]
        values = (matrix.T if layer == "hidden" else matrix) @ hidden + weights[f"{layer}.bias"]
        hidden = values.clip(0)
    np.testing.assert_allclose(fp32, values, atol=1e-4)
    assert np.abs(int8 - fp32).max() < 0.03 * np.abs(fp32).max()
    with pytest.raises(EdgeqError, match="a flat model acts on the device but cannot learn"):
        edgeq.run(bundle, env=CATCH, learn=True)


def test_the_flat_network_is_cloned_and_then_taught_by_a_convolutional_expert(catch_bundle):
    edgeq.record_demos(random=True, env=CATCH, full_frames=True, episodes=5, out="full.demos")
    options = {"preset": "dink", "env": CATCH, "rounds": 2, "round_updates": 1}
    assert edgeq.imitate("bc", **options).updates == 2
    taught = edgeq.imitate("dagger", expert=catch_bundle, **options)
    assert [int(row["transitions"]) for row in metrics(taught.path)] == [20, 40]


def test_the_built_in_studies_have_the_papers_models_and_their_controls():
    Path("export").symlink_to(PONG.parent)
    for name, demos in (("dink", "human-full.demos"), ("dink-conv", "human.demos")):
        options = {"env": "SpaceInvaders", "episodes": 1, "full_frames": name == "dink"}
        edgeq.record_demos(random=True, out=demos, **options)
        cells = Grid(read_study_file(name, {"seeds": 1})).cells
        assert {(cell.task.shifts.sticky, cell.episodes) for cell in cells} == {(0.15, 50)}
        assert [
            (c.settings.method if c.settings.imitates else "q", c.start.data) for c in cells
        ] == [
            *[("q", "demos"), ("bc", "demos"), ("q", "bc")],
            *[("dagger", "demos"), ("q", "dagger"), ("q", "random")],
        ]


def test_the_control_from_random_play_also_holds_the_best_action():
    edgeq.record_demos(random=True, env="fake_envs:Echo-v0", episodes=2, out="echo.demos")
    Path("echo.toml").write_text(
        """
        env = "fake_envs:Echo-v0"
        demos = "echo.demos"
        data = "random"
        steps = 32
        augment = false
        action_history = false
        buffer = 200
        episodes = 5
        seeds = 1
        """
    )
    cli_json("study", "echo.toml", "--out", "out", cwd=Path.cwd())
    (path,) = StudyDirectory(Path("out")).list_cell_files()
    assert np.median(read_cell(path).outcome.run.held_scores) == 30  # ten steps of action 3
    assert "| one action held |" in edgeq.report("out").files.markdown.read_text()


def test_a_study_of_warm_starts_makes_each_teacher_and_its_play(poor, catch_bundle):
    Path("warm.toml").write_text(
        f"""
        env = "{CATCH}"
        demos = {json.dumps(str(poor))}
        expert = {json.dumps(str(catch_bundle))}
        top = 10
        data = "dagger"
        preset = "warm"
        pretrain = 60
        steps = 64
        augment = false
        action_history = false
        buffer = 200
        episodes = 10
        seeds = 1
        bc = {{ rounds = 1, round_updates = 5, augment = false }}
        dagger = {{ rounds = 4, round_updates = 30, eval_games = 25, augment = false }}
        """
    )
    assert len(cli_json("study", "warm.toml", "--out", "out", cwd=Path.cwd())["cells"]) == 3
    runs = [read_cell(path).outcome.run for path in StudyDirectory(Path("out")).list_cell_files()]
    clone, dagger, q_network = runs
    assert [run.demos.player for run in runs] == ["random", "random", "dagger"]
    assert {(run.demos.transitions, run.basis.episodes) for run in runs} == {(50, 10)}
    assert q_network.demos.source_score > 0 > np.mean(clone.scores["fp32"])
    assert np.mean(dagger.expert_scores) > 0.5
    report = edgeq.report("out").files.markdown.read_text()
    assert re.search(r"\| DAgger \|.* - \| - \|\n\| Q from DAgger \|.* 50 \|", report)
