"""The manual's commands and examples run, or at least parse, as they are written."""

import ast
import json
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import ROOT, cli, in_process, start

import edgeq
from edgeq.cli.main import app
from edgeq.config.settings import Settings
from edgeq.experiments.studies.study_file import BUILT_IN

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("export/*.md")])
SMALL_SCALE_OPTIONS = {
    "train": ["--steps", "480"],
    "export": ["--episodes", "1"],
    "profile": ["--real-steps", "200", "--updates", "2"],
    "eval": ["--episodes", "1"],
    "run": ["--steps", "20"],
}


@pytest.fixture(scope="module")
def generator():
    """The global names of the script that generates the reference pages."""
    return runpy.run_path(DOCS / "generate_reference.py")


@pytest.fixture(autouse=True)
def forget_examples():
    """Some tests import `examples` from a copy that is deleted after them."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "examples"]:
        del sys.modules[name]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def read_commands(page):
    """Return the arguments of each `edgeq` command in the page's shell blocks."""
    code = "\n".join(read_code_blocks(page, "sh"))
    commands = re.findall(r"(?:^|&& |/bin/)edgeq ([^&\n]+)", code, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in commands]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def read_anchors(page):
    """Return the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_commands(commands, directory, *, in_process_names=()):
    """Run each command at a small scale, in a subprocess unless it is in `in_process_names`."""
    assert commands
    for command in commands:
        arguments = [*command, *SMALL_SCALE_OPTIONS.get(command[0], [])]
        is_in_process = command[0] in in_process_names
        result = in_process(*arguments) if is_in_process else cli(*arguments, cwd=directory)
        assert result.returncode == 0, (command, result.stderr)


def test_each_readme_command_works(tmp_path):
    commands = read_commands(ROOT / "README.md")
    assert [command[0] for command in commands[:3]] == ["train", "export", "profile"]
    run_commands(commands, tmp_path, in_process_names=("train", "export"))


def test_each_quick_start_command_works(tmp_path):
    run_commands(read_commands(DOCS / "quick-start.md"), tmp_path)


def test_each_tutorial_command_works(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    source = Path("examples/rover.py").read_text()
    Path("robot.py").write_text(source.replace("Rover-v0", "Robot-v0"))
    *commands, service_status = read_commands(DOCS / "tutorial.md")
    assert service_status == ["status", "/var/lib/edgeq/loop"]  # needs the installed service
    run_commands(commands, tmp_path, in_process_names=("train", "eval", "export", "status"))


def test_each_round_trip_command_works_while_two_robots_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")

    def run_command(arguments):
        options = SMALL_SCALE_OPTIONS[arguments[0]] if arguments[0] in ("run", "eval") else []
        if arguments[0] == "train":
            options = ["--set=rounds=1"] if "--init" in arguments else ["--steps=200"]
            options += ["--set=batch_size=4"]
        result = in_process(*arguments, *options, "--json")
        assert result.returncode == 0, (arguments, result.stderr)
        return json.loads(result.stdout)

    run_tutorial = runpy.run_path(ROOT / "benchmarks" / "round_trip.py")["run_tutorial"]
    result = run_tutorial(run_command, lambda each: start(*each, "--hz=inf", cwd=tmp_path))
    assert set(result["deployments"]) <= {"kept", "rejected"}
    assert [*result["scores"]] == ["original.edgeq", "tuned.edgeq"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for name, *arguments in read_commands(page):
        command = app.commands[name]
        if name == "demos":
            command = command.commands[arguments.pop(0)]
        # click caches a command's help option, so the first context must have the real settings.
        command.make_context(name, arguments, **app.context_settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\(([^):]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in read_anchors(target), link


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_replay_example_runs():
    (example,) = read_code_blocks(DOCS / "replay.md", "python")
    exec(example, names := {})
    assert names["batch"].windows.shape == (32, 4, 84, 84)


def test_the_policy_example_runs():
    exec(read_code_blocks(DOCS / "control-loop.md", "python")[0], names := {})
    assert names["score"] > 10


def test_the_study_example_is_valid(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    Path("robot.toml").write_text(read_code_blocks(DOCS / "studies.md", "toml")[0])
    result = in_process("study", "robot.toml", "--plan")
    assert result.returncode == 0, result.stderr


def test_the_smallest_environment_trains_and_its_hint_works_as_typed(tmp_path):
    Path("robot.py").write_text(read_code_blocks(DOCS / "your-environment.md", "python")[0])
    output = cli("train", "robot:Robot-v0", "--steps", 64, cwd=tmp_path).stdout
    hint = output.rpartition("edgeq ")[2]
    assert hint == "export runs/robot-v0-stack --int8 --env robot:Robot-v0\n"
    assert cli("train", *hint.split()[-2:], "--out", hint.split()[1], cwd=tmp_path).returncode == 0


def test_the_help_names_every_built_in_study():
    assert all(name in app.commands["study"].help for name in BUILT_IN)


def test_every_setting_is_explained():
    page = (DOCS / "settings.md").read_text()
    assert [field.name for field in fields(Settings) if f"`{field.name}`" not in page] == []


def test_the_reference_pages_are_current(generator):
    for path, expected in generator["generate_pages"]().items():
        assert path.read_text() == expected, "run: python docs/generate_reference.py"


def test_the_reference_covers_every_public_name():
    assert {name.lower() for name in edgeq.__all__} <= read_anchors(DOCS / "api.md")
    assert {f"edgeq-{name}" for name in app.commands} <= read_anchors(DOCS / "cli.md")


def test_the_reference_formats_docstring_sections(generator):
    source = '''
def act(image: Array, *, count: int = 1) -> int:
    """Choose an action.

    Args:
        image: The observation,
            shape: (84, 84).
        count: The repetitions.

    Returns:
        The action's index.

    Raises:
        EdgeqError: `image` has another shape.
    """
'''
    function = generator["Definition"]("edgeq", ast.parse(source).body[0])
    assert list(generator["format_function"]("act", function)) == [
        "### `act`",
        "```text\nact(image: Array, *, count: int = 1) -> int\n```",
        "Choose an action.",
        "**Parameters**\n\n"
        "- `image`: The observation, shape: (84, 84).\n- `count`: The repetitions.",
        "**Returns**\n\nThe action's index.",
        "**Raises**\n\n- `EdgeqError`: `image` has another shape.",
    ]
