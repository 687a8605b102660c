"""Reports on synthetic results with known verdicts, and on real runs, bundles and profiles."""

import csv
import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, PONG, ROOT, cli_json
from scipy import stats
from selenium import webdriver
from synthetic_results import TASK, get_verdicts, make_grid, make_run, write_study

import edgeq
from edgeq import EdgeqError
from edgeq.config.settings import Settings
from edgeq.envs.base import Shifts
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.intervals import estimate_difference, estimate_mean
from edgeq.experiments.reports.sources import Results, gather
from edgeq.experiments.reports.spreadsheet import encode_csv
from edgeq.experiments.results.cells import Cell, DevicePhase
from edgeq.experiments.results.records import Loop, Outcome, Timing
from edgeq.experiments.results.study_directory import (
    CellResult,
    StudyDirectory,
    read_cell,
)
from edgeq.online.options import LoopOptions
from edgeq.rl.episodes import DemoSummary
from edgeq.utils.units import MIB

MARKUP_NAME = '=1+1 <img src=x onerror="document.title=1"> | *$x$* [é](y)'


def test_intervals_are_students_and_welchs():
    first, second = np.random.default_rng(0).normal([[0], [1]], [[1], [5]], (2, 5)).tolist()
    welch = stats.ttest_ind(first[:3], second, equal_var=False).confidence_interval()
    difference = estimate_difference(first[:3], second)
    assert (difference.low, difference.high) == pytest.approx(welch)
    student = stats.ttest_1samp(first, 0).confidence_interval()
    assert (estimate_mean(first).low, estimate_mean(first).high) == pytest.approx(student)
    assert estimate_mean(first[:2]).low is None


@pytest.mark.parametrize(
    ("diff", "stack", "options", "verdict"),
    [
        (100, 100, {}, "supported"),
        (97, 100, {"noise": 0.1}, "supported"),
        (50, 100, {}, "refuted"),
        (50, 100, {"seeds": 2}, "inconclusive"),  # regardless of the episode count
        (95, 100, {"noise": 30}, "inconclusive"),
        (0, 0, {"noise": 0}, "inconclusive"),  # equal only because nothing learned
    ],
)
def test_score_verdict(diff, stack, options, verdict):
    runs = make_grid({"stack": [stack] * 3, "diff": [diff] * 3}, **options)
    assert get_verdicts(runs, "at least as well") == [verdict]


@pytest.mark.parametrize(
    ("env", "diff", "stack", "verdict"),
    [
        ("Breakout", 30, 19, "inconclusive"),  # a tenth of the published score is 40
        ("ale_py:ALE/Breakout-v5", 19, 30, "inconclusive"),
        ("Breakout", 60, 19, "supported"),  # one learned, so the other's failure is a result
        ("my_robot:Breakout-v0", 30, 19, "supported"),
    ],
)
def test_a_verdict_between_models_that_barely_learned_is_inconclusive(env, diff, stack, verdict):
    runs = make_grid({"stack": [stack], "diff": [diff]}, task=replace(TASK, env=env))
    (finding,) = Analysis(gather([write_study(runs)])).state_claims[0].findings
    assert (finding.verdict, "barely learned" in finding.note) == (
        verdict,
        verdict == "inconclusive",
    )


def test_a_far_better_model_of_the_task_makes_every_score_verdict_inconclusive():
    runs = make_grid({"stack": [100, 90, 20], "diff": [60, 50, 10]}, noise=0.1)
    better = make_run("stack", 100, 0, 2000)
    better = replace(better, settings=replace(better.settings, n_step=1))
    for claim in (
        "least as well",
        "converge",
        "given score",
        "suffer",
        "costs little",
        "collapses",
    ):
        assert set(get_verdicts(runs, claim)) - {"inconclusive"}
        assert set(get_verdicts([*runs, better], claim)) == {"inconclusive"}
    assert get_verdicts([*runs, better], "each transition") == get_verdicts(runs, "each transition")


@pytest.mark.parametrize(
    ("name", "claims", "is_shown"),
    [("mine", False, False), ("mine", True, True), ("paper", False, True)],
)
def test_the_papers_sections_are_only_for_their_studies(name, claims, is_shown):
    report = edgeq.report(write_study(make_grid({"stack": [9], "diff": [9]}), name), claims=claims)
    assert ("Senecal" in report.files.markdown.read_text()) == is_shown
    assert report.claims[0].findings


def test_a_stored_host_label_without_a_model_is_marked_and_never_merged_with_a_new_one():
    hosts = ["AMD EPYC (x86_64), 2 cores", "AMD EPYC (x86_64, family 25 model 1, avx2), 2 cores"]
    for seed, host in enumerate(hosts):
        timing = Timing("", TASK, Settings(seed=seed), host, 1000, True)
        result = CellResult(Cell(TASK, timing.settings, 1), Outcome(timing=timing))
        StudyDirectory(Path("study")).save(str(seed), result)
    assert [
        [timing.host for timing in each.records] for each in Analysis(gather(["study"])).timings
    ] == [
        ["AMD EPYC (x86_64, model not recorded), 2 cores"],
        hosts[1:],
    ]


def test_a_csv_row_has_the_memory_of_one_host():
    run = make_run("stack", 1000, 0, 1)
    compressed, *others = run.measurements
    run = replace(run, measurements=[replace(compressed, host="a Pi"), *others])
    (row,) = csv.DictReader(encode_csv([run]).decode("utf-8-sig").splitlines())
    assert (row["memory_host"], "frames_peak_bytes" in row) == ("a Pi", False)


def test_convergence_is_measured_against_a_common_target_score():
    stack = make_grid({"stack": [100]}, noise=0)
    assert get_verdicts(stack + make_grid({"diff": [100]}, rise_steps=20_000), "converge") == [
        "supported"
    ]
    assert get_verdicts(stack + make_grid({"diff": [40]}, rise_steps=35_000), "converge") == [
        "refuted"
    ]


def test_the_memory_claim_depends_on_the_layout_and_on_the_score():
    equal = make_grid({"stack": [100, 90, 20], "diff": [100, 90, 20]})
    assert get_verdicts(equal, "each transition") == ["refuted", "refuted", "supported"]
    assert get_verdicts(equal, "given score") == ["refuted", "refuted", "supported"]
    diff_needs_more = make_grid({"stack": [100, 100, 60], "diff": [80, 30, 10]})
    assert get_verdicts(diff_needs_more, "given score") == ["refuted"] * 3
    saturated = make_grid(
        {"stack": [100] * 3, "diff": [100] * 3}
    )  # the smallest buffer reaches the target
    assert get_verdicts(saturated, "given score") == ["inconclusive"] * 3


def test_buffer_sensitivity_is_relative_to_the_gain_over_a_random_policy():
    runs = make_grid({"stack": [100, 90, 80], "diff": [20, 14, 8]}, noise=0.1)
    assert get_verdicts(runs, "suffer less") == ["refuted"]
    assert get_verdicts(runs, "costs little") == ["supported", "refuted"]
    unfilled = [replace(run, transitions=2_500) for run in runs]
    assert get_verdicts(unfilled, "costs little") == ["inconclusive"] * 2


def test_a_late_collapse_is_detected():
    runs = make_grid({"stack": [100] * 3}, final_score=30) + make_grid({"diff": [100] * 3})
    assert get_verdicts(runs, "collapses") == ["supported", "refuted"]
    assert get_verdicts(runs, "parameters") == ["refuted"]


def test_speed_is_judged_only_from_timed_cells_and_the_device_from_loops():
    runs = make_grid({"stack": [100], "diff": [100]})
    assert get_verdicts(runs, "train faster") == []
    timings, loops = [], []
    for run in runs:
        seed, is_diff = run.settings.seed, run.settings.state == "diff"
        timings.append(
            Timing("", TASK, run.settings, "a desktop", 1000 + 300 * is_diff + seed, True)
        )
        loop = Loop("", TASK, run.settings, 100, "a desktop", seed, size="1k", frozen_scores=[0])
        scores = {"scores": [50 - 30 * is_diff + seed], "random_scores": [0]}
        loops.append(replace(loop, peak_bytes=(120 - 10 * is_diff) * MIB + seed, **scores))
    assert get_verdicts(runs, "train faster", timings=timings) == ["supported"]
    timings[0] = replace(timings[0], was_alone=False)
    assert get_verdicts(runs, "train faster", timings=timings) == ["inconclusive"]
    assert get_verdicts(runs, "recover", loops=loops) == ["refuted"]
    assert get_verdicts(runs, "memory in all", loops=loops) == ["supported"]


def test_other_recipes_protocols_and_unfinished_runs_are_never_compared():
    stack, diff = make_grid({"stack": [100]}), make_grid({"diff": [100]})
    for changed in (
        [replace(run, settings=replace(run.settings, n_step=1)) for run in diff],
        [replace(run, task=replace(TASK, shifts=Shifts(sticky=0.25))) for run in diff],
        [replace(run, steps=1000) for run in diff],
    ):
        assert get_verdicts(stack + changed, "at least as well") == []


def test_a_run_its_bundle_and_its_profile_are_one_model(catch_run, catch_bundle, tmp_path):
    shutil.copytree(catch_run, "runs/catch")
    shutil.copytree(catch_run, "runs/a copy")
    edgeq.profile(shutil.copy(catch_bundle, "."), buffer="50k", updates=2)
    edgeq.run(catch_bundle, learn=True, env=CATCH, steps=300, buffer=100)
    shutil.copy(ROOT / "tests" / "fixtures" / "profile-format-1.json", "runs")
    Path("runs/broken.edgeq").write_text("truncated")
    Path("package.json").write_text("{ not edgeq's")
    results = gather([])
    (run,), (loop,) = results.runs, results.loops
    assert (len(run.scores["int8"]), len(run.curve), len(run.measurements)) == (100, 3, 1)
    assert 0 < run.motion.cancelled < 0.7  # the ball always moves, and the paddle may not
    assert (loop.steps, loop.size, loop.host) == (300, "100", run.host)
    assert results.profiles[0].peak_bytes == 128_270_336

    result = cli_json("report", "--memory", "64MiB,1GB", cwd=tmp_path, without=["torch"])
    assert f"random play scores {np.mean(run.random_scores):.2f}" in result["summaries"][CATCH][1]
    assert [bool(each["choice"]) for each in result["answers"][:2]] == [False, True]
    assert [name for name, _ in result["problems"]] == ["runs/broken.edgeq"]
    assert edgeq.report().files.html == Path("runs/report-2.html")


def test_only_a_report_is_replaced_by_a_report():
    Path("notes.md").write_text("mine")
    with pytest.raises(EdgeqError, match=r"would replace notes\.md"):
        edgeq.report(PONG, out="notes.html")
    figures = edgeq.report(write_study(make_grid({"stack": [1]})), out="page.html").files.figures
    (figures / "mine.svg").touch()
    edgeq.report(PONG, out="page.html")
    assert not any(figures.glob("game*"))
    assert (figures / "mine.svg").exists()


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 99}, "upgrade"), ({"outcome": 3}, "damaged")]
)
def test_an_unreadable_cell_is_reported(change, message):
    cell = write_study(make_grid({"stack": [1]})) / "cells" / "0.json"
    cell.write_text(json.dumps(json.loads(cell.read_text()) | change))
    with pytest.raises(EdgeqError, match=message):
        edgeq.report(cell)
    assert message in gather(["study"]).problems[0][1]


@pytest.fixture
def markup_report():
    runs = make_grid(
        {"stack": [100, 90, 20], "diff": [80, 70, 30]}, task=replace(TASK, env=MARKUP_NAME)
    )
    runs = [replace(run, name=MARKUP_NAME) for run in runs]
    return edgeq.report(
        write_study(runs, MARKUP_NAME, [MARKUP_NAME]), PONG, out="a pagé.html"
    ).files


def test_names_stay_text_in_csv_and_markdown(markup_report):
    with markup_report.csv.open(encoding="utf-8-sig") as file:
        first, *_ = csv.DictReader(file)
    assert (first["name"], first["random_score"]) == ("'" + MARKUP_NAME, "0.0")
    markdown = markup_report.markdown.read_text()
    assert "<img" not in markdown.replace("\\<", "")
    assert "\\| \\*\\$x\\$\\* \\[é\\](y)" in markdown
    assert (
        markdown.count("](a%20pag%C3%A9-figures/") == len([*markup_report.figures.iterdir()]) > 10
    )


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver")
def test_the_page_is_self_contained_and_fits_phone_and_desktop_widths(markup_report):
    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(argument)
    shutil.rmtree(markup_report.figures)
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        for width, column_count in ((360, 1), (1400, 3)):
            screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            browser.get(markup_report.html.absolute().as_uri())
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
            images = browser.execute_script(
                "return [...document.images].map(i => [i.naturalWidth, i.x])"
            )
            assert all(image_width for image_width, _ in images)
            assert len({left for _, left in images}) == column_count
            (answer, *_) = browser.find_elements("css selector", "section .scrolls")
            assert answer.get_property("scrollWidth") <= width
        for theme, color in (("light", "255, 255, 255"), ("dark", "20, 20, 20")):
            features = [{"name": "prefers-color-scheme", "value": theme}]
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            body = browser.find_element("tag name", "body")
            assert color in body.value_of_css_property("background-color")
        assert browser.title == "edgeq report"
        assert browser.find_element("tag name", "h2").text == "Best model"
        assert f"Study {MARKUP_NAME}." in browser.find_element("tag name", "body").text
        for caption in browser.find_elements("tag name", "figcaption"):
            assert all(word in caption.text for word in ("sticky 0", " seed", " on "))


def make_warm_starts(scores, *, updates=None, noise=1.0, held=()):
    """Return 3 seeds for each key of `scores`: a Q-network's initial data, or `*` and a method."""
    basis, runs = DemoSummary("human", 15, 100, 900.0, 400, 500), []
    for (name, score), seed in itertools.product(scores.items(), range(3)):
        run = make_run("stack", 20_000 + len(name), seed, score, noise=noise)
        method, player = (name[1:], "human") if name[0] == "*" else ("dqn", name)
        changes = {"basis": basis, "demos": replace(basis, player=player), "rounds": 25}
        changes |= {"settings": Settings(steps=200_000, seed=seed, method=method)}
        changes |= {"held_scores": list(held)}
        runs.append(replace(run, **changes, updates=(updates or {}).get(name, 9), errors=run.curve))
    return runs


@pytest.mark.parametrize(
    ("scores", "options", "title_text", "expected"),
    [
        ({"human": 100, "bc": 95, "dagger": 105, "random": 5}, {}, "not matter", ["supported"]),
        ({"human": 100, "bc": 50, "dagger": 105}, {}, "not matter", ["refuted"]),
        ({"human": 100, "bc": 95}, {"noise": 40}, "not matter", ["inconclusive"]),
        ({"human": 0, "bc": 0, "dagger": 0}, {"noise": 0}, "not matter", ["inconclusive"]),
        ({"human": 100, "bc": 95}, {"held": [100]}, "not matter", ["inconclusive"]),
        ({"human": 100, "bc": 95}, {"held": [40]}, "not matter", ["supported"]),
        ({"*bc": 30, "human": 60}, {"held": [40, 50]}, "one action", ["refuted", "supported"]),
        ({"human": 70, "bc": 50, "dagger": 90}, {}, "best start", ["refuted", "supported"]),
        ({"human": 70, "bc": 30, "random": 50}, {}, "random data", ["supported", "refuted"]),
        ({"bc": 70, "random": 50}, {"updates": {"bc": 20}}, "random data", ["inconclusive"]),
        ({"*bc": 30, "*dagger": 60}, {}, "improves", ["supported"]),
        ({"*bc": -30, "human": 60}, {}, "beat random play", ["refuted", "supported"]),
    ],
)
def test_verdicts_on_warm_starts(scores, options, title_text, expected):
    analysis = Analysis(Results(make_warm_starts(scores, **options)))
    (claim,) = (each for each in analysis.warm_start_claims if title_text in each.title)
    assert [finding.verdict for finding in claim.findings] == expected
    assert not analysis.runs


def test_runs_with_different_teachers_are_separate_models():
    runs = [replace(run, teaching=each) for each in "ab" for run in make_warm_starts({"bc": 30})]
    (comparison,) = Analysis(Results(runs + make_warm_starts({"human": 9}))).warm_starts
    names = ["Q from human", "Q from BC, teaching a", "Q from BC, teaching b"]
    assert [model.name for model in comparison.models] == names


def test_runs_that_differ_only_in_their_initial_data_are_separate_models():
    files = edgeq.report(
        write_study(make_warm_starts({"human": 70, "bc": 30, "random": 50, "*bc": 9}))
    ).files
    page = files.markdown.read_text()
    assert all(f"| {name} |" in page for name in ("BC", "Q from human", "Q from BC", "random play"))
    assert len(list(files.figures.glob("*q-networks*"))) == 2
    assert len(list(files.figures.glob("*mean-score-by-model*"))) == 1


def test_a_committed_cell_and_a_newly_encoded_seed_are_one_model():
    (path,) = (ROOT / "profiles" / "dink-conv" / "cells").glob("*from-bc-top15-*seed0*")
    committed = read_cell(path)

    def with_seed(cell, seed, **teacher_changes):
        teacher = cell.start.teacher
        teacher = replace(teacher, settings=replace(teacher.settings, seed=seed, **teacher_changes))
        start = replace(cell.start, teacher=teacher)
        return replace(cell, settings=replace(cell.settings, seed=seed), start=start)

    def save(cell):
        run = replace(committed.outcome.run, settings=cell.settings, teaching=cell.teaching)
        StudyDirectory(Path("new")).save(cell.name, CellResult(cell, Outcome(run=run)))

    def get_seeds_by_model():
        (comparison,) = Analysis(gather([path, "new"])).warm_starts
        return sorted([run.seed for run in model.runs] for model in comparison.models)

    assert committed.outcome.run.teaching != committed.cell.teaching  # `Settings` has changed
    save(with_seed(committed.cell, 3))
    assert get_seeds_by_model() == [[0, 3]]
    save(with_seed(committed.cell, 4, rounds=1))
    assert get_seeds_by_model() == [[0, 3], [4]]


def test_loops_are_grouped_by_their_cells_options_and_not_by_the_stored_label():
    labels = ("hz 10, step_timeout 2", "step_timeout 2, hz 10", "hz 10, step_timeout 2")
    for seed, (label, hz) in enumerate(zip(labels, (10, 10, 20), strict=True)):
        options = LoopOptions(seed=seed, hz=hz, step_timeout=2)
        cell = Cell(TASK, Settings(), 1, device=DevicePhase(Shifts(), 100, options))
        loop = Loop("", TASK, Settings(), 100, "", seed, label, scores=[1], frozen_scores=[0])
        StudyDirectory(Path("study")).save(str(seed), CellResult(cell, Outcome(loop=loop)))
    comparisons = Analysis(gather(["study"])).loops
    assert [[loop.seed for loop in each.records] for each in comparisons] == [[0, 1], [2]]
