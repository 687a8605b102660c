"""The report's answer: the best model within a memory budget and a control period."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CATCH, PONG, cli, cli_json, in_process
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from synthetic_results import PI_HOST, TASK, make_grid, make_run

import edgeq
from edgeq.config.settings import Settings
from edgeq.envs.layout import ObservationLayout
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.sources import Results, gather
from edgeq.experiments.results.records import Measurement
from edgeq.rl.episodes import DemoSummary
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.utils.units import MIB


def make_model(name, score, budget_mib, *, p99_us=100.0, **changes):
    """Return a user's model that learns within `budget_mib` with a 1k buffer, and acts in 67."""
    run = make_run("stack", 50_000 + sum(name.encode()), 0, score, noise=0)
    row = Measurement(name, "a desktop", 1000, "compressed", MIB, (budget_mib - 8) * MIB, False)
    row = replace(
        row, act_us=50.0, act_p99_us=p99_us, acting_bytes=60 * MIB, budget_bytes=budget_mib * MIB
    )
    scores = {"fp32": [score - 2, score - 1, score + 1, score + 2] * 5}
    return replace(run, name=name, **{"scores": scores, "measurements": [row]} | changes)


def find_answer(runs, budget_mib, hz=None):
    analysis = Analysis(Results(runs), [budget_mib * MIB], hz)
    (paragraphs,) = analysis.summaries.values()
    return analysis.answers[0], " ".join(paragraphs)


def test_the_answer_is_the_best_setting_that_fits_with_latency_only_from_the_board():
    runs = make_grid({"stack": [100, 80, 60], "diff": [50, 70, 30]}, noise=0)
    runs = [replace(run, study="mine") for run in runs]
    on_pi = Measurement(
        "", PI_HOST, 40_000, "compressed", 2 * MIB, 111 * MIB, False, {}, 400.0, 90.0
    )
    on_desktop = replace(runs[0].measurements[0], act_us=80.0)
    runs[0] = replace(runs[0], measurements=[on_desktop, on_pi])
    answers = Analysis(Results(runs), [100 * MIB, 112 * MIB, 119 * MIB]).answers
    assert answers[0].choice is None
    assert [
        (each.choice.setting, each.choice.host, each.choice.act_us) for each in answers[1:]
    ] == [
        ("diff, buffer 10k, compressed", "a desktop", None),
        ("stack, buffer 10k, compressed", "a desktop", None),
        *[("stack, buffer 40k, compressed", "a desktop", None)] * 2,
        ("stack, buffer 40k, compressed", PI_HOST, 400),
        ("stack, buffer 40k, compressed", "a desktop", None),
    ]


@given(
    st.lists(
        st.tuples(st.integers(80, 140), st.sampled_from([100.0, 5000.0])), min_size=1, max_size=6
    ),
    st.integers(70, 150),
    st.sampled_from([None, 1000]),
)
def test_the_answer_equals_an_exhaustive_search(models, budget_mib, hz):
    runs = [make_model(str(i), 10 + i, size, p99_us=p99) for i, (size, p99) in enumerate(models)]
    sizes = {i: size for i, (size, p99) in enumerate(models) if not (hz and p99 > 1000)}
    best = max((i for i in sizes if sizes[i] <= budget_mib), default=-1)
    better = [i for i in sizes if i > best]
    expected = best, max(better, default=-1), min(better, key=lambda i: (sizes[i], -i), default=-1)
    answer, _ = find_answer(runs, budget_mib, hz)
    choices = answer.choice, answer.acting_choice, answer.next_choice
    assert tuple(int(choice.name) if choice else -1 for choice in choices) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {},  # profiled with another buffer than it trained with
        {"steps": 1000},  # unfinished
        {"scores": {}},  # not evaluated
        {"demos": DemoSummary("human", 15, 100, 900.0, 400, 500)},
        {"task": replace(TASK, layout=ObservationLayout(frame_size=(48, 48)))},
    ],
    ids=str,
)
def test_any_kind_of_model_that_fits_is_found(changes):
    answer, _ = find_answer(
        [make_model("large", 90, 200), make_model("small", 50, 100, **changes)], 120
    )
    assert (answer.choice.name, answer.next_choice.name) == ("small", "large")


def test_a_model_that_cannot_learn_on_the_device_is_chosen_to_act():
    run = make_model("lstm", 50, 100, settings=Settings(state="recurrent", steps=200_000))
    answer, text = find_answer([run], 120)
    assert (answer.choice, answer.acting_choice.name, answer.acting_choice.buffer) == (
        None,
        "lstm",
        None,
    )
    assert "The best that can act is lstm" in text


def test_a_buffer_that_does_not_fit_is_reduced_except_in_a_study():
    row = Measurement("", "a desktop", 50_000, "compressed", 100 * MIB, 200 * MIB, False)
    run = replace(make_run("stack", 50_000, 0, 10), measurements=[row])
    choice = find_answer([run], 121)[0].choice
    assert (choice.buffer, choice.peak_bytes, choice.estimated) == (10_000, 120 * MIB, True)
    assert find_answer([replace(run, study="mine")], 121)[0].choice is None


def test_the_summary_gives_the_gain_of_the_next_size_and_each_exclusion():
    small, large = make_model("small", 50, 100), make_model("large", 60, 130)
    runs = [small, large, make_model("slow", 70, 100, p99_us=40_000.0)]
    runs += [make_model("unprofiled", 80, 100, measurements=[])]
    runs += [make_model("unscored", 0, 100, scores={}, curve=[])]
    answer, text = find_answer(runs, 120, hz=30)
    welch = stats.ttest_ind(large.scores["fp32"], small.scores["fp32"], equal_var=False)
    assert (answer.gain.effect.low, answer.gain.effect.high) == pytest.approx(
        welch.confidence_interval()
    )
    for expected in (
        "Within 120 MiB at 30 Hz, the best model is small. It scores 50.0 (49.2 to 50.8)",
        "random play scores 0.00",
        "The next size up is large, which needs 130 MiB",
        "a significant gain",
        "slow scores 70.0 (69.2 to 70.8), but its 40.0 ms",
        "unprofiled scores 80.0 (79.2 to 80.8), but its memory is not known",
        "no score for unscored",
    ):
        assert expected in text


def test_the_smallest_budget_in_a_profile_is_one_that_the_loop_accepts(tmp_path):
    (row,) = edgeq.profile(PONG, buffer=1000, real_steps=100, updates=2, out="p.json").rows
    budget_mib = math.ceil(row["budget_bytes"] / MIB)
    arguments = "run", PONG, "--learn", "--steps", 1, "--buffer", 1000, "--memory"
    assert cli_json(*arguments, f"{budget_mib + 3}MiB", cwd=tmp_path)["steps"] == 1
    assert cli(*arguments, f"{budget_mib - 4}MiB", "--out", "refused", cwd=tmp_path).returncode == 1


def test_a_bundle_alone_gives_an_answer_that_opens_the_page(catch_bundle):
    report = edgeq.report(catch_bundle, memory="1GB", hz=1)
    choice = report.answers[0].choice
    assert (choice.name, choice.estimated, choice.buffer) == ("catch.edgeq", True, 50_000)
    paragraphs = report.files.markdown.read_text().split("\n\n")
    assert paragraphs[3] == report.summaries[CATCH][0]
    assert paragraphs[4].startswith("![")
    assert (
        "no scored model is fast enough" in in_process("report", catch_bundle, "--hz", 1e9).stdout
    )
    assert "hz must be more than 0" in in_process("report", catch_bundle, "--hz", 0).stderr

    content = json.loads(report.files.json.read_text())
    released_keys = {"setting", "score", "int8_score", "provenance", "peak_bytes", "estimated"}
    assert content["format"] == 1
    assert content["answers"][0].keys() >= {"task", "budget", "is_board", "choice"}
    assert content["answers"][0]["choice"].keys() >= released_keys | {"host", "act_us", "update_ms"}


def test_bundles_with_equal_settings_and_other_scores_are_ranked_separately():
    bundle = read_bundle(PONG)
    for name, scores in (("a", [1, 2, 3]), ("b", [7, 8, 9]), ("copy of b", [7, 8, 9])):
        measured = bundle.measured | {"precisions": {"fp32": {"scores": scores}}}
        write_bundle(
            replace(bundle, measured=measured, random_scores=[0] * 10), Path(f"{name}.edgeq")
        )
    analysis = Analysis(gather([]))
    assert [each.name for each in analysis.rankings[0].ranked] == ["b.edgeq", "a.edgeq"]
    assert len(analysis.results.runs) == 1


def test_a_bundle_that_a_loop_exported_is_ranked_too(catch_bundle):
    edgeq.run(catch_bundle, learn=True, env=CATCH, steps=20, buffer=100, out="loop")
    edgeq.export("loop", env=CATCH, episodes=5, out="adapted.edgeq")
    results = gather([catch_bundle, "adapted.edgeq"])
    (ranking,) = Analysis(results).rankings
    assert {each.name for each in ranking.ranked} == {"catch.edgeq", "adapted.edgeq"}
    assert [loop.steps for loop in results.loops] == [20]
