"""What each release stored. 0.1.0 wrote its loop from the shipped Pong, with most weights zero."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, in_process
from released import FIXTURES, RELEASED_CATCH, contents, unpack

import edgeq
from edgeq.experiments.reports.sources import gather
from edgeq.storage.loop_directory import LoopDirectory


@pytest.fixture
def loop():
    unpack("loop-format-1.tar.xz")
    return Path("loop")


def test_a_format_1_bundle_acts_and_learns(loop):
    bundle = loop / "base.edgeq"
    assert edgeq.doctor(bundle).healthy
    assert edgeq.Policy.load(bundle).task.dead_band == 0
    for dense_only in (False, True):
        result = edgeq.run(bundle, learn=True, buffer=100, steps=100, dense_only=dense_only)
        assert result.updates == 13
        assert not result.learning["stopped"]


def test_a_format_1_loop_resumes_with_its_replay_and_options(loop):
    before = LoopDirectory(loop).open_checkpoints().read_newest().load_arrays("learner", "weights")
    result = edgeq.run(learn=True, out=loop, steps=1_100)
    assert (result.steps, result.learning["transitions"]) == (1_100, 1_099)
    assert "never FIRE" in result.protocol
    after = LoopDirectory(loop).open_checkpoints().read_newest().load_arrays("learner", "weights")
    assert 0 < np.abs(after["head.out.bias"] - before["head.out.bias"]).max() < 0.1
    assert edgeq.doctor(edgeq.export(loop, episodes=0).path).healthy


def test_a_format_1_run_resumes(catch_run):
    run = Path(shutil.copytree(catch_run, "run"))
    description = json.loads((run / "run.json").read_text()) | {"format": 1}
    del description["task"]["dead_band"]  # all that format 2 added
    (run / "run.json").write_text(json.dumps(description))
    assert edgeq.train(CATCH, out=run, steps=6_400).updates == (6_400 - 200) // 16


def find_lost_fields(now, then, path=""):
    """What `now` has lost or changed. It may have gained fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [
            lost
            for key in then
            for lost in find_lost_fields(now.get(key), then[key], f"{path}/{key}")
        ]
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return [
            lost for pair in zip(now, then, strict=True) for lost in find_lost_fields(*pair, path)
        ]
    return [] if now == then else [path]


def test_this_release_has_its_fixture():
    assert (FIXTURES / f"release-{edgeq.__version__}.tar.xz").exists(), "run tests/released.py"


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("release-*")))
def test_all_that_a_release_stored_opens_whole_and_goes_on(name):
    unpack(name)
    # The label of a host from 0.2.0 now says what it lacks.
    expected = Path("contents.json").read_text().replace("(x86_64)", "(x86_64, model not recorded)")
    assert find_lost_fields(contents(), json.loads(expected)) == []
    assert edgeq.doctor("model.edgeq").healthy
    assert edgeq.train(RELEASED_CATCH, out="run", steps=332).updates == (332 - 64) // 16
    resumed = edgeq.run(learn=True, env=RELEASED_CATCH, out="loop", steps=332)
    assert (resumed.steps, resumed.learning["demonstrated"]) == (332, 15)
    assert (
        len(
            edgeq.record_demos(
                random=True, env=RELEASED_CATCH, episodes=1, out="play.demos"
            ).episodes
        )
        == 4
    )
    planned = edgeq.study("study.toml", out="study", plan=True).cells
    assert [cell.status for cell in planned if "timed" not in cell.name] == ["done", "done"]
    assert edgeq.report().problems == []


def test_a_loop_that_kept_no_new_weights_is_exported_as_a_loop():
    unpack("release-0.2.0.tar.xz")
    assert in_process("export", "loop", "--episodes", 0, "--out", "kept.edgeq").returncode == 0
    results = gather(["kept.edgeq"])
    assert ([loop.steps for loop in results.loops], results.runs) == ([300], [])
