"""An ASCII locale, and numbers far outside any range."""

import shutil
from pathlib import Path

import click
import pytest
from helpers import CATCH, cli, in_process
from released import unpack

from edgeq.cli.main import app

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(autouse=True)
def stored_files(empty_working_directory):
    unpack("release-0.2.0.tar.xz")


def run_in_ascii_locale(command):
    result = cli(*command.split(), cwd=".", env=ASCII_LOCALE, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_an_ascii_locale_prints_symbols():
    assert "±" in run_in_ascii_locale(f"eval model.edgeq --env {CATCH} --episodes 3")


def test_an_ascii_locale_keeps_accented_paths_in_output_and_files():
    shutil.copy("model.edgeq", "modèle.edgeq")
    Path("cassé.edgeq").touch()
    Path("run").rename("essai-é")
    profile = "profile modèle.edgeq --buffer 50 --updates 1 --out mesuré.json"
    assert "mesuré.json" in run_in_ascii_locale(profile)
    run_in_ascii_locale("report --out résumé.html")
    page = Path("résumé.html").read_text("utf-8")
    assert all(name in page for name in ("modèle.edgeq", "cassé.edgeq", "essai-é"))
    assert "(r%C3%A9sum%C3%A9-figures/" in Path("résumé.md").read_text("utf-8")


def list_options(command, words=()):
    for name, child in getattr(command, "commands", {}).items():
        yield from list_options(child, (*words, name))
    for option in command.params:
        if isinstance(option, click.Option):
            yield words, option


@pytest.mark.parametrize("number", ["9" * 19, "9" * 400, "-" + "9" * 400, "9" * 5000], ids=len)
def test_every_integer_option_refuses_a_huge_number_in_one_line(number):
    options = [(words, option) for words, option in list_options(app) if option.type is click.INT]
    assert options
    for words, option in options:
        result = in_process(*words, f"{option.opts[0]}={number}")
        (message,) = result.stderr.splitlines()
        assert result.returncode == 2
        assert option.opts[0] in message


@pytest.mark.parametrize("digit_count", [400, 5000])
@pytest.mark.parametrize(
    "command",
    [
        "train --steps ",
        "train --set seed=",
        "train --set learning_rate=",
        "study --plan --seeds ",
        "study --plan --set episodes=",
        "study --plan --set delay=",
        "profile --buffer ",
        "report --memory ",
        f"run model.edgeq --env {CATCH} --learn --buffer ",
        f"run model.edgeq --env {CATCH} --steps 1 --forbid ",
        f"eval model.edgeq --env {CATCH} --epsilon ",
    ],
)
def test_a_huge_count_is_refused_without_a_traceback(command, digit_count):
    result = in_process(*(command + "9" * digit_count).split())
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("edgeq: ")
