import os
import pty
import signal
from pathlib import Path

import pytest
from helpers import CATCH, PONG, QUICK, cli, cli_json, in_process, set_options, start

from edgeq.cli.main import main


def test_the_main_workflow_needs_no_paths_and_only_train_and_export_need_torch(tmp_path):
    trained = cli(
        "train", CATCH, "--steps", "480", "--state", "diff", *set_options(QUICK), cwd=tmp_path
    )
    assert "Finished at 480 steps" in trained.stdout
    device_options = {"cwd": tmp_path, "without": ["torch", "onnx", "ale_py"]}
    assert len(cli_json("eval", "--env", CATCH, "--episodes", 3, **device_options)["scores"]) == 3

    exported = cli("export", "--int8", "--env", CATCH, cwd=tmp_path)
    assert exported.stderr.splitlines()[0] == "Using runs/catch-v0-diff, the newest here"
    assert [line.split()[0] for line in exported.stdout.splitlines()[:3]] == [
        "size",
        "fp32",
        "int8",
    ]

    run_result = cli_json("run", "--env", CATCH, "--steps", "60", **device_options)
    assert (run_result["steps"], run_result["updates"], len(run_result["scores"])) == (60, 0, 10)
    assert run_result["protocol"].endswith("int8")


def test_json_is_alone_on_stdout_even_if_the_environment_prints(tmp_path):
    assert cli_json("train", "fake_envs:Echo-v0", "--steps", 192, cwd=tmp_path)["steps"] == 192


def test_a_terminal_shows_a_progress_bar_and_ctrl_c_prints_a_summary(tmp_path):
    reader, writer = pty.openpty()
    process = start("run", "--steps", "1M", cwd=tmp_path, stderr=writer)
    os.close(writer)
    output = b""
    while "····".encode() not in output:
        output += os.read(reader, 1000)
    process.send_signal(signal.SIGINT)
    assert " steps after " in process.communicate()[0]
    os.close(reader)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "train"),
        ("train --buffer lots", "buffer: 'lots' is not a count"),
        ("train --state stak", "did you mean 'stack'"),
        ("train --preset quick", "choose from fast, strong"),
        ("train --set nstep=3", "did you mean 'n_step'"),
        ("train --set double", "NAME=VALUE"),
        ("train --set discount=0,99", "must be a number"),
        ("train --set learning_rate=nan", "more than 0"),
        ("train --steps 0", "more than 0"),
        ("train --buffer 3", "too small"),
        ("train --sticky 25", "from 0 to 1"),
        ("train Pnog", "did you mean 'Pong'"),
        ("train --out notes.txt", "is a file"),
        ("export", "edgeq train"),
        ("eval missing.edgeq", "does not exist"),
        ("eval notes.txt", "damaged or not edgeq's"),
        ("eval .", "holds no run"),
        ("eval --env breakout", "trained with the actions"),
        ("eval --episodes many", "--episodes"),
        ("eval --seed -1", "0 or more"),
        ("eval --video game.mp4", "GIF"),
        ("eval --video notes.txt/game.gif", "notes.txt"),
        ("eval --precision fp16", "int8 or fp32"),
        ("profile --storage zip", "unknown storage"),
        ("profile --buffer 0", "or more"),
        ("profile --out .", "is a directory"),
        ("run --memory 10MiB", "the smallest budget that works"),
        ("run --memory 128", "the smallest budget that works"),
        ("run --learn --memory plenty", "not a size"),
        ("run --buffer 5k", "add --learn"),
        ("run --safe-action brake", "unknown action"),
        ("run --learn --out .", "not a loop's"),
        ("status", "run --learn"),
        ("study paper-smal", "did you mean 'paper-small'"),
        ("study mine.toml", "does not exist"),
        ("study notes.txt", "write TOML"),
        ("study --seeds 0", "no values"),
        ("study --seeds 1M", "10,000 at most"),
        ("study --set stat=diff", "did you mean 'state'"),
        ("study --set out=here", "not a setting"),
        ("study --jobs 0", "1 or more"),
        ("study --out .", "not a study's"),
        ("report", "no results"),
        ("report missing", "does not exist"),
        ("report notes.txt", "not a bundle or a profile"),
        ("report --memory 128", "needs its unit"),
        ("imitate --set sticky=0.1", "unknown setting"),
        ("run --checkpoint-seconds 5", "add --learn"),
        ("run --steps 1e30", "not a count"),
        ("run --hz 0", "more than 0"),
        ("run --epsilon 2", "from 0 to 1"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(arguments, message):
    Path("notes.txt").write_text("mine")
    result = in_process(*arguments.split())
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Using "))
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    assert line.startswith("edgeq: ")
    assert message in line
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize(
    ("arguments", "missing", "message"),
    [(["train"], "torch", "train extra"), (["eval", PONG], "ale_py", "atari extra")],
)
def test_a_missing_extra_is_named(arguments, missing, message, tmp_path):
    result = cli(*arguments, cwd=tmp_path, without=[missing])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("method", "expected_message", "lines"),
    [
        ("def step(self, a): return super().step(a)[:4]", "terminated, truncated, info)", 1),
        ("def reset(self): return super().reset()", "reset(seed=, options=)", 1),
        ("def image(self): return None", "returned observation None", 1),
        ("def image(self) return", "mine.py, line 3", 1),
        ("import picamera22", "No module named 'picamera22'", 1),
        ("def __init__(self): open('lens.yaml')", 'mine.py", line 3', 4),
    ],
)
def test_an_environment_error_is_shown_without_edgeq_stack_frames(method, expected_message, lines):
    head, tail = (
        "import gymnasium, fake_envs\nclass Mine(fake_envs.Catch):",
        "gymnasium.register('M-v0', Mine)",
    )
    Path("mine.py").write_text(f"{head}\n    {method}\n{tail}")
    result = cli("demos", "record", "--random", "--env", "mine:M-v0", cwd=".")
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert len([line for line in result.stderr.splitlines() if "Recording" not in line]) <= lines


def test_32_bit_python_is_rejected_with_install_advice(monkeypatch, capsys):
    monkeypatch.setattr("struct.calcsize", lambda _: 4)
    with pytest.raises(SystemExit):
        main()
    assert "64-bit Raspberry Pi OS" in capsys.readouterr().err


def test_an_error_caused_by_ctrl_c_is_reported_as_an_interrupt(tmp_path):
    script = "try:\n    raise KeyboardInterrupt\nfinally:\n    raise RuntimeError('half imported')"
    (tmp_path / "clumsy.py").write_text(script)
    result = cli("demos", "record", "--random", "--env", "clumsy:Robot-v0", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (130, "edgeq: interrupted\n")
