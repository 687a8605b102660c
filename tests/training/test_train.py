import csv
import json
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, QUICK, cli_json, load_checkpoint, start, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import edgeq
from edgeq import EdgeqError
from edgeq.config.presets import PRESETS
from edgeq.config.settings import Settings
from edgeq.storage.metrics_file import read_metrics
from edgeq.storage.run_directory import RunDirectory
from edgeq.training.learner import TorchLearner
from edgeq.training.metrics import Metrics
from edgeq.training.planning import choose_settings
from edgeq.training.update_thread import UpdateThread
from edgeq.utils.files import lock_directory


def read_rows(path):
    with Path(path, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_training_learns_to_catch(catch_run):
    assert edgeq.evaluate(catch_run, env=CATCH, episodes=100, epsilon=1).mean < -0.3
    assert edgeq.evaluate(catch_run, env=CATCH, episodes=100).mean > 0.9


def test_a_seed_decides_the_result(monkeypatch):
    def result(seed):
        run = edgeq.train("pong", seed=seed, steps=480, **QUICK | {"copies": 4})
        return load_checkpoint(run.path)[0].load_arrays()

    first = result(1)
    is_due = property(lambda run: run.counters.steps % 112 == 0)  # saving changes no result
    monkeypatch.setattr("edgeq.training.run_state.RunState.is_save_due", is_due)
    np.testing.assert_equal(result(1), first)
    assert not np.array_equal(result(2)["weights/hidden.bias"], first["weights/hidden.bias"])
    assert sorted(path.name for path in Path("runs").iterdir()) == [
        "pong-stack",
        "pong-stack-2",
        "pong-stack-3",
    ]


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_each_preset_without_demonstrations_trains_and_logs(preset):
    changes = {"steps": 400, "copies": 16, "learning_starts": 200, "eval_every": 400}
    run = edgeq.train("fake_envs:NoisyCatch-v0", preset=preset, state="hybrid", **changes)
    assert (run.steps, run.updates) == (400, 200 // 4)
    (row,) = read_rows(run.path)
    assert float(row["td_error"]) > 0
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in board.Scalars("eval_score")] == [
        (400, float(row["eval_score"]))
    ]


def test_replay_holds_the_chosen_action_under_a_delay_and_never_joins_two_starts():
    options = {"out": "run", "copies": 1, "n_step": 1, "clip_rewards": False, "delay": 1}
    edgeq.train("fake_envs:Echo-v0", steps=16, **options)
    edgeq.train("fake_envs:Echo-v0", steps=40, out="run")
    batch = load_checkpoint("run")[1].sample(2000, np.random.default_rng(0))
    shown, next_shown = batch.windows[:, -1, 0, 0], batch.next_windows[:, -1, 0, 0]
    assert (next_shown == shown + 1).all()
    chosen = dict(zip(batch.ids, batch.actions, strict=True))
    assert len(chosen) > 30
    for step, paid, count in zip(batch.ids, batch.returns, shown - 100, strict=True):
        assert paid == (chosen[step - 1] if count else 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_with_its_replay_and_its_skill(number, tmp_path, catch_run):
    _, replay = load_checkpoint(catch_run)
    shutil.copytree(catch_run, "run")
    process = start("train", CATCH, "--out", "run", "--steps", "1M", "--json", cwd=tmp_path)
    wait_for(lambda: int(read_rows("run")[-1]["steps"]) > 6000, process)
    process.send_signal(number)
    out, _ = process.communicate()
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert (
            json.loads(out)["steps"] == load_checkpoint("run")[0].notes["counters"]["steps"] >= 8000
        )

    before = load_checkpoint("run")[0].notes["counters"]
    total = before["steps"] + 800
    after = cli_json("train", CATCH, "--out", "run", "--steps", total, cwd=tmp_path)
    assert (after["steps"], after["updates"]) == (total, before["updates"] + 50)
    assert after["scores"][: len(before["scores"])] == before["scores"]
    assert np.mean(after["scores"][len(before["scores"]) :]) > 0.7
    resumed, grown = load_checkpoint("run")
    assert resumed.load_arrays()["step/hidden.weight"] == after["updates"]
    assert len(grown) > len(replay) + 600
    steps = [int(row["steps"]) for row in read_rows("run")]
    assert steps == sorted(set(steps))
    assert steps[-1] == total


def test_only_a_long_run_cools_before_its_final_decay():
    short, long = (PRESETS["fast"].changed({"steps": steps}) for steps in ("400k", "2M"))
    uncooled = replace(short, cooling_steps=0)
    for steps in range(0, 400_001, 1_000):
        assert short.get_learning_rate(steps) == uncooled.get_learning_rate(steps)
    rates = [long.get_learning_rate(steps) for steps in (0, 240_000, 1_200_000, 2_000_000)]
    assert rates == pytest.approx([5e-4, 5e-4, 1e-4, 0])


def test_a_buffer_that_cannot_fit_is_refused_with_the_largest_that_does(monkeypatch):
    monkeypatch.setattr("edgeq.utils.memory.get_available_memory", lambda: 2**30)
    with pytest.raises(EdgeqError, match=r"needs 52\.\d GiB .* --buffer 1\d{4}\b"):
        edgeq.train(buffer="1M", storage="states", copies=4)
    with pytest.raises(EdgeqError, match="compressed buffer of 1,000,000"):
        edgeq.train("fake_envs:NoisyCatch-v0", buffer="1M")
    assert not Path("runs").exists()


def test_a_run_is_not_continued_as_something_else(catch_run):
    for changes, message in [
        ({"env": CATCH, "state": "diff"}, "began with state 'stack'"),
        ({"env": CATCH, "delay": 1}, "began with the environment"),
        ({}, "pass it"),
    ]:
        with pytest.raises(EdgeqError, match=message):
            edgeq.train(out=catch_run, **changes)
    with lock_directory(catch_run), pytest.raises(EdgeqError, match="another edgeq"):
        edgeq.train(CATCH, out=catch_run)


def test_a_directory_of_other_files_is_left_alone():
    Path("notes.txt").write_text("mine")
    with pytest.raises(EdgeqError, match="not a run's"):
        edgeq.train(out=".")


def test_divergence_stops_the_run_and_is_not_saved():
    with pytest.raises(EdgeqError, match="diverged"):
        edgeq.train(CATCH, out="run", steps=600, learning_rate=1e30, **QUICK)
    assert all(
        np.isfinite(array).all() for array in load_checkpoint("run")[0].load_arrays().values()
    )


def test_naming_the_preset_again_keeps_a_resumed_runs_buffer_and_steps(catch_run):
    stored = RunDirectory(catch_run).read()
    stored = replace(stored, settings=PRESETS["paper"].changed({"buffer": "1M", "steps": "9M"}))
    assert choose_settings(stored, "paper", {"buffer": None}) == stored.settings
    assert choose_settings(stored, "paper", {"buffer": "2M"}).buffer == 2_000_000


def test_naming_a_preset_resumes_a_run_from_before_its_values_changed(catch_run):
    stored = replace(RunDirectory(catch_run).read(), settings=Settings(steps=400_000, copies=16))
    assert choose_settings(stored, "fast", {}) == stored.settings


def test_the_result_is_the_same_whichever_thread_prepares_a_batch(monkeypatch):
    def result():
        run = edgeq.train(CATCH, steps=400, **QUICK | {"update_every": 4, "target_period": 6})
        return load_checkpoint(run.path)[0].load_arrays()

    def slow_learn(self, lesson, rate, learn=TorchLearner.update):
        helped.append("next_q" in lesson.ready)
        time.sleep(0.02)
        return learn(self, lesson, rate)

    helped = []
    monkeypatch.setattr(TorchLearner, "update", slow_learn)
    shared = result()
    assert any(helped)
    monkeypatch.setattr(UpdateThread, "_prepare_while_waiting", lambda *_: None)
    np.testing.assert_equal(result(), shared)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.upper().replace(",", "\t").strip(),
        lambda text: text.replace(",", ", ") + "6400,3\0\0\0",
    ],
)
def test_metrics_that_were_saved_again_read_the_same(save):
    text = "steps,seconds,score,transitions\n2016,1.5,,1900\n4000,2.25,-20.625,3800\n"
    (path := Path("metrics.csv")).write_text(save(text))
    assert read_metrics(path)[1] == {
        "steps": 4000,
        "seconds": 2.25,
        "score": -20.625,
        "transitions": 3800,
    }
    Metrics(Path(), ["steps", "seconds", "score", "transitions"], completed=4000).close()
    assert path.read_text() == text
    path.write_text(noted := text.replace("\n", ",lr halved\n"))
    Metrics(Path(), ["steps", "seconds", "score", "transitions"], completed=4000).close()
    assert path.read_text() == noted
    path.write_text(text.replace("4000", "4.000"))
    with pytest.raises(EdgeqError, match="line 3"):
        read_metrics(path)
