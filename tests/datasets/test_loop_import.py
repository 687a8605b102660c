"""A loop's replay as a `.demos` file, against a log of what the agent was given."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, PONG, cli, in_process, start, wait_for
from released import unpack

import edgeq
from edgeq import EdgeqError, OnlineAgent
from edgeq.datasets import loop_replay
from edgeq.envs.base import Shifts, Step
from edgeq.replay.steps import TERMINAL
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.demo_selection import require_matching_demos

NO_UPDATES = {"update_every": 10**6}


def play(bundle, out, episodes, **options):
    """Give a loop `episodes` of (length, ending). Return each one's frames and step fields."""
    rng, played = np.random.default_rng(len(episodes)), []
    with OnlineAgent(bundle, out=out, epsilon=1, **NO_UPDATES, **options) as agent:
        for length, ending in episodes:
            frames, steps, action = [], [], 0
            for index in range(length + 1):
                frames.append(np.full((84, 84), rng.integers(256), np.uint8))
                reward, is_last = float(index and rng.integers(-3, 9)), index == length
                is_terminal = is_last and ending == "terminated"
                steps.append((action, reward, is_terminal))
                flags = index == 0, is_terminal, is_last and ending != "stopped"
                agent.observe(Step(*(np.array([each]) for each in (frames[-1], reward, *flags))))
                action = agent.choose_action()
            played.append((np.stack(frames), steps[1:]))
    return played


def read_transitions(frames, steps):
    return [(frames[i].tobytes(), *step, frames[i + 1].tobytes()) for i, step in enumerate(steps)]


def read_file(path):
    """Return the transitions of each episode in the file at `path`."""
    file = DemoFile(Path(path))
    return [
        read_transitions(
            [*episode.frames((84, 84))],
            [(action, reward, flags == TERMINAL) for reward, action, flags, _ in episode.steps],
        )
        for episode in map(file.read, range(len(file.summaries)))
    ]


def write_variant(bundle, path, **changes):
    bundle = read_bundle(bundle)
    write_bundle(replace(bundle, task=replace(bundle.task, **changes)), Path(path))
    return path


def test_replay_is_imported_exactly_and_partial_episodes_have_no_score(catch_bundle):
    first_start = [(30, "terminated"), (7, "terminated"), (40, "truncated"), (9, "stopped")]
    played = play(catch_bundle, "loop", first_start, buffer=100)
    played += play(None, "loop", [(1, "terminated"), (20, "terminated"), (5, "stopped")])
    result = edgeq.import_demos("loop")
    expected = [read_transitions(*episode) for episode in played]
    expected[0] = expected[0][12:]  # 112 transitions were played
    assert read_file(result.path) == expected
    is_partial = [episode["is_partial"] for episode in result.episodes]
    assert is_partial == [True, False, False, True, False, False, True]
    scores = [sum(step[1] for step in played[index][1]) for index in (1, 2, 4, 5)]
    file = DemoFile(result.path)
    assert file.is_experience
    assert file.material.source_score == np.mean(scores)
    text = in_process("demos", "info").stdout
    assert "(3 partial, with no score) and 100 transitions" in text
    assert f"mean score of {np.mean(scores):.1f}" in text
    assert "It is experience" in text

    for source in ("loop", result.path):
        best = edgeq.import_demos(source, top=10)
        assert [episode["score"] for episode in best.episodes] == scores
        assert best.is_experience
    with pytest.raises(EdgeqError, match="would be lost"):
        edgeq.import_demos("loop", out=result.path)


def test_a_task_without_episodes_is_cut_into_pieces(catch_bundle, monkeypatch):
    monkeypatch.setattr(loop_replay, "MAX_PARTIAL_TRANSITIONS", 20)
    (played,) = play(catch_bundle, "loop", [(47, "stopped")])
    pieces = read_file(edgeq.import_demos("loop").path)
    transitions = read_transitions(*played)
    assert pieces == [transitions[:20], transitions[20:40], transitions[40:]]
    with pytest.raises(EdgeqError, match="only partial episodes"):
        edgeq.import_demos("loop", top=1)


def test_robots_with_other_cameras_pool(catch_bundle):
    task = read_bundle(catch_bundle).task
    other_camera = {
        "picture_shape": (120, 160, 3),
        "layout": replace(task.layout, pixel_format="BGR", array_shape=None, crop=(0, 0, 100, 120)),
        "shifts": Shifts(brightness=30),
        "dead_band": 4,
        "forbidden": ("2",),
        "env_args": {"noise": 3},
    }
    episodes = [(6, "terminated"), (3, "stopped")]
    played = play(write_variant(catch_bundle, "a.edgeq", **other_camera), "a", episodes)
    played += play(catch_bundle, "b", episodes[:1])
    edgeq.import_demos("b", out="b.demos")
    for sources in (["a", "b", "./a"], ["a", "b.demos"]):
        assert in_process("demos", "import", *sources).returncode == 0
        file = DemoFile(edgeq.demos_info().path)
        assert read_file(file.path) == [read_transitions(*episode) for episode in played]
    assert (file.task.shifts, file.task.env_args, file.task.forbidden) == (Shifts(), {}, ("2",))
    require_matching_demos(file, task)

    play(write_variant(catch_bundle, "c.edgeq", actions=("A", "B", "C")), "c", episodes)
    edgeq.record_demos(random=True, env=CATCH, color=False, episodes=1, out="shown.demos")
    Path("empty").mkdir()
    for source, message in (
        ("c", r"c shows .* \('A', 'B', 'C'\), and a is"),
        ("shown.demos", "shown.demos holds demonstrations and a holds experience"),
        ("empty", "empty is not a loop's directory"),
    ):
        with pytest.raises(EdgeqError, match=message):
            edgeq.import_demos("a", source, out="refused.demos")
    assert not Path("refused.demos").exists()


def test_clipped_rewards_are_declared_and_not_used_as_true_ones():
    ((_, steps), _) = play(PONG, "loop", [(20, "terminated"), (2, "stopped")])
    result = edgeq.import_demos("loop", out="clipped.demos")
    assert result.episodes[0]["score"] == sum(np.clip(step[1], -1, 1) for step in steps)
    assert "clipped each reward" in in_process("demos", "info").stdout
    with pytest.raises(EdgeqError, match="has clipped rewards"):
        edgeq.train(demos="clipped.demos", clip_rewards=False)


def test_minari_keeps_the_kind_and_the_partial_episodes(catch_bundle, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))
    play(catch_bundle, "loop", [(4, "terminated"), (3, "stopped")])
    original = edgeq.import_demos("loop")
    restored = edgeq.import_demos(edgeq.export_demos().dataset_id)
    assert (restored.episodes, restored.is_experience) == (original.episodes, True)


def test_a_lost_segment_loses_only_the_older_replay(catch_bundle, caplog):
    played = [play(catch_bundle, "loop", [(31, "terminated")])[0] for _ in range(3)]
    oldest = min(Path("loop/checkpoints").glob("replay-*"))
    source = loop_replay.LoopSource(loop_replay.LoopDirectory(Path("loop")))
    content = oldest.read_bytes()
    oldest.unlink()  # as a running loop does
    skipped, *episodes = source.read_episodes([0, 1, 2], Path())
    assert "evicted" in skipped[1]
    assert [episode.summary.transitions for episode in episodes] == [31, 31]

    oldest.write_bytes(content[:100] + bytes(8) + content[108:])
    assert read_file(edgeq.import_demos("loop").path) == [
        read_transitions(*episode) for episode in played[1:]
    ]
    assert f"{oldest} is damaged" in caplog.text
    shutil.rmtree("loop/checkpoints")
    with pytest.raises(EdgeqError, match="checkpoints of loop are missing"):
        edgeq.import_demos("loop")


def test_a_running_loop_is_imported_without_torch(catch_bundle):
    options = ["--env", CATCH, "--hz", 100, "--buffer", 200, "--checkpoint-seconds", 0.2]
    with start("run", catch_bundle, "--learn", "--out", "loop", *options, cwd=".") as process:
        try:
            wait_for(lambda: len([*Path("loop").glob("checkpoints/replay-*")]) > 1, process)
            done = cli("demos", "import", "loop", cwd=".", without=["torch", "onnx"])
            assert done.returncode == 0, done.stderr
            assert process.poll() is None
        finally:
            process.terminate()
    whole = [episode for episode in edgeq.demos_info().episodes if not episode["is_partial"]]
    assert {(episode["transitions"], abs(episode["score"])) for episode in whole} == {(5, 1)}


@pytest.mark.parametrize("fixture", ["loop-format-1.tar.xz", "release-0.2.0.tar.xz"])
def test_a_released_loop_is_imported_whole(fixture):
    unpack(fixture)
    learning = edgeq.status("loop").learning
    transitions = DemoFile(edgeq.import_demos("loop").path).transitions
    assert transitions == learning["transitions"] - learning.get("demonstrated", 0)
    assert not any(DemoFile(path).is_experience for path in Path().glob("*.demos"))
