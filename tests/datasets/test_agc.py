"""Import of the Atari Grand Challenge, tested on logs and screens generated in the emulator."""

import functools
import io
import multiprocessing
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import ale_py
import numpy as np
import pytest
from helpers import cli, cli_json
from PIL import Image

import edgeq
from edgeq import EdgeqError
from edgeq.datasets.agc.dataset import Dataset
from edgeq.datasets.agc.logs import GAMES, read_log
from edgeq.datasets.agc.reconstruction import Emulator, InitialStateSearch
from edgeq.datasets.agc.screens import ALE_GRAYS, JAVATARI_COLORS
from edgeq.envs.factory import find_rom
from edgeq.envs.preprocessing import to_frame
from edgeq.storage.demo_file import DemoFile

VERSION_1, VERSION_2 = "{},{}, {}, {}, {}", "{},{},{},{:d},{}"


@functools.cache
def generate_rollout(game, frames, offset=0, bomb_seed=None):
    """Return the log rows, gray screens and color indices of a rollout that holds each action."""
    ale, rng = ale_py.ALEInterface(), np.random.default_rng(1)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(str(ale_py.roms.get_rom_path(find_rom(GAMES[game]))))
    if bomb_seed is not None:
        ale.setRAM(0x6A, bomb_seed)
    choices = [each.value for each in ale.getMinimalActionSet()] + [2]
    keys, rows, grays, indices = rng.choice(choices, frames).repeat(10), [], [], []
    reward = score = 0
    while len(rows) < frames and not (rows and rows[-1][3]):
        rows.append((len(rows), reward, score := score + reward, ale.game_over(), keys[len(rows)]))
        grays.append(ale.getScreenGrayscale())
        indices.append(ale.getScreen() // 2)
        reward = ale.act(ale_py.Action(rows[-1][4])) if len(rows) > offset else 0
    return rows, grays, indices


def format_log(rows, style=VERSION_1):
    lines = ["db traj id : 7", "frame,reward,score,terminal, action"]
    return "\n".join(lines + [style.format(*row) for row in rows]) + "\n"


def write_episode(game, number, rows, indices=(), style=VERSION_1, first=0, shift=0):
    (logs := Path("agc/trajectories", game)).mkdir(parents=True, exist_ok=True)
    (logs / f"{number}.txt").write_text(format_log(rows, style))
    for frame, each in enumerate(indices, first):
        (screens := Path("agc/screens", game, str(number))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(JAVATARI_COLORS[np.roll(each, shift, 0)]).save(screens / f"{frame}.png")


def read_only_episode(result):
    file = DemoFile(result.path)
    assert len(file.summaries) == 1
    return file.read(0), np.stack([*file.read(0).frames(file.task.observation_spec.frame_shape)])


@pytest.mark.parametrize("game", GAMES)
def test_the_palette_matches_the_emulators_gray_levels(game):
    _, grays, indices = generate_rollout(game, 90)
    np.testing.assert_array_equal(ALE_GRAYS[np.array(indices[1:])], grays[1:])


@pytest.mark.parametrize(
    ("style", "first", "shift", "archive_format"),
    [(VERSION_1, 1, 0, None), (VERSION_2, 0, 3, "gztar"), (VERSION_2, 0, 0, "zip")],
)
def test_frame_skip_sums_rewards_and_pairs_each_screen_with_the_next_action(
    style, first, shift, archive_format
):
    rows, grays, indices = generate_rollout("spaceinvaders", 90)
    keys = [4] * 4 + [3, 1, 1, 1] + [12, 12, 0, 0] + [2] * 4 + [0] * 30
    rewards = {1: 5, 4: 10, 5: 20, 42: 30}
    rows = [(n, rewards.get(n, 0), 65, n == 42, keys[n]) for n in range(43)]
    write_episode("spaceinvaders", 3, rows, indices[:43], style, first, shift)
    source = shutil.make_archive("packed", archive_format, "agc") if archive_format else "agc"
    episode, frames = read_only_episode(edgeq.import_demos(source))
    assert episode.steps["action"][:4].tolist() == [3, 1, 5, 0]  # LEFT, FIRE, LEFTFIRE, and not UP
    assert episode.steps["reward"].tolist() == [15, 20, *[0] * 8, 30]
    assert episode.steps["flags"].nonzero()[0].tolist() == [10]
    expected = [
        to_frame(grays[row - 1], grays[row], shape=(84, 84)) for row in [*range(4, 41, 4), 42]
    ]
    np.testing.assert_array_equal(frames[1:, :80], np.stack(expected)[:, :80])
    assert (episode.summary.source_frames, episode.summary.source_score) == (43, 65)


def test_a_log_without_screens_is_reconstructed_from_an_unknown_initial_state():
    rows, grays, _ = generate_rollout("spaceinvaders", 4000, offset=5, bomb_seed=150)
    write_episode("spaceinvaders", 1, rows)
    result = edgeq.import_demos("agc", full_frames=True)
    episode, frames = read_only_episode(result)
    assert rows[-1][3]
    assert episode.summary.score == rows[-1][2] > 50
    assert (frames != grays[-len(frames) :]).mean() < 0.002  # a bomb that hits nothing may differ
    assert len(frames) == len(rows) - 6
    assert np.count_nonzero(episode.steps["flags"]) == 3  # lives


def test_a_replay_that_ends_early_is_kept_only_to_its_last_reward():
    rows, _, _ = generate_rollout("spaceinvaders", 4000, offset=5, bomb_seed=150)
    longer = [(*row[:3], False, row[4]) for row in rows]
    longer += [(len(rows) + n, 0, rows[-1][2], n == 99, 0) for n in range(100)]
    log = read_log(format_log(longer).encode(), "", "")
    emulator, complete_log = Emulator("space_invaders"), read_log(format_log(rows).encode(), "", "")
    (search := InitialStateSearch(emulator, complete_log)).run(thorough=True)
    assert search.match.is_complete
    assert emulator.measure_match(log, search.start) == (
        False,
        search.match.reward_count,
        log.rewards.nonzero()[0][-1],
    )


def test_only_synchronized_rows_are_kept_and_skipped_logs_are_listed(tmp_path):
    rows, _, _ = generate_rollout("mspacman", 900, offset=2)
    reward_rows = [row[0] for row in rows if row[1]]
    desynchronized = [(*row[:4], row[4] * (row[0] < reward_rows[5] + 1)) for row in rows]
    desynchronized[reward_rows[5] + 1] = (
        reward_rows[5] + 1,
        70,
        *desynchronized[reward_rows[5] + 1][2:],
    )
    write_episode("mspacman", 1, desynchronized)
    write_episode("mspacman", 2, [(n, 7 * (n % 9 == 8), 0, False, 0) for n in range(60)])
    write_episode("mspacman", 3, rows[:30])
    write_episode("mspacman", 4, [])
    result = cli_json(
        "demos", "import", "agc", "--out", "é a.demos", cwd=tmp_path, without=["torch"]
    )
    [episode] = result["episodes"]
    assert reward_rows[5] - 4 <= episode["frames"] <= reward_rows[5] + 4 < episode["source_frames"]
    assert episode["score"] == rows[reward_rows[5]][2] < episode["source_score"]
    assert list(result["skipped"]) == ["mspacman/2", "mspacman/3", "mspacman/4"]
    # The last step is not terminal.
    assert not DemoFile(Path("é a.demos")).read(0).steps["flags"][-1]


def test_the_best_are_chosen_by_their_logged_scores_and_a_game_by_its_name():
    for game in GAMES:
        for number, score in enumerate([30, 50, 10, 40]):
            write_episode(
                game,
                number,
                [(n, 0, score, False, 0) for n in range(5)],
                generate_rollout(game, 90)[2][:5],
            )
    with pytest.raises(EdgeqError, match=r"several games.*Qbert"):
        edgeq.import_demos("agc")

    def import_sources(**options):
        return [each["source"] for each in edgeq.import_demos("agc", **options).episodes]

    assert import_sources(env="video-pinball", top=2) == ["pinball/1", "pinball/3"]
    assert import_sources(env="MontezumaRevenge", min_score=30) == [
        f"revenge/{n}" for n in (1, 3, 0)
    ]
    with pytest.raises(EdgeqError, match="best score in agc is 50"):
        import_sources(env="qbert", min_score=51)
    Path("agc/screens/qbert/1/2.png").write_bytes(b"not an image")
    Path("agc/screens/mspacman/1/2.png").unlink()
    for env, message in (("qbert", r"1/2\.png is not a screen"), ("MsPacman", "lacks screen 2")):
        with pytest.raises(EdgeqError, match=message):
            edgeq.import_demos("agc", env=env, full_frames=True, out="none.demos")
    assert not Path("none.demos").exists()


def write_six_short_episodes():
    for number in range(6):
        write_episode(
            "qbert",
            number,
            [(n, 0, 9, False, 0) for n in range(5)],
            generate_rollout("qbert", 90)[2][:5],
        )


def test_a_killed_worker_is_reported_and_leaves_no_file(monkeypatch):
    write_six_short_episodes()
    convert_log = Dataset.convert_log

    def kill_worker_on_log_3(dataset, number, thorough):
        if number == 3:
            signal.raise_signal(signal.SIGKILL)
        return convert_log(dataset, number, thorough)

    monkeypatch.setattr(Dataset, "convert_log", kill_worker_on_log_3)
    with pytest.raises(EdgeqError, match="a worker was killed"):
        edgeq.import_demos("agc", out="out.demos")
    assert not multiprocessing.active_children()
    assert [path.name for path in Path().iterdir()] == ["agc"]


def test_the_workers_of_a_killed_import_end_with_it():
    write_six_short_episodes()
    script = (
        "import edgeq, os; edgeq.import_demos('agc', progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    # The workers inherit the pipe, so this returns only when all have exited.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert result.returncode == -signal.SIGKILL


def test_the_workers_of_a_failed_import_exit_cleanly():
    write_six_short_episodes()
    workers = []

    def fail(*_):
        workers.extend(multiprocessing.active_children())
        raise EdgeqError("enough")

    with pytest.raises(EdgeqError, match="enough"):
        edgeq.import_demos("agc", progress=fail)
    assert {worker.exitcode for worker in workers} == {0}


ROWS = [(0, 0, 0, False, 3), (1, 5, 5, False, 11), (2, 0, 5, True, 0)]
VALID_LOG = format_log(ROWS)


@pytest.mark.parametrize(
    "text",
    [
        format_log(ROWS, VERSION_2),
        "\ufeff" + VALID_LOG.replace("\n", "\r\n") + "\r\n",
        VALID_LOG.replace("\n", "\r"),
        VALID_LOG.replace(",", ";").replace(": 7", ": 7;;;;").upper(),
        VALID_LOG.replace(",", "\t").replace("\n", "\t\n"),
        VALID_LOG.replace("frame,", '"frame",').replace(" 5,", ' "5.0",'),
        VALID_LOG.partition("\n")[2].rstrip(),
        "\n".join(",".join(line.split(",")[::-1]) for line in VALID_LOG.splitlines()),
    ],
)
def test_a_log_parses_in_any_spreadsheet_dialect(text):
    log = read_log(text.encode(), "", "")
    assert (log.rewards.tolist(), log.keys.tolist()) == ([0, 5, 0], [3, 11, 0])
    assert (log.score, log.ended) == (5, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" 11", " 18", "line 4: action is 18"),
        ("1,5,", "1,five,", "line 4: reward is 'five'"),
        ("1,5,", "1,1.000,", "line 4: reward is '1.000'"),
        ("2,0,", "3,0,", "line 5: frame 3 follows frame 1"),
        (", True, 0", "", "line 5: it has 3 values"),
        ("score", "points", "line 2: the header must name score"),
    ],
)
def test_a_malformed_log_is_reported_with_its_line_number(old, new, message, tmp_path):
    write_episode("qbert", 12, [])
    Path("agc/trajectories/qbert/12.txt").write_text(VALID_LOG.replace(old, new))
    result = cli("demos", "import", "agc", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"qbert/12.txt, {message}" in result.stderr


def test_no_archive_member_is_extracted(tmp_path):
    write_episode("qbert", 1, ROWS, generate_rollout("qbert", 90)[2][:3])
    with tarfile.open("odd.tar", "w") as archive:
        archive.add("agc", "../up")
        archive.addfile(tarfile.TarInfo(f"{tmp_path}/planted"), io.BytesIO())
        (link := tarfile.TarInfo("trajectories/qbert/2.txt")).type = tarfile.SYMTYPE
        link.linkname = str(tmp_path / "agc/trajectories/qbert/1.txt")
        archive.addfile(link)
    before = set(tmp_path.parent.glob("up")) | set(tmp_path.rglob("*"))
    assert len(edgeq.import_demos("odd.tar", out="one.demos").episodes) == 1
    after = set(tmp_path.parent.glob("up")) | set(tmp_path.rglob("*"))
    assert after - before == {tmp_path / "one.demos"}
    Path("cut.tar").write_bytes(Path("odd.tar").read_bytes()[:2800])
    with pytest.raises(EdgeqError, match="cannot be read"):
        edgeq.import_demos("cut.tar")
